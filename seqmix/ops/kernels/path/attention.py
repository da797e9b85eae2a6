"""Softmax attention over the tree.

A chunk of queries starts from its own keys, whose weights the chunk kernel left. Then, at each level where
it lies in a right half, it meets the keys of the left half, both already carried to the midpoint. That is
plain flash attention, one chunk of keys at a step. Logits are in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.path import ranges
from seqmix.ops.kernels.path.layout import token_row, tree_row
from seqmix.ops.kernels.tiles import Descriptor, Pointer, Scalar, Tile, block, cells, program, store_rows


class Context(NamedTuple):
    """What decides a logit besides the tree. Bounds never decrease along a row."""

    bounds: Tensor | None  # [B * HQ, padded] a query's first visible key
    gates: Tensor | None  # [B * HQ, levels, padded] see gates.py
    longest: Tensor  # see ranges.py


@triton.jit
def stream(source: Descriptor, head: Scalar, chunk: Scalar, heads: Scalar) -> Tile:
    """One chunk of one head from a descriptor over ``[B, T, heads * D]``, with zeros past the end."""
    CHUNK: tl.constexpr = source.block_shape[1]
    WIDTH: tl.constexpr = source.block_shape[2]
    head = head.to(tl.int32)
    return source.load([head // heads, chunk * CHUNK, head % heads * WIDTH]).reshape(CHUNK, WIDTH)


@triton.jit
def visible_keys(
    bounds: Pointer, head: Scalar, chunk: Scalar, padded: Scalar, CHUNK: tl.constexpr
) -> tl.tuple:
    """Each query's first visible key, the first chunk that any sees, and the first that all see whole."""
    if bounds is None:
        return 0, 0, 0
    else:
        bounds += head * padded + chunk * CHUNK
        first = tl.load(bounds + tl.arange(0, CHUNK))
        return first, tl.load(bounds) // CHUNK, tl.cdiv(tl.load(bounds + CHUNK - 1), CHUNK)


@triton.jit
def hide_keys(logits: Tile, first: Tile, key_chunk: Scalar) -> Tile:
    CHUNK: tl.constexpr = logits.shape[1]
    return tl.where(
        tl.arange(0, CHUNK)[None, :] >= (first - key_chunk * CHUNK)[:, None], logits, float("-inf")
    )


@triton.jit
def _weigh(logits: Tile, factor: Scalar, total: Tile, peak: Tile) -> tl.tuple:
    """One step of the online softmax, on ``factor * logits``.

    It gives the weights, the factor by which the earlier ones fade, and the new total and peak.
    """
    new_peak = tl.maximum(peak, tl.max(logits, 1) * factor)
    weights = tl.exp2(logits * factor - new_peak[:, None])
    fade = tl.exp2(peak - new_peak)
    return weights, fade, total * fade + tl.sum(weights, 1), new_peak


@triton.jit
def _add_values(weighted: Tile, weights: Tile, fade: Tile, values: Tile, PRECISION: tl.constexpr) -> Tile:
    return tl.dot(weights.to(values.dtype), values, weighted * fade[:, None], PRECISION)


@kernel
def attend(
    tree: tl.tuple,
    diagonal: tl.tuple,
    context: tl.tuple,
    key_stream: Descriptor,
    value_stream: Descriptor,
    gate_stream: Descriptor,
    out: Pointer,
    log_totals: Pointer,
    scale: Scalar,
    length: Scalar,
    padded: Scalar,
    levels: Scalar,
    heads: Scalar,
    group: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """One chunk of one query head.

    A step's weights meet their values one step late, so that this product runs on the matrix units while the
    next weights are computed.
    """
    place, head = program(padded // CHUNK)
    chunk, key_head = padded // CHUNK - 1 - place, head // group  # The longest programs go first.
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    factor = ranges.logit_factor(context.longest, key_head, scale)
    first, seen_from, open_from = visible_keys(context.bounds, head, chunk, padded, CHUNK)

    weights = tl.load(block(diagonal.weights, head * (padded // CHUNK) + chunk, CHUNK, CHUNK)).to(tl.float32)
    total = tl.load(diagonal.totals + head * padded + token)
    peak = tl.load(diagonal.peaks + head * padded + token)
    weighted, fade, waiting = tl.zeros([CHUNK, V], tl.float32), tl.full([CHUNK], 1.0, tl.float32), chunk

    for level in range(levels):
        half = chunk >> level
        left, midpoint = (half - 1) << level, half << level
        if (half % 2 == 1) & (seen_from < midpoint):
            query_row = tree_row(tree, head, chunk, level, padded, levels, CHUNK)
            queries = tl.load(cells(tree.queries + query_row * K, K, CHUNK, K))
            key_row = tree_row(tree, key_head, left, level, padded, levels, CHUNK).to(tl.int32)
            # A query's own gate is the same at every step, so it moves the peak rather than the logits.
            gate_row, entering = (head * levels + level).to(tl.int32), peak
            if context.gates is not None:
                entering -= tl.load(context.gates + (head * levels + level) * padded + token)
            level_peak = entering
            begin = tl.maximum(left, seen_from)
            edge = tl.minimum(tl.maximum(left, open_from), midpoint)
            # A branch inside the loop would slow every step, so steps that need a mask have a loop of their
            # own.
            for masked in tl.static_range(0 if context.bounds is None else 1, -1, -1):
                # Without num_stages here, the gates would not be fetched ahead.
                for other in tl.range(
                    begin if masked else edge, edge if masked else midpoint, num_stages=STAGES
                ):
                    keys = key_stream.load([key_row + (other - left) * CHUNK, 0])
                    values = stream(
                        value_stream, key_head, tl.where(other == begin, waiting, other - 1), heads
                    )
                    # Loaded after the product, the gates make Triton 3.6 take every exponential twice.
                    if context.gates is not None:
                        key_gates = gate_stream.load([gate_row, other * CHUNK])
                    logits = tl.dot(queries, tl.trans(keys), None, PRECISION)
                    weighted = _add_values(weighted, weights, fade, values, PRECISION)
                    if context.gates is not None:
                        logits = logits * factor + key_gates
                    if masked:
                        logits = hide_keys(logits, first, other)
                    unit = factor if context.gates is None else 1.0
                    weights, fade, total, level_peak = _weigh(logits, unit, total, level_peak)
            waiting = midpoint - 1
            peak = level_peak if context.gates is None else peak + (level_peak - entering)
    weighted = _add_values(weighted, weights, fade, stream(value_stream, key_head, waiting, heads), PRECISION)

    total = tl.where(total == 0, 1.0, total)  # Padding sees no key at all.
    tl.store(log_totals + head * padded + token, peak + tl.log2(total))
    row = token_row(head, chunk * CHUNK, length, heads * group)
    store_rows(out, row, heads * group, token < length, V, weighted * (1 / total)[:, None])
