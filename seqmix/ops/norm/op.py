"""The gated RMS norm on the Triton kernels, as the custom op ``seqmix::rms_norm``."""

from torch import Tensor

from seqmix.ops.custom_op import custom_op
from seqmix.ops.norm.arguments import NormInputs, NormOptions


@custom_op("seqmix::rms_norm")
def forward(inputs: NormInputs, options: NormOptions) -> Tensor:
    from seqmix.ops.norm.kernels import passes

    return passes.forward(inputs, options)


@forward.register_fake
def _(inputs: NormInputs, options: NormOptions) -> Tensor:
    return inputs.x.new_empty(inputs.x.shape)


@custom_op("seqmix::rms_norm_backward")
def backward(inputs: NormInputs, options: NormOptions, d_out: Tensor) -> list[Tensor]:
    from seqmix.ops.norm.kernels import passes

    return passes.backward(inputs, options, d_out)


forward.register_backward_op(backward)
