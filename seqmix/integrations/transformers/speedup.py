"""transformers' own delta-rule models, run on `ops.delta_rule`."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor

from seqmix import ops
from seqmix.ops.backends import check_backend

# Each of these models looks the functions up in its own module at every call.
_MODELS = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "olmo_hybrid")
_FUNCTIONS = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")

_originals: dict[tuple[ModuleType, str], Callable[..., Any]] = {}


def speed_up(*, backend: str = "auto") -> None:
    """Make Qwen3-Next, Qwen3.5 and OLMo-hybrid models call `ops.delta_rule`, until `undo_speed_up`.

    It applies to every such model in the process, whether built before or after. No weight changes.

    Args:
        backend: The op's backend.
    """
    check_backend(backend)
    modules = [importlib.import_module(f"transformers.models.{name}.modeling_{name}") for name in _MODELS]
    targets = [(module, name) for module in modules for name in _FUNCTIONS]
    for module, name in targets:
        if not hasattr(module, name):
            raise RuntimeError(
                f"cannot speed up this version of transformers: {module.__name__} has no {name}"
            )
    for module, name in targets:
        _originals.setdefault((module, name), getattr(module, name))
        setattr(module, name, functools.partial(_delta_rule, backend=backend))


def undo_speed_up() -> None:
    """Give the models their own delta rule back, however many times `speed_up` was called."""
    for (module, name), function in _originals.items():
        setattr(module, name, function)
    _originals.clear()


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    backend: str,
    **for_other_layers: Any,
) -> tuple[Tensor, Tensor | None]:
    return ops.delta_rule(
        query,
        key,
        value,
        beta=beta,
        g=g,
        initial_state=initial_state,
        output_final_state=output_final_state,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        backend=backend,
    )
