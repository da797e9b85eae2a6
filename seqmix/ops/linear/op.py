"""Linear attention and the delta rule on the Triton kernels, as the custom op ``seqmix::linear_attention``.

The launches are in kernels/, which is imported on first use, so that seqmix imports without Triton.
"""

from typing import Any

from torch import Tensor

from seqmix.ops.any_length import for_any_length
from seqmix.ops.backends import working_dtype
from seqmix.ops.custom_op import custom_op, present
from seqmix.ops.linear import chunked
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, gates_channels, sequence_count
from seqmix.ops.tracing import needs_gradients


def linear_attention(inputs: LinearInputs, options: LinearOptions) -> tuple[Tensor, Tensor]:
    if inputs.q.numel() == 0:
        return chunked.linear_attention(inputs, options)
    out, state, *_ = forward(inputs, options, needs_gradients(inputs))
    return out, state


def _new_outputs(inputs: LinearInputs, options: LinearOptions) -> tuple[Tensor, Tensor]:
    k, v = inputs.k, inputs.v
    shape = (
        (sequence_count(inputs), v.shape[2], k.shape[3], v.shape[3]) if options.output_final_state else (0,)
    )
    return v.new_empty(v.shape), v.new_empty(shape, dtype=working_dtype(v.dtype))


def _on_torch(inputs: LinearInputs, options: LinearOptions) -> tuple[Tensor, Tensor]:
    out, state = chunked.linear_attention(inputs, options)
    return out, state if options.output_final_state else out.new_empty(0, dtype=working_dtype(out.dtype))


torch_linear_attention = for_any_length("seqmix::linear_attention_torch", _on_torch, _new_outputs)


@custom_op("seqmix::linear_attention")
def forward(inputs: LinearInputs, options: LinearOptions, training: bool) -> list[Tensor]:
    """The output and the final state, followed by what the backward needs."""
    from seqmix.ops.linear.kernels.passes import LinearCall, new_saved

    saved = new_saved(inputs, training)
    return [*LinearCall(inputs, options, saved).forward(), *saved]


@forward.register_fake
def _(inputs: LinearInputs, options: LinearOptions, training: bool) -> list[Tensor]:
    from seqmix.ops.linear.kernels.passes import new_saved

    return [*_new_outputs(inputs, options), *new_saved(inputs, training)]


@custom_op("seqmix::linear_attention_backward")
def backward(
    inputs: LinearInputs, options: LinearOptions, saved: list[Tensor], d_out: Tensor, d_final: Tensor | None
) -> list[Tensor]:
    """The gradients of q and k come stacked, since the kernels use their room as one."""
    from seqmix.ops.linear.kernels.backward import differentiate
    from seqmix.ops.linear.kernels.passes import LinearCall

    return differentiate(LinearCall(inputs, options, saved), d_out, d_final)


@backward.register_fake
def _(inputs: LinearInputs, *unused: Any) -> list[Tensor]:
    q, _, v, *others = present(inputs).values()
    return [q.new_empty((2, *q.shape)), q.new_empty(v.shape), *(x.new_empty(x.shape) for x in others)]


def _save(ctx: Any, inputs: LinearInputs, output: list[Tensor], training: bool) -> None:
    # A program that was traced without gradients may be trained all the same.
    saved = list(output if training else forward(inputs, ctx.options, True))[2:]
    if saved[-1].ndim == 4 and not gates_channels(inputs):  # That is U, which segments read in place of v.
        inputs = inputs._replace(v=saved.pop()[..., : inputs.v.shape[3]])
    ctx.save_for_backward(*inputs, *saved)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *unused: None
) -> dict[str, Tensor]:
    saved, count = ctx.saved_tensors, len(LinearInputs._fields)
    inputs = LinearInputs(*saved[:count])
    d_out = inputs.q.new_zeros(inputs.v.shape) if d_out is None else d_out
    d_final = d_final if ctx.options.output_final_state else None
    dqk, *others = backward(inputs, ctx.options, list(saved[count:]), d_out, d_final)
    # They do not overlap, so each may be changed in place as if it were no view.
    dq, dk = (dx.squeeze(0) for dx in dqk.unsafe_split(1))
    return dict(zip(present(inputs), (dq, dk, *others), strict=True))


def _flops(inputs: LinearInputs, *unused: Any) -> int:
    """Those of the lines at the head of chunked.py, in chunks of 64."""
    (batch, length, heads, value_size), key_size = inputs.v.shape, inputs.k.shape[3]
    readers = 1 if inputs.beta is None and inputs.erase is None else 2
    each = (1 + readers) * key_size * value_size + readers * 64 * (key_size + value_size)
    return 2 * batch * length * heads * each


forward.register_autograd(_differentiate, setup_context=_save)
forward.register_flops(_flops)
backward.register_flops(_flops, 2)
