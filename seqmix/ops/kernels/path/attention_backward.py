"""The backward of attention.py: flash attention's for each node, from the top of the tree down.

    dlogit = weight * (d_out v' - d_out out')
    dQ_R = dlogit K_L + dQ_up P_L        dK_L = dlogit' Q_R + dK_up P_R'

Queries and keys have a kernel each, so that no sum needs an atomic and results repeat bit for bit.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.path import ranges
from seqmix.ops.kernels.path.attention import hide_keys, stream, visible_keys
from seqmix.ops.kernels.path.layout import product_index, token_row, tree_row
from seqmix.ops.kernels.tiles import (
    Descriptor,
    Pointer,
    Scalar,
    block,
    cells,
    in_registers,
    load_rows,
    narrow,
    product,
    program,
    store_rows,
    strict_lower,
)


class Rows(NamedTuple):
    """The softmax's numbers for each query."""

    log_totals: Tensor  # [B * HQ, padded] the logarithm of its denominator
    means: Tensor  # [B * HQ, padded] d_out . out
    flow: Tensor | None  # [B * HQ, levels + 1, padded] zeroed, and filled for gate_gradient


@kernel
def attend_dq(
    tree: tl.tuple,
    diagonal: tl.tuple,
    context: tl.tuple,
    rows: tl.tuple,
    key_stream: Descriptor,
    value_stream: Descriptor,
    gate_stream: Descriptor,
    v: Pointer,
    d_out: Pointer,
    d_queries: Pointer,
    d_diagonal: Pointer,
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
) -> None:
    """One chunk of one query head. ``d_diagonal`` gets the gradient of the logits within the chunk."""
    chunks = padded // CHUNK
    place, head = program(chunks)
    chunk, key_head = chunks - 1 - place, head // group
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    row = token_row(head, chunk * CHUNK, length, heads * group)
    upstream = load_rows(d_out, row, heads * group, token < length, V)
    own_values = load_rows(v, token_row(key_head, chunk * CHUNK, length, heads), heads, token < length, V)
    own_weights = tl.load(block(diagonal.weights, head * chunks + chunk, CHUNK, CHUNK))
    factor = ranges.logit_factor(context.longest, key_head, scale)
    boost = ranges.gradient_boost(context.longest, key_head)
    first, seen_from, open_from = visible_keys(context.bounds, head, chunk, padded, CHUNK)
    log_total = tl.load(rows.log_totals + head * padded + token)
    mean = tl.load(rows.means + head * padded + token) * boost
    share = tl.exp2(tl.load(diagonal.peaks + head * padded + token) - log_total)
    # At 128 channels, two programs fit a multiprocessor only if their own tiles stay out of shared memory.
    if K + V > 128:
        upstream = in_registers(upstream)

    d_own = tl.dot(upstream, tl.trans(own_values), None, PRECISION) * boost - mean[:, None]
    d_own *= share[:, None] * own_weights
    tl.store(block(d_diagonal, head * chunks + chunk, CHUNK, CHUNK), d_own)
    if rows.flow is not None:
        straddling = strict_lower(d_own)
        flow = tl.sum(straddling, 1) - tl.sum(straddling, 0)

    total = tl.zeros([CHUNK, K], tl.float32)
    for depth in range(levels):
        level = levels - 1 - depth
        half = chunk >> level
        left, midpoint = (half - 1) << level, half << level
        if half % 2 == 1:
            query_row = tree_row(tree, head, chunk, level, padded, levels, CHUNK)
            # Above the nearest level whose keys are all hidden, nothing has a gradient.
            if seen_from < midpoint:
                queries = tl.load(cells(tree.queries + query_row * K, K, CHUNK, K))
                if tree.products is not None and seen_from < left:
                    sibling = tl.load(
                        block(tree.products, product_index(key_head, half - 1, level, chunks), K, K)
                    )
                    total = product(total, sibling, None, PRECISION)
                if K + V > 128:
                    queries = in_registers(queries)
                key_row = tree_row(tree, key_head, left, level, padded, levels, CHUNK).to(tl.int32)
                gate_row, shift = (head * levels + level).to(tl.int32), -log_total
                if context.gates is not None:
                    shift += tl.load(context.gates + (head * levels + level) * padded + token)
                begin = tl.maximum(left, seen_from)
                edge = tl.minimum(tl.maximum(left, open_from), midpoint)
                for masked in tl.static_range(0 if context.bounds is None else 1, -1, -1):
                    for other in range(begin if masked else edge, edge if masked else midpoint):
                        keys = key_stream.load([key_row + (other - left) * CHUNK, 0])
                        values = stream(value_stream, key_head, other, heads)
                        logits = tl.dot(queries, tl.trans(keys), None, PRECISION)
                        d_weights = tl.dot(upstream, tl.trans(values), None, PRECISION)
                        logits = logits * factor + shift[:, None]
                        if context.gates is not None:
                            logits += gate_stream.load([gate_row, other * CHUNK])
                        if masked:
                            logits = hide_keys(logits, first, other)
                        d_logits = tl.exp2(logits) * (d_weights * boost - mean[:, None])
                        if rows.flow is not None:
                            flow += tl.sum(d_logits, 1)
                        total = tl.dot(d_logits.to(keys.dtype), keys, total, PRECISION)
            # A leaf gets its gradient even if that is 0.
            if tree.products is not None and (seen_from < midpoint or midpoint == chunk):
                tl.store(cells(d_queries + query_row * K, K, CHUNK, K), total)
    if tree.products is None:
        tl.store(block(d_queries, head * chunks + chunk, CHUNK, K), total)
    if rows.flow is not None:
        tl.store(rows.flow + (head * (levels + 1) + levels) * padded + token, flow / boost)


@kernel
def attend_dkv(
    tree: tl.tuple,
    diagonal: tl.tuple,
    context: tl.tuple,
    rows: tl.tuple,
    query_stream: Descriptor,
    d_out_stream: Descriptor,
    shift_stream: Descriptor,
    mean_stream: Descriptor,
    stops: Pointer,
    v: Pointer,
    d_out: Pointer,
    d_keys: Pointer,
    dv: Pointer,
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
) -> None:
    """One chunk of one key head, against every query head of its group. Logits are held keys by queries.

    ``shift_stream`` gives each query's log total, less its gate at each level if there are gates. With
    bounds, ``stops [B * HQ, padded]`` gives the query after the last that sees each key.
    """
    chunks = padded // CHUNK
    chunk, head = program(chunks)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    row = token_row(head, chunk * CHUNK, length, heads)
    values = load_rows(v, row, heads, token < length, V)
    factor = ranges.logit_factor(context.longest, head, scale)
    boost = ranges.gradient_boost(context.longest, head)

    d_values = tl.zeros([CHUNK, V], tl.float32)
    seen_until = chunks if context.bounds is None else 0
    for member in range(group):
        query_head = head * group + member
        own_upstream = load_rows(d_out, row * group + member, heads * group, token < length, V)
        own_weights = tl.load(block(diagonal.weights, query_head * chunks + chunk, CHUNK, CHUNK))
        log_total = tl.load(rows.log_totals + query_head * padded + token)
        share = tl.exp2(tl.load(diagonal.peaks + query_head * padded + token) - log_total)
        own_weights = narrow(own_weights * share[:, None], own_upstream.dtype)
        d_values = tl.dot(tl.trans(own_weights), own_upstream, d_values, PRECISION)
        if context.bounds is not None:
            last_stop = tl.load(stops + query_head * padded + chunk * CHUNK + CHUNK - 1)
            seen_until = tl.maximum(seen_until, tl.cdiv(last_stop, CHUNK))

    total = tl.zeros([CHUNK, K], tl.float32)
    for depth in range(levels):
        level = levels - 1 - depth
        half = chunk >> level
        midpoint, right_end = (half + 1) << level, (half + 2) << level
        if (half % 2 == 0) & (midpoint < chunks):
            key_row = tree_row(tree, head, chunk, level, padded, levels, CHUNK)
            if midpoint < seen_until:
                keys = tl.load(cells(tree.keys + key_row * K, K, CHUNK, K))
                if tree.products is not None and right_end < seen_until:
                    sibling = tl.load(
                        block(tree.products, product_index(head, half + 1, level, chunks), K, K)
                    )
                    total = product(total, tl.trans(sibling), None, PRECISION)
                for member in range(group):
                    query_head = head * group + member
                    end = tl.minimum(right_end, seen_until)
                    edge = end
                    if context.bounds is not None:
                        own_stops = stops + query_head * padded + chunk * CHUNK
                        end = tl.minimum(end, tl.cdiv(tl.load(own_stops + CHUNK - 1), CHUNK))
                        edge = tl.maximum(tl.minimum(end, tl.load(own_stops) // CHUNK), midpoint)
                    query_row = tree_row(tree, query_head, midpoint, level, padded, levels, CHUNK).to(
                        tl.int32
                    )
                    shift_row = query_head.to(tl.int32)
                    if context.gates is not None:
                        shift_row = shift_row * levels + level
                        key_gates = tl.load(context.gates + (query_head * levels + level) * padded + token)
                    flow = tl.zeros([CHUNK], tl.float32)
                    for masked in tl.static_range(1 if context.bounds is None else 2):
                        for other in range(edge if masked else midpoint, end if masked else edge):
                            queries = query_stream.load([query_row + (other - midpoint) * CHUNK, 0])
                            upstream = stream(d_out_stream, query_head, other, heads * group)
                            logits = tl.dot(keys, tl.trans(queries), None, PRECISION) * factor
                            logits -= shift_stream.load([shift_row, other * CHUNK])
                            if context.gates is not None:
                                logits += key_gates[:, None]
                            if masked:
                                stop = tl.load(own_stops + tl.arange(0, CHUNK)) - other * CHUNK
                                logits = tl.where(
                                    tl.arange(0, CHUNK)[None, :] < stop[:, None], logits, float("-inf")
                                )
                            weights = tl.exp2(logits)
                            d_values = tl.dot(weights.to(upstream.dtype), upstream, d_values, PRECISION)
                            d_weights = tl.dot(values, tl.trans(upstream), None, PRECISION)
                            mean = mean_stream.load([query_head.to(tl.int32), other * CHUNK])
                            d_logits = weights * (d_weights * boost - mean * boost)
                            if rows.flow is not None:
                                flow -= tl.sum(d_logits, 1)
                            total = tl.dot(d_logits.to(queries.dtype), queries, total, PRECISION)
                    if rows.flow is not None:
                        tl.store(
                            rows.flow + (query_head * (levels + 1) + level) * padded + token, flow / boost
                        )
            if tree.products is not None and (midpoint < seen_until or midpoint == chunk + 1):
                tl.store(cells(d_keys + key_row * K, K, CHUNK, K), total)
    if tree.products is None:
        tl.store(block(d_keys, head * chunks + chunk, CHUNK, K), total)
    store_rows(dv, row, heads, token < length, V, d_values)
