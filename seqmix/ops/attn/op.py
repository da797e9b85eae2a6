"""Attention on the Triton kernels, as the custom op ``seqmix::path_attention``. With no ``w`` it is plain.

The launches are in kernels/passes.py, which is imported on first use, so that seqmix imports without Triton.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.any_length import for_any_length
from seqmix.ops.attn import chunked
from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.custom_op import custom_op
from seqmix.ops.tracing import needs_gradients


def attention(inputs: AttentionInputs, options: AttentionOptions) -> Tensor:
    if inputs.q.numel() == 0:
        return chunked.attention(inputs, options)
    return forward(inputs, options, needs_gradients(inputs))[0]


def _new_output(inputs: AttentionInputs, options: AttentionOptions) -> Tensor:
    return inputs.v.new_empty(*inputs.q.shape[:3], inputs.v.shape[3])


torch_attention = for_any_length("seqmix::path_attention_torch", chunked.attention, _new_output)


@custom_op("seqmix::path_attention")
def forward(inputs: AttentionInputs, options: AttentionOptions, training: bool) -> list[Tensor]:
    """The output, followed by what the backward needs. The output is not among that, so it may be changed."""
    from seqmix.ops.attn.kernels.passes import PathCall

    return PathCall(inputs, options, reflects=inputs.w is not None).forward(training)


@forward.register_fake
def _(inputs: AttentionInputs, options: AttentionOptions, training: bool) -> list[Tensor]:
    from seqmix.ops.attn.kernels.passes import new_saved

    clean = [] if inputs.cu_seqlens is None else [x.new_empty(x.shape) for x in inputs[:3]]
    return [_new_output(inputs, options), *new_saved(inputs, options, training).flatten(), *clean]


@custom_op("seqmix::path_attention_backward")
def backward(
    inputs: AttentionInputs, options: AttentionOptions, reflects: bool, saved: list[Tensor], d_out: Tensor
) -> list[Tensor]:
    """The gradients of q, k and v, then in float32 those of any w, beta and g."""
    from seqmix.ops.attn.kernels.passes import PathCall

    return PathCall(inputs, options, reflects=reflects).backward(d_out, saved)


@backward.register_fake
def _(
    inputs: AttentionInputs, options: AttentionOptions, reflects: bool, saved: list[Tensor], d_out: Tensor
) -> list[Tensor]:
    k, g = inputs.k, inputs.g
    wide = ([k.shape, k.shape[:3]] if reflects else []) + ([] if g is None else [g.shape])
    return [x.new_empty(x.shape) for x in inputs[:3]] + [k.new_empty(s, dtype=torch.float32) for s in wide]


def _save(ctx: Any, inputs: AttentionInputs, output: Sequence[Tensor], training: bool) -> None:
    """``w`` and ``beta`` are saved only as the kernels rounded them, and a packed row as they cleaned it."""
    # The lse stays in the graph, so that a second derivative meets the backward op and is refused.
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    # A program that was traced without gradients may be trained all the same.
    saved = list(output if training else forward(inputs, ctx.options, True))[1:]
    if inputs.cu_seqlens is not None:
        *saved, q, k, v = saved
        inputs = inputs._replace(q=q, k=k, v=v)
    ctx.reflects = inputs.w is not None
    ctx.save_for_backward(*inputs._replace(w=None, beta=None), *saved)


def _differentiate(ctx: Any, d_out: Tensor | None, *unused: Tensor | None) -> dict[str, Tensor]:
    if d_out is None:
        return {}
    tensors, count = ctx.saved_tensors, len(AttentionInputs._fields)
    inputs, saved = AttentionInputs(*tensors[:count]), list(tensors[count:])
    names = ["q", "k", "v", *["w", "beta"] * ctx.reflects, *["g"] * (inputs.g is not None)]
    return dict(zip(names, backward(inputs, ctx.options, ctx.reflects, saved, d_out), strict=True))


def _flops(inputs: AttentionInputs, options: AttentionOptions, reflects: bool) -> int:
    """Those of the visible pairs, and PaTH's in chunks of 64. A packed row counts as one document."""
    (batch, length, query_heads, size), (_, _, heads, value_size) = inputs.q.shape, inputs.v.shape
    reach = torch.sym_min(length, options.window or length)
    products = query_heads * (length * reach - reach * (reach - 1) // 2) * (size + value_size)
    if reflects:
        products += length * size * (heads * (4 * 64 + size) + query_heads * 2 * 64)
    return 2 * batch * products


forward.register_autograd(_differentiate, setup_context=_save)
forward.register_flops(lambda inputs, options, _: _flops(inputs, options, inputs.w is not None))
backward.register_flops(lambda inputs, options, reflects, *_: _flops(inputs, options, reflects), 2.5)
