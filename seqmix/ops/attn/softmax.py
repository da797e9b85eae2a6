"""Softmax attention over part of the keys, in a form that can be merged with the other parts.

lse = log sum_j exp(logit_j)        p_j = exp(logit_j - lse)        out = sum_j p_j v_j
backward:  dlogit_j = p_j (dout' v_j - dout' out + dlse)
"""

import math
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


class Visibility(NamedTuple):
    """What hides keys from queries, besides lying in the future."""

    window: int | None
    query_seq_idx: Tensor | None  # [..., queries, 1] each one's document
    key_seq_idx: Tensor | None


def average(logits: Tensor, values: Tensor) -> Attended:
    """Weigh ``values`` by the softmax of ``logits [..., queries, keys]``, which are overwritten."""
    row_max = logits.detach().amax(-1, keepdim=True)
    weights = exp_(logits.sub_(row_max))
    row_sum = weights.sum(-1, keepdim=True)
    return Attended(weights @ values / row_sum, row_max + row_sum.log())


def merge(a: Attended, b: Attended) -> Attended:
    """Attention over the keys of both."""
    return Attended(torch.lerp(a.out, b.out, torch.sigmoid(b.lse - a.lse)), torch.logaddexp(a.lse, b.lse))


def with_sinks(attended: Attended, sinks: Tensor) -> Attended:
    """Attention over one more key, whose logits are ``sinks`` and whose value is 0."""
    return Attended(attended.out * torch.sigmoid(attended.lse - sinks), torch.logaddexp(attended.lse, sinks))


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def hide_keys_(logits: Tensor, visibility: Visibility, offset: int) -> Tensor:
    """Give NEVER to the keys that a query must not see. The first query is ``offset`` after the first key."""
    (window, query_seq_idx, key_seq_idx), (queries, keys) = visibility, logits.shape[-2:]
    if offset >= keys and window is None and query_seq_idx is None:
        return logits
    every = torch.ones(queries, keys, dtype=torch.bool, device=logits.device)
    hidden = every.triu(offset + 1)
    if window is not None:
        hidden = hidden | every.tril(offset - window)
    if query_seq_idx is not None and key_seq_idx is not None:
        hidden = hidden | (query_seq_idx[..., :queries, :] != key_seq_idx.mT)
    return logits.masked_fill_(hidden, NEVER)


def attend_to_past(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    key_bias: Tensor | None,
    softcap: float | None,
    visibility: Visibility,
) -> Attended:
    """Attention of scaled queries to the keys that come just before them, in memory linear in both.

    ``key_bias``, ``[..., keys, 1]``, is added to every query's logits. Leading axes broadcast to those of
    ``queries``.
    """
    return Attended(*_TiledAttention.apply(queries, keys, values, key_bias, softcap, *visibility))


def _tile_products(queries: Tensor, keys: Tensor, softcap: float | None, start: int) -> Tensor:
    return capped(queries[..., start : start + _TILE, :] @ keys.mT, softcap)


def _tile_logits(logits: Tensor, key_bias: Tensor | None, visibility: Visibility, start: int) -> Tensor:
    """Add the bias to a tile's products, which may be overwritten, and hide keys."""
    if key_bias is not None:
        logits = logits + key_bias.mT
    if visibility.query_seq_idx is not None:
        visibility = visibility._replace(query_seq_idx=visibility.query_seq_idx[..., start:, :])
    return hide_keys_(logits, visibility, logits.shape[-1] + start)


class _TiledAttention(torch.autograd.Function):
    """Keeps no weights between the passes: the backward recomputes them from ``lse``."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        key_bias: Tensor | None,
        softcap: float | None,
        window: int | None,
        query_seq_idx: Tensor | None,
        key_seq_idx: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        visibility = Visibility(window, query_seq_idx, key_seq_idx)
        tiles = []
        for start in range(0, queries.shape[-2], _TILE):
            products = _tile_products(queries, keys, softcap, start)
            tiles.append(average(_tile_logits(products, key_bias, visibility, start), values))
        return torch.cat([tile.out for tile in tiles], -2), torch.cat([tile.lse for tile in tiles], -2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        *tensors, ctx.softcap, ctx.window, query_seq_idx, key_seq_idx = inputs
        ctx.save_for_backward(*tensors, *output, query_seq_idx, key_seq_idx)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dlse: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, key_bias, out, lse, *seq_idx = ctx.saved_tensors
        visibility = Visibility(ctx.window, *seq_idx)
        shift = dlse - (dout * out).sum(-1, keepdim=True)
        # Under vmap, `shift` has the batch if any tensor does, and so do these.
        dqueries, dkeys, dvalues = (shift.new_zeros(x.shape) for x in (queries, keys, values))
        dbias = None if key_bias is None else shift.new_zeros(key_bias.shape)
        with no_autocast(queries.device):
            for start in range(0, queries.shape[-2], _TILE):
                rows = (..., slice(start, start + _TILE), slice(None))
                products = _tile_products(queries, keys, ctx.softcap, start)
                slopes = None if ctx.softcap is None else 1 - (products / ctx.softcap).square()
                weights = exp_(_tile_logits(products, key_bias, visibility, start) - lse[rows])
                dlogits = (dout[rows] @ values.mT + shift[rows]).mul_(weights)
                if dbias is not None:
                    dbias += dlogits.sum(-2, keepdim=True).mT.sum_to_size(dbias.shape)
                if slopes is not None:
                    dlogits = dlogits * slopes
                dqueries[rows] = dlogits @ keys
                dkeys += (dlogits.mT @ queries[rows]).sum_to_size(keys.shape)
                dvalues += (weights.mT @ dout[rows]).sum_to_size(values.shape)
        return dqueries, dkeys, dvalues, dbias, None, None, None, None


def natural_lse(lse: Tensor, q: Tensor) -> Tensor:
    """``[B, T, HQ]``, from the kernels' ``[B * HQ, padded]`` in base 2."""
    tokens = torch.arange(q.shape[1], device=q.device)
    return math.log(2) * lse.index_select(1, tokens).unflatten(0, (-1, q.shape[2])).mT
