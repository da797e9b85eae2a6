"""The layers' short convolution: causal, depthwise, followed by SiLU, and within each document."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from seqmix.ops.backends import may_fuse
from seqmix.ops.conv import op, reference
from seqmix.ops.conv.arguments import MAX_OPERANDS, ConvOptions, Operand, inputs_of

# The kernels hold every tap, and its gradient, in registers.
_WIDEST_FUSED = 8


def short_convolutions(
    operands: Sequence[Operand],
    *,
    cu_seqlens: Tensor | None = None,
    unit_length: bool = False,
    backend: str = "auto",
) -> list[Tensor]:
    """``y_t = silu(bias + sum_j weight[:, 0, -1 - j] * x_{t-j})``, with zeros before each document.

    Args:
        operands: For each result ``x [B, T, H, D]``, ``weight [H * D, 1, width]``, and ``bias [H * D]`` or
            None. Up to three that differ only in their channels share one launch.
        cu_seqlens: Boundaries that the caller has checked. Padding's output and gradient are 0.
        unit_length: Return each head as ``y * rsqrt(sum y^2 + 1e-6)``, in float32 at least.
        backend: The layer's backend.
    """
    results: list[Tensor] = []
    for group in checked_groups(operands, unit_length):
        x, weight, _ = group[0]
        if may_fuse(backend, x) and weight.shape[-1] <= _WIDEST_FUSED:
            results += op.forward(inputs_of(group, cu_seqlens), ConvOptions(unit_length))
        else:
            results += [reference.short_convolution(*operand, cu_seqlens, unit_length) for operand in group]
    return results


def short_convolution(x: Tensor, weight: Tensor, *, bias: Tensor | None = None, **options: Any) -> Tensor:
    """``short_convolutions`` for one operand."""
    return short_convolutions([(x, weight, bias)], **options)[0]


def checked_groups(operands: Sequence[Operand], unit_length: bool) -> list[list[Operand]]:
    """Check the operands, and cut them into runs that one launch can serve."""
    groups: list[list[Operand]] = []
    last = None
    for x, weight, bias in operands:
        shape, filters = x.shape, weight.shape
        if len(shape) != 4 or filters[:-1] != (shape[2] * shape[3], 1):
            given = f"{list(shape)} and {list(filters)}"
            raise ValueError(f"x must be [B, T, H, D] and weight [H * D, 1, width], got {given}")
        if bias is not None and bias.shape != filters[:1]:
            raise ValueError(f"bias must have the shape [H * D = {filters[0]}], got {list(bias.shape)}")
        sizes = shape[0], shape[1], shape[3] if unit_length else 0, filters[2]
        kind = *sizes, x.dtype, weight.dtype, None if bias is None else bias.dtype
        if kind != last or len(groups[-1]) == MAX_OPERANDS:
            groups.append([])
        groups[-1].append((x, weight, bias))
        last = kind
    return groups
