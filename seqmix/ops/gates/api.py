"""The delta layers' write strength and log decay, from their projections."""

import torch
from torch import Tensor

from seqmix.ops.backends import may_fuse
from seqmix.ops.gates import op, reference
from seqmix.ops.gates.arguments import GateInputs, GateOptions


def delta_gates(
    b: Tensor, a: Tensor, A_log: Tensor, dt_bias: Tensor, *, max_beta: float = 1.0, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Return `beta = max_beta sigmoid(b)` and `g = -exp(A_log) softplus(a + dt_bias)`, in float32 at least.

    Args:
        b: `[B, T, any]`.
        a: `[B, T, H * K]`, where `K` is 1 unless each channel of a head has its own decay.
        A_log: `[H]`.
        dt_bias: `[H * K]`.
        max_beta: 1, or 2 to let a step reflect the state.
        backend: The layer's backend.
    """
    shape = a.shape
    if len(shape) != 3 or b.shape[:-1] != shape[:2]:
        raise ValueError(
            f"b and a must be [B, T, any] and [B, T, H * K], got {list(b.shape)} and {list(shape)}"
        )
    if dt_bias.shape != shape[2:]:
        raise ValueError(f"dt_bias must have the shape [H * K = {shape[2]}], got {list(dt_bias.shape)}")
    if A_log.ndim != 1 or A_log.numel() == 0 or shape[2] % A_log.shape[0]:
        raise ValueError(
            f"A_log must have the shape [H], where H divides {shape[2]}, got {list(A_log.shape)}"
        )
    # The kernels take any number of channels, so the backend is asked about A_log.
    is_fused = may_fuse(backend, A_log) and a.numel() > 0 and torch.float64 not in (a.dtype, b.dtype)
    run = op.forward if is_fused else reference.delta_gates
    beta, g = run(GateInputs(b, a, A_log, dt_bias), GateOptions(float(max_beta)))
    return beta, g
