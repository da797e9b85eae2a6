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
from seqmix.ops.attn.softmax import natural_lse
from seqmix.ops.backends import working_dtype
from seqmix.ops.custom_op import custom_op, present
from seqmix.ops.tracing import needs_gradients


def attention(inputs: AttentionInputs, options: AttentionOptions) -> tuple[Tensor, Tensor | None]:
    if inputs.q.numel() == 0:
        return chunked.attention(inputs, options)
    out, lse = forward(inputs, options, needs_gradients(inputs))[:2]
    if not options.return_lse:
        return out, None
    # The kernels keep their own lse finite in an invalid document.
    lse = natural_lse(lse, inputs.q) + 0 * out[..., 0].detach()
    if inputs.cu_seqlens is not None:
        lse = torch.where(
            torch.arange(lse.shape[1], device=lse.device)[:, None] < inputs.cu_seqlens[-1], lse, 0
        )
    return out, lse.contiguous()


def _new_outputs(inputs: AttentionInputs, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    v, tokens = inputs.v, inputs.q.shape[:3]
    lse = v.new_empty(tokens if options.return_lse else (0,), dtype=working_dtype(v.dtype))
    return v.new_empty(*tokens, v.shape[3]), lse


torch_attention = for_any_length("seqmix::path_attention_torch", chunked.attention, _new_outputs)


@custom_op("seqmix::path_attention")
def forward(inputs: AttentionInputs, options: AttentionOptions, training: bool) -> list[Tensor]:
    """The output, followed by what the backward needs. The output is not among that, so it may be changed."""
    from seqmix.ops.attn.kernels.passes import PathCall

    return PathCall(inputs, options, reflects=inputs.w is not None).forward(training)


@forward.register_fake
def _(inputs: AttentionInputs, options: AttentionOptions, training: bool) -> list[Tensor]:
    from seqmix.ops.attn.kernels.passes import new_saved

    clean = [] if inputs.cu_seqlens is None else [x.new_empty(x.shape) for x in inputs[:3]]
    return [_new_outputs(inputs, options)[0], *new_saved(inputs, options, training).flatten(), *clean]


@custom_op("seqmix::path_attention_backward")
def backward(
    inputs: AttentionInputs,
    options: AttentionOptions,
    reflects: bool,
    saved: list[Tensor],
    d_out: Tensor,
    d_lse: Tensor | None,
) -> list[Tensor]:
    """The gradients of q, k and v, then in float32 those of any w, beta, g and sinks."""
    from seqmix.ops.attn.kernels.passes import PathCall

    return PathCall(inputs, options, reflects=reflects).backward(d_out, d_lse, saved)


@backward.register_fake
def _(inputs: AttentionInputs, options: AttentionOptions, reflects: bool, *unused: Any) -> list[Tensor]:
    k = inputs.k
    wide = [k.shape, k.shape[:3]] * reflects + [x.shape for x in (inputs.g, inputs.sinks) if x is not None]
    return [x.new_empty(x.shape) for x in inputs[:3]] + [k.new_empty(s, dtype=torch.float32) for s in wide]


def _save(ctx: Any, inputs: AttentionInputs, output: Sequence[Tensor], training: bool) -> None:
    """``w`` and ``beta`` are saved only as the kernels rounded them, and a packed row as they cleaned it."""
    # The lse always stays in the graph, so that a second derivative meets the backward op and is refused.
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    # A program that was traced without gradients may be trained all the same.
    saved = list(output if training else forward(inputs, ctx.options, True))[1:]
    if inputs.cu_seqlens is not None:
        *saved, q, k, v = saved
        inputs = inputs._replace(q=q, k=k, v=v)
    ctx.reflects = inputs.w is not None
    ctx.save_for_backward(*inputs._replace(w=None, beta=None), *saved)


def _differentiate(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *unused: None) -> dict[str, Tensor]:
    tensors, count = ctx.saved_tensors, len(AttentionInputs._fields)
    inputs, saved = AttentionInputs(*tensors[:count]), list(tensors[count:])
    d_out = _new_outputs(inputs, ctx.options)[0].zero_() if d_out is None else d_out
    gradients = backward(
        inputs, ctx.options, ctx.reflects, saved, d_out, d_lse if ctx.options.return_lse else None
    )
    names = ["q", "k", "v", *["w", "beta"] * ctx.reflects, *list(present(inputs))[3:]]
    return dict(zip(names, gradients, strict=True))


def flops(inputs: AttentionInputs, options: AttentionOptions, reflects: bool) -> int:
    """Those of the visible pairs, and PaTH's in chunks of 64. A packed row counts as one document."""
    (batch, length, query_heads, size), (_, _, heads, value_size) = inputs.q.shape, inputs.v.shape
    reach = torch.sym_min(length, options.window or length)
    products = query_heads * (length * reach - reach * (reach - 1) // 2) * (size + value_size)
    if reflects:
        products += length * size * (heads * (4 * 64 + size) + query_heads * 2 * 64)
    return 2 * batch * products


forward.register_autograd(_differentiate, setup_context=_save)
forward.register_flops(lambda inputs, options, _: flops(inputs, options, inputs.w is not None))
backward.register_flops(lambda inputs, options, reflects, *_: flops(inputs, options, reflects), 2.5)
