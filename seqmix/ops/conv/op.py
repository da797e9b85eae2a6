"""The short convolution on the Triton kernels, as the custom op ``seqmix::short_convolution``."""

import torch
from torch import Tensor

from seqmix.ops.conv.arguments import ConvInputs, ConvOptions
from seqmix.ops.custom_op import custom_op


@custom_op("seqmix::short_convolution")
def forward(inputs: ConvInputs, options: ConvOptions) -> Tensor:
    from seqmix.ops.conv.kernels import passes

    return passes.ConvolutionCall(inputs, options).forward()


@forward.register_fake
def _(inputs: ConvInputs, options: ConvOptions) -> Tensor:
    return inputs.x.new_empty(inputs.x.shape, dtype=torch.float32 if options.unit_length else None)


@custom_op("seqmix::short_convolution_backward")
def backward(inputs: ConvInputs, options: ConvOptions, d_out: Tensor) -> list[Tensor]:
    from seqmix.ops.conv.kernels import passes

    return passes.ConvolutionCall(inputs, options).backward(d_out)


def _flops(inputs: ConvInputs, *unused: object) -> int:
    return 2 * inputs.x.numel() * inputs.weight.shape[-1]


forward.register_backward_op(backward)
forward.register_flops(_flops)
backward.register_flops(_flops, 2)
