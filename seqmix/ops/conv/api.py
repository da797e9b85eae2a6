"""The layers' short convolution: causal, depthwise, followed by SiLU, and within each document."""

from torch import Tensor

from seqmix.ops.backends import may_fuse
from seqmix.ops.conv import op, reference
from seqmix.ops.conv.arguments import ConvInputs, ConvOptions

# The kernels hold every tap, and its gradient, in registers.
_WIDEST_FUSED = 8


def short_convolution(
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    unit_length: bool = False,
    backend: str = "auto",
) -> Tensor:
    """``y_t = silu(bias + sum_j weight[:, 0, -1 - j] * x_{t-j})``, with zeros before each document.

    Args:
        x: ``[B, T, H, D]``.
        weight: ``[H * D, 1, width]``.
        bias: ``[H * D]``, or None.
        cu_seqlens: Boundaries that the caller has checked. Padding's output and gradient are 0.
        unit_length: Return each head as ``y * rsqrt(sum y^2 + 1e-6)``, in float32 at least.
        backend: The layer's backend.
    """
    if x.ndim != 4 or weight.shape[:-1] != (x.shape[2] * x.shape[3], 1):
        given = f"{list(x.shape)} and {list(weight.shape)}"
        raise ValueError(f"x must be [B, T, H, D] and weight [H * D, 1, width], got {given}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must have the shape [H * D = {len(weight)}], got {list(bias.shape)}")
    is_fused = may_fuse(backend, x) and weight.shape[-1] <= _WIDEST_FUSED
    run = op.forward if is_fused else reference.short_convolution
    return run(ConvInputs(x, weight, cu_seqlens, bias), ConvOptions(unit_length))
