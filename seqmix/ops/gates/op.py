"""The gates on the Triton kernels, as the custom op ``seqmix::delta_gates``."""

import torch
from torch import Tensor

from seqmix.ops.custom_op import custom_op
from seqmix.ops.gates.arguments import GateInputs, GateOptions


@custom_op("seqmix::delta_gates")
def forward(inputs: GateInputs, options: GateOptions) -> list[Tensor]:
    from seqmix.ops.gates.kernels import passes

    return passes.forward(inputs, options)


@forward.register_fake
def _(inputs: GateInputs, options: GateOptions) -> list[Tensor]:
    return [x.new_empty(x.shape, dtype=torch.float32) for x in (inputs.b, inputs.a)]


@custom_op("seqmix::delta_gates_backward")
def backward(inputs: GateInputs, options: GateOptions, d_beta: Tensor, dg: Tensor) -> list[Tensor]:
    from seqmix.ops.gates.kernels import passes

    return passes.backward(inputs, options, d_beta, dg)


forward.register_backward_op(backward)
