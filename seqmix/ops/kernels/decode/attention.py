"""Softmax attention of carried queries over the frozen keys, which are split to fill the card.

    logit[i, j] = size_j keys_j' queries_i + gates_j + gates_i

Each share of the keys gives an average and a log-sum-exp, and ``combine`` merges them with the tail's. The
rows of a tile are all the tokens and query heads of one key head, so that each key is read once.

PaTH's boundary ends a tile. Plain attention's is the row's length, and is ``RAGGED``: the slots after it may
hold anything.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.decode.layout import (
    boundary_of,
    kernel,
    length_of,
    load_vector,
    load_vectors,
    place,
    share,
    store_vector,
    store_vectors,
)
from seqmix.ops.kernels.path.layout import NO_PEAK
from seqmix.ops.kernels.tiles import Pointer, Scalar, power_of_two, program


class Far(NamedTuple):
    """Attention over each share of the frozen keys."""

    out: Tensor  # [B, T, HQ, parts, V]
    lse: Tensor  # [B, T, HQ, parts]


@kernel
def attend(
    progress: tl.tuple,
    memory: tl.tuple,
    near: tl.tuple,
    far: tl.tuple,
    window: Scalar,
    parts: Scalar,
    tokens: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
    STAGES: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """One tile of one key head's queries, against one share of its keys."""
    KEY_WIDTH: tl.constexpr = min(WIDTH, 128) if K <= 128 else WIDTH  # Only TAPE's values need the rest.
    tiles = tl.cdiv(tokens * group, TILE)
    piece, head = program(tiles * parts)
    tile, part = piece % tiles, piece // tiles
    line = tile * TILE + tl.arange(0, TILE)
    # Spare lines repeat earlier ones, and are not stored.
    token, member = line // group % tokens, line % group
    at = place(head, token, tokens, heads) * group + member
    queries = load_vectors(near.queries, at, K, KEY_WIDTH)
    size, shrink = power_of_two(tl.max(tl.abs(queries), 1))
    queries = (queries * shrink[:, None]).to(memory.keys.dtype.element_ty)

    oldest = length_of(progress.before, head // heads) - window + 1
    boundary = oldest + window - 1 if RAGGED else boundary_of(progress.before, head // heads)
    begin, end = share(oldest + tile * TILE // group, boundary, part, parts, STEP)
    out, total = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE], tl.float32)
    peak = total + NO_PEAK
    for position in tl.range(begin, end, STEP, num_stages=STAGES):
        offset = tl.arange(0, STEP)
        slot = tl.multiple_of(head * slots + position % slots, STEP) + offset
        keys = load_vectors(memory.keys, slot, K, KEY_WIDTH)
        logits = tl.dot(queries, tl.trans(keys), None, "tf32x3")
        logits *= size[:, None] * tl.load(memory.sizes + slot)[None, :]
        if memory.gates is not None:
            corner = tl.multiple_of((head * group + member) * slots + position % slots, STEP)
            logits += tl.load(memory.gates + corner[:, None] + offset[None, :])
        logits = tl.where((position + offset)[None, :] >= (oldest + token)[:, None], logits, float("-inf"))
        if RAGGED:
            logits = tl.where((position + offset < boundary)[None, :], logits, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(logits, 1))
        fade, weights = tl.exp(peak - new_peak), tl.exp(logits - new_peak[:, None])
        values = load_vectors(memory.v, slot, V, WIDTH, position + offset < boundary if RAGGED else None)
        out = tl.dot(weights.to(values.dtype), values, out * fade[:, None], "tf32x3")
        total, peak = total * fade + tl.sum(weights, 1), new_peak

    total = tl.maximum(total, 1.0)  # A share may hold no visible key.
    lse = peak + tl.log(total)
    if near.gates is not None:
        lse += tl.load(near.gates + at)
    live = line < tokens * group
    store_vectors(far.out, at * parts + part, live, V, out / total[:, None])
    tl.store(far.lse + at * parts + part, lse, live)


@kernel
def combine(
    near: tl.tuple,
    far: tl.tuple,
    out: Pointer,
    parts: Scalar,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One query of one query head."""
    at = tl.program_id(0).to(tl.int64)
    weighted, total, peak = load_vector(near.out, at, True, V, WIDTH), 1.0, tl.load(near.lse + at)
    for done in range(0, parts, STEP):
        part = done + tl.arange(0, STEP)
        index = at * parts + tl.minimum(part, parts - 1)
        averages = load_vectors(far.out, index, V, WIDTH)
        lse = tl.where(part < parts, tl.load(far.lse + index), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(lse))
        fade, weights = tl.exp(peak - new_peak), tl.exp(lse - new_peak)
        weighted = weighted * fade + tl.sum(weights[:, None] * averages, 0)
        total, peak = total * fade + tl.sum(weights), new_peak
    store_vector(out, at, V, weighted / total)
