"""RoPE's rotation as the custom op ``seqmix::rotate``."""

from typing import Any

from torch import Tensor

from seqmix.ops.fused.op import custom_op


@custom_op("seqmix::rotate")
def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, stream: Tensor | None) -> Tensor:
    from seqmix.ops.kernels import rotation
    from seqmix.ops.kernels.launch import on_device

    with on_device(x.device):
        return rotation.rotate(x, positions, frequencies, gain, stream, None)[0]


@rotate.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


@custom_op("seqmix::rotate_backward")
def _backward(
    d_out: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    gain: float,
    stream: Tensor | None,
    x: Tensor | None,
) -> list[Tensor]:
    from seqmix.ops.kernels import rotation
    from seqmix.ops.kernels.launch import on_device

    with on_device(d_out.device):
        return rotation.rotate(d_out, -positions, frequencies, gain, stream, x)


@_backward.register_fake
def _(d_out: Tensor, *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (d_out, rest[3]) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, positions, frequencies, ctx.gain, stream = inputs
    ctx.save_for_backward(positions, frequencies, stream, None if stream is None else x)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    positions, frequencies, stream, x = ctx.saved_tensors
    gradients = _backward(d_out, positions, frequencies, ctx.gain, stream, x)
    return gradients[0], None, None, None, None if stream is None else gradients[1]


rotate.register_autograd(_differentiate, setup_context=_save)
