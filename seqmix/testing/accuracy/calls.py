"""Running any op by name, forward and backward, on a dictionary of tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from seqmix import ops
from seqmix.ops.conv.api import short_convolution
from seqmix.ops.gates.api import delta_gates
from seqmix.ops.norm.api import rms_norm
from seqmix.ops.rope.api import rotate

OPS = ("path_attention", "delta_rule", "attention")
# The recurrences with a state, and the function that runs each. The last four differ in their arguments only.
LINEAR_OPS = {
    "delta_rule": "delta_rule",
    "kda": "delta_rule",  # with a gate for each channel, as the next two have
    "gated_deltanet2": "linear_attention",  # with an erase term
    "gla": "linear_attention",
    "mamba2": "linear_attention",
}
MIXING_OPS = tuple(dict.fromkeys([*OPS, *LINEAR_OPS]))
# What the layers do before and after those. Their plain PyTorch form is also their reference.
LAYER_OPS: dict[str, Callable[..., Tensor]] = {
    "short_convolution": short_convolution,
    "rms_norm": rms_norm,
    "rotation": rotate,
    "delta_gates": lambda **arguments: torch.cat(delta_gates(**arguments), 2),
}

Tensors = dict[str, Tensor]


def call(op: str, inputs: Mapping[str, Tensor], **options: Any) -> Tensors:
    """Run ``op`` forward: ``out``, and any ``lse`` or ``state``."""
    arguments: dict[str, Any] = {**inputs, **options}
    if op in LAYER_OPS:
        return {"out": LAYER_OPS[op](**arguments)}
    if op not in LINEAR_OPS:
        result = getattr(ops, op)(**arguments)
        return {"out": result} if isinstance(result, Tensor) else {"out": result[0], "lse": result[1]}
    out, state = getattr(ops, LINEAR_OPS[op])(**{"output_final_state": True, **arguments})
    return {"out": out} if state is None else {"out": out, "state": state}


def differentiate(
    function: Callable[[Tensors], Tensors],
    inputs: Mapping[str, Tensor],
    upstream: Mapping[str, Tensor] | None = None,
) -> tuple[Tensors, Tensors]:
    """The results of ``function`` together with every input's gradient, and the upstream gradients used.

    ``upstream`` holds the gradient of each result that enters the loss. By default all do, with seeded
    normal gradients.
    """
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    results = function(leaves)
    if upstream is None:
        generator = torch.Generator(results["out"].device).manual_seed(2**31)
        upstream = {
            name: torch.randn(y.shape, generator=generator, dtype=y.dtype, device=y.device)
            for name, y in results.items()
        }
    gradients = torch.autograd.grad(
        [results[name] for name in upstream],
        list(leaves.values()),
        [dy.to(results[name].dtype) for name, dy in upstream.items()],
        materialize_grads=True,
    )
    results |= {f"d{name}": dx for name, dx in zip(leaves, gradients, strict=True)}
    return {name: x.detach() for name, x in results.items()}, dict(upstream)


def exact_results(
    op: str,
    inputs: Mapping[str, Tensor],
    upstream: Mapping[str, Tensor],
    judge: str = "reference",
    **options: Any,
) -> Tensors:
    """The results and gradients in float64 on the backend ``judge``: by default, the recurrence."""
    options = {**options, "backend": judge}
    wide = {name: x.double() for name, x in inputs.items()}
    return differentiate(lambda leaves: call(op, leaves, **options), wide, upstream)[0]
