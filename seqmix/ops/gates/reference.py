"""The gates in plain PyTorch, which is also their torch backend."""

import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.backends import working_dtype
from seqmix.ops.gates.arguments import GateInputs, GateOptions


def delta_gates(inputs: GateInputs, options: GateOptions) -> list[Tensor]:
    b, a, A_log, dt_bias = inputs
    dt = F.softplus(a.to(working_dtype(a.dtype)) + dt_bias).unflatten(2, (A_log.shape[0], -1))
    g = -A_log.to(working_dtype(A_log.dtype)).exp()[:, None] * dt
    beta = b.to(working_dtype(b.dtype)).sigmoid()
    return [beta if options.max_beta == 1 else options.max_beta * beta, g.flatten(2)]
