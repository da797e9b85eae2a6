"""The layers' RMS norm over each head, with an optional gate."""

from torch import Tensor

from seqmix.ops.backends import may_fuse
from seqmix.ops.norm import op, reference
from seqmix.ops.norm.arguments import NormInputs, NormOptions


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    gate: Tensor | None = None,
    sigmoid: bool = False,
    zero_centered: bool = False,
    eps: float = 1e-5,
    backend: str = "auto",
) -> Tensor:
    """``x * rsqrt(mean x^2 + eps) * weight * silu(gate)`` over the last axis, in the dtype of ``x``.

    With ``sigmoid``, that takes the place of SiLU. With ``zero_centered``, the factor is ``1 + weight``.
    """
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"weight must have the shape {list(x.shape[-1:])}, got {list(weight.shape)}")
    if gate is not None and gate.shape != x.shape:
        raise ValueError(f"gate must have the shape of x, {list(x.shape)}, got {list(gate.shape)}")
    run = op.forward if may_fuse(backend, x) else reference.rms_norm
    return run(NormInputs(x, weight, gate), NormOptions(eps, sigmoid, zero_centered))
