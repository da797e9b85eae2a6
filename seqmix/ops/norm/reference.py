"""The norm in plain PyTorch, which is also its torch backend."""

import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.backends import working_dtype
from seqmix.ops.norm.arguments import NormInputs, NormOptions


def rms_norm(inputs: NormInputs, options: NormOptions) -> Tensor:
    x, weight, gate = inputs
    if options.zero_centered:
        weight = 1 + weight.to(working_dtype(weight.dtype))
    y = F.rms_norm(x, weight.shape, weight.to(x.dtype), options.eps).to(x.dtype)
    return y if gate is None else y * (gate.sigmoid() if options.sigmoid else F.silu(gate)).to(x.dtype)
