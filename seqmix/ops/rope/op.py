"""RoPE's rotation on the Triton kernel, as the custom op ``seqmix::rotate``."""

from typing import Any

from torch import Tensor

from seqmix.ops.custom_op import custom_op
from seqmix.ops.rope.arguments import RopeInputs, RopeOptions


@custom_op("seqmix::rotate")
def forward(inputs: RopeInputs, options: RopeOptions) -> Tensor:
    from seqmix.ops.rope.kernels import passes

    return passes.rotate(inputs, options)[0]


@forward.register_fake
def _(inputs: RopeInputs, options: RopeOptions) -> Tensor:
    return inputs.x.new_empty(inputs.x.shape)


@custom_op("seqmix::rotate_backward")
def backward(inputs: RopeInputs, options: RopeOptions, source: Tensor | None) -> list[Tensor]:
    """``inputs.x`` is the output's gradient. Only the stream's gradient needs the forward's x, ``source``."""
    from seqmix.ops.rope.kernels import passes

    return passes.rotate(inputs._replace(positions=-inputs.positions), options, source=source)


@backward.register_fake
def _(inputs: RopeInputs, options: RopeOptions, source: Tensor | None) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (inputs.x, inputs.stream) if x is not None]


def _save(ctx: Any, inputs: RopeInputs, output: Tensor) -> None:
    ctx.save_for_backward(None if inputs.stream is None else inputs.x, *inputs[1:])


def _differentiate(ctx: Any, d_out: Tensor) -> dict[str, Tensor]:
    source, *others = ctx.saved_tensors
    return dict(zip(("x", "stream"), backward(RopeInputs(d_out, *others), ctx.options, source), strict=False))


forward.register_autograd(_differentiate, setup_context=_save)
