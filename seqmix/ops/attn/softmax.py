"""Softmax attention over part of the keys, in a form that can be merged with the other parts.

lse = log sum_j exp(logit_j)        p_j = exp(logit_j - lse)        out = sum_j p_j v_j
backward:  dlogit_j = p_j (dout' v_j - dout' out + dlse)
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops.backends import no_autocast
from seqmix.ops.chunks import NEVER, exp_

# Queries go this many at a time, so that logits take memory linear in the number of keys.
_TILE = 128


class Attended(NamedTuple):
    out: Tensor  # [..., queries, V]
    lse: Tensor  # [..., queries, 1]; NEVER or less for a query that saw no key


def average(logits: Tensor, values: Tensor) -> Attended:
    """Weigh ``values`` by the softmax of ``logits [..., queries, keys]``, which are overwritten."""
    row_max = logits.detach().amax(-1, keepdim=True)
    weights = exp_(logits.sub_(row_max))
    row_sum = weights.sum(-1, keepdim=True)
    return Attended(weights @ values / row_sum, row_max + row_sum.log())


def merge(a: Attended, b: Attended) -> Attended:
    """Attention over the keys of both."""
    return Attended(torch.lerp(a.out, b.out, torch.sigmoid(b.lse - a.lse)), torch.logaddexp(a.lse, b.lse))


def band_bias(logits: Tensor, offset: int, window: int | None) -> Tensor:
    """0 where a query sees a key and NEVER elsewhere. The first query is ``offset`` after the first key."""
    never = logits.new_full(logits.shape[-2:], NEVER)
    future = never.triu(offset + 1)
    return future if window is None else future + never.tril(offset - window)


def attend_to_past(
    queries: Tensor, keys: Tensor, values: Tensor, key_bias: Tensor | None, window: int | None
) -> Attended:
    """Attention of scaled queries to the keys that come just before them, in memory linear in both.

    ``key_bias``, ``[..., keys, 1]``, is added to every query's logits. Leading axes broadcast to those of
    ``queries``.
    """
    return Attended(*_TiledAttention.apply(queries, keys, values, key_bias, window))


def _tile_logits(
    queries: Tensor, keys: Tensor, key_bias: Tensor | None, window: int | None, start: int
) -> Tensor:
    logits = queries[..., start : start + _TILE, :] @ keys.mT
    if key_bias is not None:
        logits += key_bias.mT
    if window is not None:
        logits += band_bias(logits, keys.shape[-2] + start, window)
    return logits


class _TiledAttention(torch.autograd.Function):
    """Keeps no weights between the passes: the backward recomputes them from ``lse``."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, key_bias: Tensor | None, window: int | None
    ) -> tuple[Tensor, Tensor]:
        out = queries.new_empty(*queries.shape[:-1], values.shape[-1])
        lse = queries.new_empty(*queries.shape[:-1], 1)
        for start in range(0, queries.shape[-2], _TILE):
            rows = (..., slice(start, start + _TILE), slice(None))
            out[rows], lse[rows] = average(_tile_logits(queries, keys, key_bias, window, start), values)
        ctx.save_for_backward(queries, keys, values, key_bias, out, lse)
        ctx.window = window
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None, None]:
        queries, keys, values, key_bias, out, lse = ctx.saved_tensors
        dqueries, dkeys, dvalues = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
        dbias = None if key_bias is None else torch.zeros_like(key_bias)
        shift = dlse - (dout * out).sum(-1, keepdim=True)
        with no_autocast(queries.device):
            for start in range(0, queries.shape[-2], _TILE):
                rows = (..., slice(start, start + _TILE), slice(None))
                weights = exp_(_tile_logits(queries, keys, key_bias, ctx.window, start).sub_(lse[rows]))
                dlogits = (dout[rows] @ values.mT).add_(shift[rows]).mul_(weights)
                dqueries[rows] = dlogits @ keys
                dkeys += (dlogits.mT @ queries[rows]).sum_to_size(keys.shape)
                dvalues += (weights.mT @ dout[rows]).sum_to_size(values.shape)
                if dbias is not None:
                    dbias += dlogits.sum(-2, keepdim=True).mT.sum_to_size(dbias.shape)
        return dqueries, dkeys, dvalues, dbias, None
