"""The delta rule as the custom op ``seqmix::delta_rule``."""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops import portable
from seqmix.ops.fused.op import custom_op


def delta_rule(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    if q.numel() == 0 or v.numel() == 0 or _sequences(q, rest[-1]) == 0:
        return portable.delta_rule(q, k, v, *rest)
    return _forward(q, k, v, *rest)[:2]


def _sequences(q: Tensor, cu_seqlens: Tensor | None) -> int:
    return q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def _new_state(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    return v.new_empty(_sequences(k, cu_seqlens), v.shape[2], k.shape[3], v.shape[3], dtype=torch.float32)


@custom_op("seqmix::delta_rule")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float,
    initial_state: Tensor | None,
    normalize_qk: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    from seqmix.ops.kernels.delta.passes import DeltaCall
    from seqmix.ops.kernels.launch import on_device

    with on_device(q.device):
        return DeltaCall(q, k, v, beta, g, scale, initial_state, normalize_qk, cu_seqlens).forward()


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    from seqmix.ops.kernels.delta.passes import new_saved

    return v.new_empty(v.shape), _new_state(k, v, rest[-1]), *new_saved(k, v, rest[-1])


@custom_op("seqmix::delta_rule_backward")
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float,
    initial_state: Tensor | None,
    normalize_qk: bool,
    cu_seqlens: Tensor | None,
    saved: list[Tensor],
    d_out: Tensor,
    d_final: Tensor | None,
) -> list[Tensor]:
    from seqmix.ops.kernels.delta.passes import DeltaCall
    from seqmix.ops.kernels.launch import on_device

    with on_device(q.device):
        call = DeltaCall(q, k, v, beta, g, scale, initial_state, normalize_qk, cu_seqlens)
        return call.backward(d_out, d_final, *saved)


@_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (*arguments[:5], arguments[6]) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.scale, initial_state, ctx.normalize_qk, cu_seqlens = inputs
    ctx.save_for_backward(*tensors, initial_state, cu_seqlens, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *unused: None
) -> tuple[Tensor | None, ...]:
    q, k, v, beta, g, initial_state, cu_seqlens, *saved = ctx.saved_tensors
    d_out = torch.zeros_like(v) if d_out is None else d_out
    gradients = _backward(
        q, k, v, beta, g, ctx.scale, initial_state, ctx.normalize_qk, cu_seqlens, saved, d_out, d_final
    )
    dg = None if g is None else gradients[4]
    return *gradients[:4], dg, None, None if initial_state is None else gradients[-1], None, None


_forward.register_autograd(_differentiate, setup_context=_save)
