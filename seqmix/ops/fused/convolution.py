"""The short convolution as the custom op ``seqmix::short_convolution``."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.fused.op import custom_op


@custom_op("seqmix::short_convolution")
def short_convolution(x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, unit_length: bool) -> Tensor:
    from seqmix.ops.kernels.convolution import ConvolutionCall
    from seqmix.ops.kernels.launch import on_device

    with on_device(x.device):
        return ConvolutionCall(x, weight, cu_seqlens, unit_length).forward()


@short_convolution.register_fake
def _(x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, unit_length: bool) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.float32 if unit_length else x.dtype)


@custom_op("seqmix::short_convolution_backward")
def _backward(
    x: Tensor, weight: Tensor, cu_seqlens: Tensor | None, unit_length: bool, d_out: Tensor
) -> tuple[Tensor, Tensor]:
    from seqmix.ops.kernels.convolution import ConvolutionCall
    from seqmix.ops.kernels.launch import on_device

    with on_device(x.device):
        return ConvolutionCall(x, weight, cu_seqlens, unit_length).backward(d_out)


@_backward.register_fake
def _(x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.unit_length = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return *_backward(*ctx.saved_tensors, ctx.unit_length, d_out), None, None


short_convolution.register_autograd(_differentiate, setup_context=_save)
