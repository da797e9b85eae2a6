"""Attention on the Triton kernels, as the custom op ``seqmix::path_attention``. With no ``w`` it is plain.

The launches are in kernels/passes.py, which is imported on first use, so that seqmix imports without Triton.
"""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attn import chunked
from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.custom_op import custom_op


def attention(inputs: AttentionInputs, options: AttentionOptions) -> Tensor:
    if inputs.q.numel() == 0:
        return chunked.attention(inputs, options)
    return forward(inputs, options)[0]


@custom_op("seqmix::path_attention")
def forward(
    inputs: AttentionInputs, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, followed by what the backward needs."""
    from seqmix.ops.attn.kernels.passes import PathCall

    return PathCall(inputs, options, reflects=inputs.w is not None).forward()


@forward.register_fake
def _(inputs: AttentionInputs, options: AttentionOptions) -> Any:
    from seqmix.ops.attn.kernels.passes import new_saved

    return inputs.v.new_empty(*inputs.q.shape[:3], inputs.v.shape[3]), *new_saved(inputs)


@custom_op("seqmix::path_attention_backward")
def backward(
    inputs: AttentionInputs, options: AttentionOptions, reflects: bool, results: list[Tensor], d_out: Tensor
) -> list[Tensor]:
    """The gradients of q, k and v, then in float32 those of any w, beta and g."""
    from seqmix.ops.attn.kernels.passes import PathCall

    return PathCall(inputs, options, reflects=reflects).backward(d_out, *results)


@backward.register_fake
def _(
    inputs: AttentionInputs, options: AttentionOptions, reflects: bool, results: list[Tensor], d_out: Tensor
) -> list[Tensor]:
    k, g = inputs.k, inputs.g
    wide = ([k.shape, k.shape[:3]] if reflects else []) + ([] if g is None else [g.shape])
    return [x.new_empty(x.shape) for x in inputs[:3]] + [k.new_empty(s, dtype=torch.float32) for s in wide]


def _save(ctx: Any, inputs: AttentionInputs, output: tuple[Tensor, ...]) -> None:
    """``w`` and ``beta`` are saved only as the kernels rounded them."""
    ctx.reflects = inputs.w is not None
    ctx.save_for_backward(*inputs._replace(w=None, beta=None), *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, *unused: None) -> dict[str, Tensor]:
    saved, count = ctx.saved_tensors, len(AttentionInputs._fields)
    inputs, results = AttentionInputs(*saved[:count]), list(saved[count:])
    d_out = torch.zeros_like(results[0]) if d_out is None else d_out
    names = ["q", "k", "v", *["w", "beta"] * ctx.reflects, *["g"] * (inputs.g is not None)]
    return dict(zip(names, backward(inputs, ctx.options, ctx.reflects, results, d_out), strict=True))


forward.register_autograd(_differentiate, setup_context=_save)
