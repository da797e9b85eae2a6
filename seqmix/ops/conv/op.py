"""The short convolution on the Triton kernels, as the custom op ``seqmix::short_convolution``."""

import torch
from torch import Tensor

from seqmix.ops.conv.arguments import ConvInputs, ConvOptions, operands_of
from seqmix.ops.custom_op import custom_op


@custom_op("seqmix::short_convolution")
def forward(inputs: ConvInputs, options: ConvOptions) -> list[Tensor]:
    from seqmix.ops.conv.kernels import passes

    return passes.ConvolutionCall(inputs, options).forward()


@forward.register_fake
def _(inputs: ConvInputs, options: ConvOptions) -> list[Tensor]:
    dtype = torch.float32 if options.unit_length else None
    return [x.new_empty(x.shape, dtype=dtype) for x, _, _ in operands_of(inputs)]


@custom_op("seqmix::short_convolution_backward")
def backward(
    inputs: ConvInputs,
    options: ConvOptions,
    d_out: Tensor,
    d_out1: Tensor | None = None,
    d_out2: Tensor | None = None,
) -> list[Tensor]:
    from seqmix.ops.conv.kernels import passes

    return passes.ConvolutionCall(inputs, options).backward(
        [d for d in (d_out, d_out1, d_out2) if d is not None]
    )


def _flops(inputs: ConvInputs, *unused: object) -> int:
    return sum(2 * x.numel() * weight.shape[-1] for x, weight, _ in operands_of(inputs))


forward.register_backward_op(backward)
forward.register_flops(_flops)
backward.register_flops(_flops, 2)
