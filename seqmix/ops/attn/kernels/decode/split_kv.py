"""Softmax attention of carried queries over the frozen keys, which are split to fill the GPU.

    logit[i, j] = size_j keys_j' queries_i + gates_j + gates_i

Each share of the keys gives an output and its lse, which ``attn_decode_combine`` merges with the tail's. The
rows of a tile are all the tokens and query heads of one key head, so that each key is read once.

PaTH's boundary ends a tile. Plain attention's is the row's length, and is ``RAGGED``: the slots after it may
hold anything.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels.decode.layout import boundary_of, split_range
from seqmix.ops.attn.kernels.layout import NO_MAX
from seqmix.ops.attn.kernels.softcap import capped
from seqmix.ops.kernels.decode import (
    kernel,
    length_of,
    load_vector,
    load_vectors,
    place,
    store_vector,
    store_vectors,
)
from seqmix.ops.kernels.tiles import Pointer, Scalar, power_of_two, program


class SplitPartials(NamedTuple):
    """Attention over each share of the frozen keys."""

    out: Tensor  # [B, T, HQ, parts, V]
    lse: Tensor  # [B, T, HQ, parts]


@kernel
def attn_decode_split_kv(
    seqlens: tl.tuple,
    cache: tl.tuple,
    local: tl.tuple,
    splits: tl.tuple,
    softcap: Scalar,
    window: Scalar,
    num_splits: Scalar,
    tokens: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr,
    STAGES: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """One tile of one key head's queries, against one share of its keys."""
    KEY_WIDTH: tl.constexpr = min(WIDTH, 128) if K <= 128 else WIDTH  # Only TAPE's values need the rest.
    tiles = tl.cdiv(tokens * group, TILE)
    piece, head = program(tiles * num_splits)
    tile, part = piece % tiles, piece // tiles
    line = tile * TILE + tl.arange(0, TILE)
    # Spare lines repeat earlier ones, and are not stored.
    token, member = line // group % tokens, line % group
    at = place(head, token, tokens, heads) * group + member
    queries = load_vectors(local.queries, at, K, KEY_WIDTH)
    size, shrink = power_of_two(tl.max(tl.abs(queries), 1))
    queries = (queries * shrink[:, None]).to(cache.keys.dtype.element_ty)

    oldest = length_of(seqlens.before, head // heads) - window + 1
    boundary = oldest + window - 1 if RAGGED else boundary_of(seqlens.before, head // heads)
    begin, end = split_range(oldest + tile * TILE // group, boundary, part, num_splits, LOOP_TILE)
    out, l_i = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE], tl.float32)
    m_i = l_i + NO_MAX
    for position in tl.range(begin, end, LOOP_TILE, num_stages=STAGES):
        offset = tl.arange(0, LOOP_TILE)
        slot = tl.multiple_of(head * slots + position % slots, LOOP_TILE) + offset
        keys = load_vectors(cache.keys, slot, K, KEY_WIDTH)
        logits = tl.dot(queries, tl.trans(keys), None, "tf32x3")
        logits = capped(logits * (size[:, None] * tl.load(cache.sizes + slot)[None, :]), softcap)
        if cache.gates is not None:
            corner = tl.multiple_of((head * group + member) * slots + position % slots, LOOP_TILE)
            logits += tl.load(cache.gates + corner[:, None] + offset[None, :])
        logits = tl.where((position + offset)[None, :] >= (oldest + token)[:, None], logits, float("-inf"))
        if RAGGED:
            logits = tl.where((position + offset < boundary)[None, :], logits, float("-inf"))

        m_new = tl.maximum(m_i, tl.max(logits, 1))
        alpha, weights = tl.exp(m_i - m_new), tl.exp(logits - m_new[:, None])
        values = load_vectors(cache.v, slot, V, WIDTH, position + offset < boundary if RAGGED else None)
        out = tl.dot(weights.to(values.dtype), values, out * alpha[:, None], "tf32x3")
        l_i, m_i = l_i * alpha + tl.sum(weights, 1), m_new

    l_i = tl.maximum(l_i, 1.0)  # A share may hold no visible key.
    lse = m_i + tl.log(l_i)
    if local.gates is not None:
        lse += tl.load(local.gates + at)
    live = line < tokens * group
    store_vectors(splits.out, at * num_splits + part, live, V, out / l_i[:, None])
    tl.store(splits.lse + at * num_splits + part, lse, live)


@kernel
def attn_decode_combine(
    local: tl.tuple,
    splits: tl.tuple,
    out: Pointer,
    num_splits: Scalar,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """One query of one query head. Its lse replaces the local one."""
    at = tl.program_id(0).to(tl.int64)
    acc, l_i, m_i = load_vector(local.out, at, True, V, WIDTH), 1.0, tl.load(local.lse + at)
    for done in range(0, num_splits, LOOP_TILE):
        part = done + tl.arange(0, LOOP_TILE)
        index = at * num_splits + tl.minimum(part, num_splits - 1)
        averages = load_vectors(splits.out, index, V, WIDTH)
        lse = tl.where(part < num_splits, tl.load(splits.lse + index), float("-inf"))
        m_new = tl.maximum(m_i, tl.max(lse))
        alpha, weights = tl.exp(m_i - m_new), tl.exp(lse - m_new)
        acc = acc * alpha + tl.sum(weights[:, None] * averages, 0)
        l_i, m_i = l_i * alpha + tl.sum(weights), m_new
    store_vector(out, at, V, acc / l_i)
    tl.store(local.lse + at, m_i + tl.log(l_i))
