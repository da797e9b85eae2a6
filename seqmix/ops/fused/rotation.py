"""RoPE's rotation as the custom op ``seqmix::rotate``. Its backward is the opposite rotation."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("seqmix::rotate", mutates_args=())
def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
    from seqmix.ops.kernels import rotation
    from seqmix.ops.kernels.launch import on_device

    with on_device(x.device):
        return rotation.rotate(x, positions, frequencies, gain)


@rotate.register_fake
def _(x: Tensor, *rest: Any) -> Tensor:
    return x.new_empty(x.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _x, positions, frequencies, ctx.gain = inputs
    ctx.save_for_backward(positions, frequencies)


def _differentiate(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    positions, frequencies = ctx.saved_tensors
    return rotate(d_out, -positions, frequencies, ctx.gain), None, None, None


rotate.register_autograd(_differentiate, setup_context=_save)
