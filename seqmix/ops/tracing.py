"""Telling a plain eager call from one that a compiler, a transform or a mode is watching."""

from typing import Any

import torch
from torch import Tensor


def is_plain_call(*arguments: Any) -> bool:
    """Whether the tensors are ordinary ones, and nothing is tracing or intercepting what is done to them."""
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(arguments):
        return False
    if torch._C._is_tracing() or is_transformed() or torch.autograd._profiler_enabled():
        return False
    # This also holds for meta and batched tensors, and for every tensor while a dispatch mode is active.
    special = torch._C._dispatch_isTensorSubclassLike
    # The memory of a lazily negated or zero tensor does not hold its values.
    return not any(special(x) or x.is_neg() or x._is_zerotensor() for x in arguments if isinstance(x, Tensor))


def is_transformed() -> bool:
    """Whether the call is an eager one inside ``torch.func.grad``, ``vmap`` or their like."""
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def needs_gradients(inputs: tuple[Tensor | None, ...]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


def is_static(size: int) -> bool:
    """Whether a size is one number, and not a symbol in a graph that must serve others too."""
    if not torch.compiler.is_compiling() and isinstance(size, int):
        return True
    from torch.fx.experimental.symbolic_shapes import has_static_value  # It takes half a second.

    return has_static_value(size)


def is_readable(x: Tensor) -> bool:
    """Whether the host can read the values without stalling a GPU or breaking a graph."""
    return x.is_cpu and not torch.compiler.is_compiling() and torch._guards.detect_fake_mode(x) is None
