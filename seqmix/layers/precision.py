"""The places where a layer steps outside the dtype of its activations."""

import torch
from torch import Tensor, nn

from seqmix.ops.backends import working_dtype
from seqmix.ops.norm.api import rms_norm


def widen(x: Tensor) -> Tensor:
    """Cast to float32, the precision of gates and reflections. float64 stays float64."""
    return x.to(working_dtype(x.dtype))


def narrow(x: Tensor) -> Tensor:
    """Cast as autocast would. Left to itself, it makes and keeps one copy of `x` for each projection."""
    dtype = narrow_dtype(x)
    return x if dtype == x.dtype else x.to(dtype)


def narrow_dtype(x: Tensor) -> torch.dtype:
    device = "cuda" if x.is_cuda else x.device.type  # The first is much quicker to ask.
    if device == "meta" or not torch.is_autocast_enabled(device) or x.dtype == torch.float64:
        return x.dtype
    return torch.get_autocast_dtype(device)


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` that returns its input's dtype, so that q, k and v still agree under autocast."""

    eps: float

    def forward(self, x: Tensor, gate: Tensor | None = None, backend: str = "torch") -> Tensor:
        """The norm of `x`, times `silu(gate)` if there is one."""
        return rms_norm(x, self.weight, gate=gate, eps=self.eps, backend=backend)
