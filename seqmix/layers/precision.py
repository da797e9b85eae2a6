"""The two places where a layer steps outside the dtype of its activations."""

import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.ops.backends import working_dtype


def widen(x: Tensor) -> Tensor:
    """Cast to float32, the precision of gates and reflections. float64 stays float64."""
    return x.to(working_dtype(x.dtype))


class RMSNorm(nn.RMSNorm):
    """`nn.RMSNorm` that returns its input's dtype, so that q, k and v still agree under autocast."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps).to(x.dtype)
