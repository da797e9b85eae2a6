"""Linear attention and the delta rule on the Triton kernels, as the custom op ``seqmix::linear_attention``.

The launches are in kernels/passes.py, which is imported on first use, so that seqmix imports without Triton.
"""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.any_length import for_any_length
from seqmix.ops.backends import working_dtype
from seqmix.ops.custom_op import custom_op, present
from seqmix.ops.linear import chunked
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, sequence_count


def linear_attention(inputs: LinearInputs, options: LinearOptions) -> tuple[Tensor, Tensor]:
    if inputs.q.numel() == 0:
        return chunked.linear_attention(inputs, options)
    out, state, *_ = forward(inputs, options)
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
def forward(inputs: LinearInputs, options: LinearOptions) -> list[Tensor]:
    """The output and the final state, followed by what the backward needs."""
    from seqmix.ops.linear.kernels.passes import LinearCall, new_saved

    saved = new_saved(inputs)
    return [*LinearCall(inputs, options, saved).forward(), *saved]


@forward.register_fake
def _(inputs: LinearInputs, options: LinearOptions) -> list[Tensor]:
    from seqmix.ops.linear.kernels.passes import new_saved

    return [*_new_outputs(inputs, options), *new_saved(inputs)]


@custom_op("seqmix::linear_attention_backward")
def backward(
    inputs: LinearInputs, options: LinearOptions, saved: list[Tensor], d_out: Tensor, d_final: Tensor | None
) -> list[Tensor]:
    from seqmix.ops.linear.kernels.passes import LinearCall

    return LinearCall(inputs, options, saved).backward(d_out, d_final)


@backward.register_fake
def _(inputs: LinearInputs, *unused: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in present(inputs).values()]


def _save(ctx: Any, inputs: LinearInputs, output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *unused: None
) -> dict[str, Tensor]:
    saved, count = ctx.saved_tensors, len(LinearInputs._fields)
    inputs = LinearInputs(*saved[:count])
    d_out = torch.zeros_like(inputs.v) if d_out is None else d_out
    d_final = d_final if ctx.options.output_final_state else None
    gradients = backward(inputs, ctx.options, list(saved[count:]), d_out, d_final)
    return dict(zip(present(inputs), gradients, strict=True))


def _flops(inputs: LinearInputs, *unused: Any) -> int:
    """Those of the lines at the head of chunked.py, in chunks of 64."""
    (batch, length, heads, value_size), key_size = inputs.v.shape, inputs.k.shape[3]
    readers = 1 if inputs.beta is None and inputs.erase is None else 2
    each = (1 + readers) * key_size * value_size + readers * 64 * (key_size + value_size)
    return 2 * batch * length * heads * each


forward.register_autograd(_differentiate, setup_context=_save)
forward.register_flops(_flops)
backward.register_flops(_flops, 2)
