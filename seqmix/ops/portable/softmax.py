"""Softmax attention over part of the keys, in a form that can be merged with the other parts:

lse = log sum_j exp(logit_j)        out = sum_j exp(logit_j - lse) v_j
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqmix.ops.portable.chunks import NEVER

# Over more keys than this, queries go a tile at a time and the backward pass recomputes their weights.
_TILE = 256


class Attended(NamedTuple):
    out: Tensor  # [..., queries, V]
    lse: Tensor  # [..., queries, 1]; about NEVER for a query that saw no key


def average(logits: Tensor, values: Tensor) -> Attended:
    """Weigh ``values [..., keys, V]`` by the softmax of ``logits [..., queries, keys]``."""
    peak = logits.detach().amax(-1, keepdim=True)
    weights = (logits - peak).exp()
    total = weights.sum(-1, keepdim=True)
    return Attended(weights @ values / total, peak + total.log())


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

    ``key_bias``, ``[..., keys, 1]``, is added to every query's logits.
    """
    count = keys.shape[-2]

    def attend(tile: Tensor, offset: int) -> tuple[Tensor, Tensor]:
        logits = tile @ keys.mT
        if key_bias is not None:
            logits = logits + key_bias.mT
        if window is not None and offset + tile.shape[-2] > window:
            logits = logits + band_bias(logits, offset, window)
        out, lse = average(logits, values)
        return out, lse

    if count <= _TILE:
        return Attended(*attend(queries, count))
    tiles = [
        checkpoint(attend, tile, count + i * _TILE, use_reentrant=False, preserve_rng_state=False)
        for i, tile in enumerate(queries.split(_TILE, dim=-2))
    ]
    return Attended(torch.cat([out for out, _ in tiles], -2), torch.cat([lse for _, lse in tiles], -2))
