"""Softmax attention over the tree.

A tile of queries starts with the logits inside its own chunks. Then, at each level where it lies in a right
half, it meets the keys of the left half, both already carried to the midpoint: plain flash attention.
Logits are in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.path import ranges
from seqmix.ops.kernels.path.layout import KEYS, QUERIES, origin, token_row
from seqmix.ops.kernels.tiles import Descriptor, Pointer, Scalar, Tile, load_rows, program, store_rows


class Context(NamedTuple):
    """What decides a logit besides the tree."""

    bounds: Tensor  # [1 or B * HQ, padded] a query's first visible key, or the query after a key's last
    gates: Tensor | None  # [B * HQ, levels, padded] see gates.py
    longest: Tensor  # see ranges.py


@triton.jit
def stream(source: Descriptor, head: Scalar, token: Scalar, heads: Scalar) -> Tile:
    """Rows of one head from a descriptor over ``[B, T, heads * D]``, with zeros past the end."""
    WIDTH: tl.constexpr = source.block_shape[2]
    head = head.to(tl.int32)
    return source.load([head // heads, token, head % heads * WIDTH]).reshape(source.block_shape[1], WIDTH)


@triton.jit
def own_logits(logits: Pointer, query: Tile, key: Tile, CHUNK: tl.constexpr) -> tl.tuple:
    """Where one head keeps the logits of these pairs, and which pairs share a chunk and so have one."""
    return logits + (query * CHUNK + key % CHUNK), query // CHUNK == key // CHUNK


@triton.jit
def meet_keys(
    start: Scalar,
    lowest: Scalar,
    highest: Scalar,
    level: Scalar,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """The keys that the queries from ``start`` meet at ``level``, given their lowest and highest bound.

    They run from ``begin`` to ``midpoint``, and none of them if the tile lies in a left half. From
    ``open_from`` on, every query sees them all.
    """
    half = (start + TILE - 1) // CHUNK >> level
    midpoint = (half << level) * CHUNK
    begin = tl.maximum(((half & -2) << level) * CHUNK, lowest // STEP * STEP)
    return midpoint, begin, tl.where(midpoint > start, midpoint, highest)


@triton.jit
def hide_keys(logits: Tile, query: Tile, key: Tile, first: Tile, midpoint: Scalar) -> Tile:
    """Mask the keys before each query's first. A tile of two chunks straddles the lowest level's midpoint."""
    first = tl.where(query >= midpoint, first, midpoint)
    return tl.where((key[None, :] >= first[:, None]) & (key < midpoint)[None, :], logits, float("-inf"))


@triton.jit
def _absorb(
    state: tl.tuple, logits: Tile, factor: Scalar, shift: Tile, values: Tile, PRECISION: tl.constexpr
) -> tl.tuple:
    """One step of the online softmax, on ``factor * logits`` plus a ``shift`` for each row."""
    out, total, peak = state
    new_peak = tl.maximum(peak, tl.max(logits, 1) * factor + shift)
    weights = tl.exp2(logits * factor + (shift - new_peak)[:, None])
    fade = tl.exp2(peak - new_peak)
    out = tl.dot(weights.to(values.dtype), values, out * fade[:, None], PRECISION)
    return out, total * fade + tl.sum(weights, 1), new_peak


@kernel
def attend(
    tree: tl.tuple,
    context: tl.tuple,
    key_stream: Descriptor,
    value_stream: Descriptor,
    out: Pointer,
    log_totals: Pointer,
    scale: Scalar,
    shared: Scalar,
    length: Scalar,
    padded: Scalar,
    levels: Scalar,
    heads: Scalar,
    group: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One tile of one query head. ``shared`` is 1 if all heads have the same bounds."""
    tile, head = program(padded // TILE)
    start = padded - TILE - tile * TILE  # The longest tiles go first.
    token = start + tl.arange(0, TILE)
    key_head = head // group
    factor = ranges.logit_factor(context.longest, key_head, scale)
    bounds = context.bounds + tl.where(shared == 1, 0, head) * padded
    first, lowest, highest = (
        tl.load(bounds + token),
        tl.load(bounds + start),
        tl.load(bounds + start + TILE - 1),
    )

    no_shift = tl.zeros([TILE], tl.float32)
    state = tl.zeros([TILE, V], tl.float32), no_shift, no_shift - 1e30
    for offset in tl.static_range(0, TILE, STEP):
        key = start + offset + tl.arange(0, STEP)
        addresses, kept = own_logits(tree.logits + head * padded * CHUNK, token[:, None], key[None, :], CHUNK)
        values = stream(value_stream, key_head, start + offset, heads)
        state = _absorb(state, tl.load(addresses, kept, float("-inf")), 1.0, no_shift, values, PRECISION)

    for level in range(levels):
        midpoint, begin, open_from = meet_keys(start, lowest, highest, level, CHUNK, TILE, STEP)
        if begin < midpoint:
            query_row = origin(head, midpoint, level, padded, levels, QUERIES, CHUNK) + start
            queries = load_rows(tree.queries, query_row, 1, token >= midpoint, K)
            row = origin(key_head, midpoint, level, padded, levels, KEYS, CHUNK).to(tl.int32)
            shift = no_shift
            if context.gates is not None:
                gates = context.gates + (head * levels + level) * padded
                shift = tl.where(token >= midpoint, tl.load(gates + token), 0.0)
            for position in range(begin, midpoint, STEP):
                key = position + tl.arange(0, STEP)
                logits = tl.dot(queries, tl.trans(key_stream.load([row + position, 0])), None, PRECISION)
                if context.gates is not None:
                    logits = logits * factor + tl.load(gates + key)[None, :]
                if position < open_from:
                    logits = hide_keys(logits, token, key, first, midpoint)
                values = stream(value_stream, key_head, position, heads)
                state = _absorb(
                    state, logits, factor if context.gates is None else 1.0, shift, values, PRECISION
                )

    weighted, total, peak = state
    # Padding sees no key at all.
    total = tl.where(total == 0, 1.0, total)
    tl.store(log_totals + head * padded + token, peak + tl.log2(total))
    row_out = token_row(head, start, length, heads * group)
    store_rows(out, row_out, heads * group, token < length, V, weighted * (1 / total)[:, None])
