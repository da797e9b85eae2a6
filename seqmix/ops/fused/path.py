"""PaTH attention as the custom op ``seqmix::path_attention``. With no ``w`` it is plain attention."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops import portable
from seqmix.ops.fused.op import custom_op


def attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return path_attention(q, k, v, None, None, *rest)


def path_attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    if q.numel() == 0 or v.numel() == 0:
        return portable.path_attention(q, k, v, *rest)
    return _forward(q, k, v, *rest)[0]


@custom_op("seqmix::path_attention")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor | None,
    beta: Tensor | None,
    g: Tensor | None,
    scale: float,
    window: int | None,
    cu_seqlens: Tensor | None,
    prune: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    from seqmix.ops.kernels.launch import on_device
    from seqmix.ops.kernels.path.passes import PathCall

    with on_device(q.device):
        return PathCall(q, k, v, g, scale, window, cu_seqlens, prune, w is not None).forward(w, beta)


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, w: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    from seqmix.ops.kernels.path.passes import new_saved

    return v.new_empty(*q.shape[:3], v.shape[3]), *new_saved(q, k, v, w is not None)


@custom_op("seqmix::path_attention_backward")
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float,
    window: int | None,
    cu_seqlens: Tensor | None,
    prune: bool,
    reflects: bool,
    results: list[Tensor],
    d_out: Tensor,
) -> list[Tensor]:
    from seqmix.ops.kernels.launch import on_device
    from seqmix.ops.kernels.path.passes import PathCall

    with on_device(q.device):
        return PathCall(q, k, v, g, scale, window, cu_seqlens, prune, reflects).backward(d_out, *results)


@_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, *rest: Any) -> list[Tensor]:
    *_, reflects, _results, _d_out = rest
    wide = ([k.shape, k.shape[:3]] if reflects else []) + ([] if g is None else [g.shape])
    return [x.new_empty(x.shape) for x in (q, k, v)] + [
        k.new_empty(shape, dtype=torch.float32) for shape in wide
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    q, k, v, w, _beta, g, ctx.scale, ctx.window, cu_seqlens, ctx.prune = inputs
    ctx.reflects = w is not None
    ctx.save_for_backward(q, k, v, g, cu_seqlens, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_out: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    q, k, v, g, cu_seqlens, *results = ctx.saved_tensors
    d_out = torch.zeros_like(results[0]) if d_out is None else d_out
    options = ctx.scale, ctx.window, cu_seqlens, ctx.prune, ctx.reflects
    gradients = _backward(q, k, v, g, *options, results, d_out)
    of_reflections = gradients[3:5] if ctx.reflects else (None, None)
    return *gradients[:3], *of_reflections, None if g is None else gradients[-1], None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)
