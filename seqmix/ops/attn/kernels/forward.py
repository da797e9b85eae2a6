"""Softmax attention over the tree.

A chunk of queries starts from its own keys, whose weights the chunk kernel left. Then, at each level where
it lies in a right half, it meets the keys of the left half, both already carried to the midpoint. That is
plain flash attention, one chunk of keys at a step. Logits are in base 2.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.layout import token_row, tree_row
from seqmix.ops.attn.kernels.softcap import split_factor, tanh
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    LOG2_E,
    Pointer,
    Scalar,
    Tile,
    TmaDescriptor,
    block,
    cells,
    program,
    store_rows,
)


class LogitTerms(NamedTuple):
    """What decides a logit besides the tree. ``first_key`` never decreases along a row."""

    first_key: Tensor | None  # [B * HQ, padded] a query's first visible key
    gates: Tensor | None  # [B * HQ, levels, padded] see gates.py
    softcap: float | None


@triton.jit
def load_chunk(source: TmaDescriptor, head: Scalar, chunk: Scalar, heads: Scalar) -> Tile:
    """One chunk of one head from a descriptor over ``[B, T, heads * D]``, with zeros past the end."""
    CHUNK: tl.constexpr = source.block_shape[1]
    WIDTH: tl.constexpr = source.block_shape[2]
    head = head.to(tl.int32)
    return source.load([head // heads, chunk * CHUNK, head % heads * WIDTH]).reshape(CHUNK, WIDTH)


@triton.jit
def visible_keys(
    first_key: Pointer, head: Scalar, chunk: Scalar, padded: Scalar, CHUNK: tl.constexpr
) -> tl.tuple:
    """Each query's first visible key, the first chunk that any sees, and the first that all see whole."""
    if first_key is None:
        return 0, 0, 0
    else:
        first_key += head * padded + chunk * CHUNK
        first = tl.load(first_key + tl.arange(0, CHUNK))
        return first, tl.load(first_key) // CHUNK, tl.cdiv(tl.load(first_key + CHUNK - 1), CHUNK)


@triton.jit
def hide_keys(logits: Tile, first: Tile, key_chunk: Scalar) -> Tile:
    CHUNK: tl.constexpr = logits.shape[1]
    return tl.where(
        tl.arange(0, CHUNK)[None, :] >= (first - key_chunk * CHUNK)[:, None], logits, float("-inf")
    )


@triton.jit
def _online_softmax(logits: Tile, factor: Tile, l_i: Tile, m_i: Tile) -> tl.tuple:
    """One step of the online softmax, on ``factor * logits``.

    It gives the weights, the rescale of the earlier ones, and the new row sum and row max.
    """
    m_new = tl.maximum(m_i, tl.max(logits, 1) * factor)
    p = tl.exp2(logits * scaling.by_row(factor) - m_new[:, None])
    alpha = tl.exp2(m_i - m_new)
    return p, alpha, l_i * alpha + tl.sum(p, 1), m_new


@triton.jit
def _add_values(acc: Tile, p: Tile, alpha: Tile, values: Tile, PRECISION: tl.constexpr) -> Tile:
    return tl.dot(p.to(values.dtype), values, acc * alpha[:, None], PRECISION)


@kernel
def path_fwd(
    tree: tl.tuple,
    diagonal: tl.tuple,
    terms: tl.tuple,
    scales: tl.tuple,
    k_desc: TmaDescriptor,
    v_desc: TmaDescriptor,
    gate_desc: TmaDescriptor,
    sinks: Pointer,
    out: Pointer,
    lse: Pointer,
    exact_out: Pointer,
    training: Scalar,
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
    """One chunk of one query head. In ``training``, ``exact_out`` gets the output in float32.

    A step's weights meet their values one step late, so that this product runs on the matrix units while the
    next weights are computed.
    """
    place, head = program(padded // CHUNK)
    chunk, key_head = padded // CHUNK - 1 - place, head // group  # The longest programs go first.
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    factor = scaling.logit_factor(scaling.norms_of(scales, key_head, token, heads), scale)
    inner, factor = split_factor(factor, terms.softcap)
    first, seen_from, open_from = visible_keys(terms.first_key, head, chunk, padded, CHUNK)

    p = tl.load(block(diagonal.weights, head * (padded // CHUNK) + chunk, CHUNK, CHUNK)).to(tl.float32)
    l_i = tl.load(diagonal.row_sum + head * padded + token)
    m_i = tl.load(diagonal.row_max + head * padded + token)
    acc, alpha, waiting = tl.zeros([CHUNK, V], tl.float32), tl.full([CHUNK], 1.0, tl.float32), chunk

    for level in range(levels):
        half = chunk >> level
        left, midpoint = (half - 1) << level, half << level
        if (half % 2 == 1) & (seen_from < midpoint):
            query_row = tree_row(tree, head, chunk, level, padded, levels, CHUNK)
            queries = tl.load(cells(tree.queries + query_row * K, K, CHUNK, K))
            key_row = tree_row(tree, key_head, left, level, padded, levels, CHUNK).to(tl.int32)
            # A query's own gate is the same at every step, so it moves the row max rather than the logits.
            gate_row, entering = (head * levels + level).to(tl.int32), m_i
            if terms.gates is not None:
                entering -= tl.load(terms.gates + (head * levels + level) * padded + token)
            m_level = entering
            begin = tl.maximum(left, seen_from)
            edge = tl.minimum(tl.maximum(left, open_from), midpoint)
            # A branch inside the loop would slow every step, so steps that need a mask have a loop of their
            # own.
            for masked in tl.static_range(0 if terms.first_key is None else 1, -1, -1):
                # Without num_stages here, the gates would not be fetched ahead.
                for other in tl.range(
                    begin if masked else edge, edge if masked else midpoint, num_stages=STAGES
                ):
                    keys = k_desc.load([key_row + (other - left) * CHUNK, 0])
                    values = load_chunk(v_desc, key_head, tl.where(other == begin, waiting, other - 1), heads)
                    # Loaded after the product, the gates make Triton 3.6 take every exponential twice.
                    if terms.gates is not None:
                        key_gates = gate_desc.load([gate_row, other * CHUNK])
                    logits = tl.dot(queries, tl.trans(keys), None, PRECISION)
                    acc = _add_values(acc, p, alpha, values, PRECISION)
                    if terms.softcap is not None:
                        logits = tanh(logits * scaling.by_row(inner), keys.dtype)
                    if terms.gates is not None:
                        logits = logits * scaling.by_row(factor) + key_gates
                    if masked:
                        logits = hide_keys(logits, first, other)
                    unit = factor if terms.gates is None else tl.full([], 1.0, tl.float32)
                    p, alpha, l_i, m_level = _online_softmax(logits, unit, l_i, m_level)
            waiting = midpoint - 1
            m_i = m_level if terms.gates is None else m_i + (m_level - entering)
    acc = _add_values(acc, p, alpha, load_chunk(v_desc, key_head, waiting, heads), PRECISION)

    if sinks is not None:
        sink = tl.full([CHUNK, 1], LOG2_E, tl.float32) * tl.load(sinks + head % (heads * group))
        _, alpha, l_i, m_i = _online_softmax(sink, tl.full([], 1.0, tl.float32), l_i, m_i)
        acc *= alpha[:, None]
    l_i = tl.where(l_i == 0, 1.0, l_i)  # Padding sees no key at all.
    tl.store(lse + head * padded + token, m_i + tl.log2(l_i))
    row = token_row(head, chunk * CHUNK, length, heads * group)
    acc *= (1 / l_i)[:, None]
    if training != 0:
        store_rows(exact_out, row, heads * group, token < length, V, acc)
    acc = scaling.unless_invalid(scaling.by_row(scaling.norms_of(scales, key_head, token, heads)), acc)
    store_rows(out, row, heads * group, token < length, V, acc)
