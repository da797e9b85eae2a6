"""The gated RMS norm as the custom op ``seqmix::rms_norm``."""

from typing import Any

from torch import Tensor

from seqmix.ops.fused.op import custom_op


@custom_op("seqmix::rms_norm")
def rms_norm(x: Tensor, weight: Tensor, gate: Tensor | None, eps: float) -> Tensor:
    from seqmix.ops.kernels import norm
    from seqmix.ops.kernels.launch import on_device

    with on_device(x.device):
        return norm.forward(x, weight, gate, eps)


@rms_norm.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@custom_op("seqmix::rms_norm_backward")
def _backward(x: Tensor, weight: Tensor, gate: Tensor | None, eps: float, d_out: Tensor) -> list[Tensor]:
    from seqmix.ops.kernels import norm
    from seqmix.ops.kernels.launch import on_device

    with on_device(x.device):
        return norm.backward(x, weight, gate, eps, d_out)


@_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:3] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, gate = ctx.saved_tensors
    gradients = _backward(x, weight, gate, ctx.eps, d_out)
    return *gradients[:2], None if gate is None else gradients[2], None


rms_norm.register_autograd(_differentiate, setup_context=_save)
