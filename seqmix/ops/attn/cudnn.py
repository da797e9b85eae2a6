"""Dense attention with sinks on cuDNN's kernels, which know of none.

A sink only adds to the softmax's denominator:

    lse = log(exp(lse of the keys) + exp(sink))        out = exp(lse of the keys - lse) out of the keys

Flash attention's backward takes its weights from the lse and its ``delta`` from the output. Given these two,
it returns the right gradients. ``scaled_dot_product_attention`` hides the lse, so its operators are called.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.attn.op import flops
from seqmix.ops.custom_op import Op, present

_aten = torch.ops.aten


def applies(q: Tensor, v: Tensor) -> bool:
    """For input that flash attention covers: whether cuDNN is the faster, and has a backward."""
    is_covered = q.is_cuda and q.shape[1] >= 128 and q.shape[3] == v.shape[3] and q.shape[3] in (64, 128)
    return is_covered and torch.cuda.get_device_properties(q.device).major == 9 and _is_enabled()


@torch.compiler.assume_constant_result
def _is_enabled() -> bool:
    return torch.backends.cudnn.is_available() and torch.backends.cuda.cudnn_sdp_enabled()


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [x.transpose(1, 2) for x in tensors]


def _forward(inputs: AttentionInputs, options: AttentionOptions) -> list[Tensor]:
    """The output, a copy of it that the caller cannot change, and the lse ``[B, HQ, T]``."""
    assert inputs.sinks is not None
    out, own_lse, *_ = _aten._scaled_dot_product_cudnn_attention(
        *_heads_first(*inputs[:3]), None, True, is_causal=True, scale=options.scale
    )
    own_lse = own_lse.reshape(out.shape[:3])
    lse = torch.logaddexp(own_lse, inputs.sinks.float()[:, None])
    out = out.transpose(1, 2).contiguous().mul_((own_lse - lse).exp().mT[..., None])
    return [out, out.clone(), lse.contiguous()]


def _backward(
    inputs: AttentionInputs, options: AttentionOptions, out: Tensor, lse: Tensor, d_out: Tensor
) -> list[Tensor]:
    assert inputs.sinks is not None
    length, no_dropout = out.shape[1], lse.new_empty((), dtype=torch.int64)
    gradients = _aten._scaled_dot_product_cudnn_attention_backward(
        *_heads_first(d_out.contiguous(), *inputs[:3], out.contiguous()),
        *(lse.contiguous()[..., None], no_dropout, no_dropout, None, None, None, length, length, 0.0, True),
        scale=options.scale,
    )
    delta = d_out.float().mul_(out).sum(-1).mT
    d_sinks = -((inputs.sinks.float()[:, None] - lse).exp() * delta).sum((0, 2))
    return [*(dx.transpose(1, 2).contiguous() for dx in gradients), d_sinks]


forward = Op("seqmix::sink_attention", _forward, launches=False)
backward = Op("seqmix::sink_attention_backward", _backward, launches=False)


@forward.register_fake
def _(inputs: AttentionInputs, options: AttentionOptions) -> list[Tensor]:
    q = inputs.q
    return [q.new_empty(q.shape), q.new_empty(q.shape), q.new_empty(q.transpose(1, 2).shape[:3]).float()]


@backward.register_fake
def _(
    inputs: AttentionInputs, options: AttentionOptions, out: Tensor, lse: Tensor, _: Tensor
) -> list[Tensor]:
    return [*(x.new_empty(x.shape) for x in inputs[:3]), lse.new_empty(lse.shape[1])]


def _save(ctx: Any, inputs: AttentionInputs, output: Sequence[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs, *output[1:])


def _differentiate(ctx: Any, d_out: Tensor, *unused: None) -> dict[str, Tensor]:
    *tensors, out, lse = ctx.saved_tensors
    inputs = AttentionInputs(*tensors)
    return dict(zip(present(inputs), backward(inputs, ctx.options, out, lse, d_out), strict=True))


forward.register_autograd(_differentiate, setup_context=_save)
forward.register_flops(lambda inputs, options: flops(inputs, options, reflects=False))
backward.register_flops(lambda inputs, options, *_: flops(inputs, options, reflects=False), 2.5)
