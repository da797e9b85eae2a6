"""The places where a layer steps outside the dtype of its activations."""

import torch
from torch import Tensor, nn

from seqmix.ops.backends import working_dtype
from seqmix.ops.norm import rms_norm


def widen(x: Tensor) -> Tensor:
    """Cast to float32, the precision of gates and reflections. float64 stays float64."""
    return x.to(working_dtype(x.dtype))


def narrow(x: Tensor) -> Tensor:
    """Cast as autocast would. Left to itself, it makes and keeps one copy of `x` for each projection."""
    device = x.device.type
    if x.is_meta or x.dtype == torch.float64 or not torch.is_autocast_enabled(device):
        return x
    return x.to(torch.get_autocast_dtype(device))


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` that returns its input's dtype, so that q, k and v still agree under autocast."""

    eps: float

    def forward(self, x: Tensor, gate: Tensor | None = None, backend: str = "torch") -> Tensor:
        """The norm of `x`, times `silu(gate)` if there is one."""
        return rms_norm(x, self.weight, gate=gate, eps=self.eps, backend=backend)
