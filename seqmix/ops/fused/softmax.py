"""Plain attention as the custom op ``seqmix::attention``."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops import portable


def attention(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, scale: float, *rest: Any) -> Tensor:
    if q.numel() == 0 or v.numel() == 0:
        return portable.attention(q, k, v, g, scale, *rest)
    return with_log_totals(q, k, v, g, scale, *rest)[0]


def with_log_totals(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, scale: float, *rest: Any
) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm in base 2 of each query's denominator, ``[B * HQ, padded]``."""
    # The kernels find a row's peak before they scale it, which needs a positive scale.
    if scale <= 0:
        q, scale = q * (-1 if scale else 0), -scale or 1.0
    return _forward(q, k, v, g, scale, *rest)


@torch.library.custom_op("seqmix::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float,
    window: int | None,
    cu_seqlens: Tensor | None,
    prune: bool,
) -> tuple[Tensor, Tensor]:
    from seqmix.ops.kernels.launch import on_device
    from seqmix.ops.kernels.plain.passes import PlainCall

    with on_device(q.device):
        return PlainCall(q, k, v, g, scale, window, cu_seqlens, prune).forward()


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    from seqmix.ops.kernels.softmax.call import new_log_totals

    return v.new_empty(*q.shape[:3], v.shape[3]), new_log_totals(q)


@torch.library.custom_op("seqmix::attention_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float,
    window: int | None,
    cu_seqlens: Tensor | None,
    prune: bool,
    results: list[Tensor],
    d_out: Tensor,
) -> list[Tensor]:
    from seqmix.ops.kernels.launch import on_device
    from seqmix.ops.kernels.plain.passes import PlainCall

    with on_device(q.device):
        return PlainCall(q, k, v, g, scale, window, cu_seqlens, prune).backward(d_out, *results)


@_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, *rest: Any) -> list[Tensor]:
    gate = [] if g is None else [g.new_empty(g.shape, dtype=torch.float32)]
    return [x.new_empty(x.shape) for x in (q, k, v)] + gate


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, g, ctx.scale, ctx.window, cu_seqlens, ctx.prune = inputs
    ctx.save_for_backward(q, k, v, g, cu_seqlens, *output)
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, d_out: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, g, cu_seqlens, *results = ctx.saved_tensors
    gradients = _backward(q, k, v, g, ctx.scale, ctx.window, cu_seqlens, ctx.prune, results, d_out)
    return *gradients[:3], None if g is None else gradients[3], None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
