"""The backward of attention.py: flash attention's for each node, from the top of the tree down.

    dlogit = weight * (d_out v' - d_out out')
    dQ_R = dlogit K_L + dQ_up P_L        dK_L = dlogit' Q_R + dK_up P_R'

Queries and keys have a kernel each, so that no sum needs an atomic and results repeat bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.path import ranges
from seqmix.ops.kernels.path.attention import hide_keys, meet_keys, own_logits, stream
from seqmix.ops.kernels.path.layout import KEYS, QUERIES, origin, product_index, token_row
from seqmix.ops.kernels.tiles import (
    Descriptor,
    Pointer,
    Scalar,
    block,
    load_rows,
    product,
    program,
    store_rows,
)


class Rows(NamedTuple):
    """The softmax's numbers for each query."""

    log_totals: Tensor  # [B * HQ, padded] the logarithm of its denominator
    means: Tensor  # [B * HQ, padded] d_out . out
    flow: Tensor | None  # [B * HQ, levels + 2, padded] filled for gate_gradient


@kernel
def attend_dq(
    tree: tl.tuple,
    context: tl.tuple,
    rows: tl.tuple,
    key_stream: Descriptor,
    value_stream: Descriptor,
    d_out: Pointer,
    d_queries: Pointer,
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
    """One tile of one query head. It also replaces ``tree.logits`` by their gradient, so it runs last."""
    tile, head = program(padded // TILE)
    start = padded - TILE - tile * TILE
    token = start + tl.arange(0, TILE)
    key_head = head // group
    factor = ranges.logit_factor(context.longest, key_head, scale)
    boost = ranges.gradient_boost(context.longest, key_head)
    bounds = context.bounds + tl.where(shared == 1, 0, head) * padded
    first, lowest, highest = (
        tl.load(bounds + token),
        tl.load(bounds + start),
        tl.load(bounds + start + TILE - 1),
    )
    upstream = load_rows(
        d_out, token_row(head, start, length, heads * group), heads * group, token < length, V
    )
    log_total = tl.load(rows.log_totals + head * padded + token)
    mean = tl.load(rows.means + head * padded + token) * boost

    flow = tl.zeros([TILE], tl.float32)
    for offset in tl.static_range(0, TILE, STEP):
        key = start + offset + tl.arange(0, STEP)
        addresses, kept = own_logits(tree.logits + head * padded * CHUNK, token[:, None], key[None, :], CHUNK)
        weights = tl.exp2(tl.load(addresses, kept, float("-inf")) - log_total[:, None])
        d_weights = tl.dot(
            upstream, tl.trans(stream(value_stream, key_head, start + offset, heads)), None, PRECISION
        )
        d_logits = weights * (d_weights * boost - mean[:, None])
        tl.debug_barrier()  # Every warp has read the logits that are overwritten here.
        tl.store(addresses, d_logits, kept)
        if rows.flow is not None:
            straddling = tl.where(token[:, None] > key[None, :], d_logits, 0.0)
            flow += tl.sum(straddling, 1)
            tl.store(
                rows.flow + (head * (levels + 2) + levels) * padded + key, -tl.sum(straddling, 0) / boost
            )

    total = tl.zeros([TILE, K], tl.float32)
    for depth in range(levels):
        level = levels - 1 - depth
        half = (start + TILE - 1) // CHUNK >> level
        if half % 2 == 1:
            midpoint, begin, open_from = meet_keys(start, lowest, highest, level, CHUNK, TILE, STEP)
            right = token >= midpoint
            query_row = origin(head, midpoint, level, padded, levels, QUERIES, CHUNK) + start
            queries = load_rows(tree.queries, query_row, 1, right, K)
            if half > 1:
                left = tl.load(
                    block(tree.products, product_index(key_head, half - 1, level, padded // CHUNK), K, K)
                )
                total = tl.where(right[:, None], product(total, left, None, PRECISION), total)
            row = origin(key_head, midpoint, level, padded, levels, KEYS, CHUNK).to(tl.int32)
            shift = -log_total
            if context.gates is not None:
                gates = context.gates + (head * levels + level) * padded
                shift += tl.load(gates + token)
            for position in range(begin, midpoint, STEP):
                key = position + tl.arange(0, STEP)
                keys = key_stream.load([row + position, 0])
                logits = tl.dot(queries, tl.trans(keys), None, PRECISION)
                d_weights = tl.dot(
                    upstream, tl.trans(stream(value_stream, key_head, position, heads)), None, PRECISION
                )
                logits = logits * factor + shift[:, None]
                if context.gates is not None:
                    logits += tl.load(gates + key)[None, :]
                if position < open_from:
                    logits = hide_keys(logits, token, key, first, midpoint)
                d_logits = tl.exp2(logits) * (d_weights * boost - mean[:, None])
                if rows.flow is not None:
                    flow += tl.sum(d_logits, 1)
                total = tl.dot(d_logits.to(keys.dtype), keys, total, PRECISION)
            store_rows(d_queries, query_row, 1, right, K, total)
    if rows.flow is not None:
        tl.store(rows.flow + (head * (levels + 2) + levels + 1) * padded + token, flow / boost)


@kernel
def attend_dkv(
    tree: tl.tuple,
    context: tl.tuple,
    rows: tl.tuple,
    query_stream: Descriptor,
    d_out_stream: Descriptor,
    v: Pointer,
    d_keys: Pointer,
    dv: Pointer,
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
    """One tile of one key head, against every query head of its group. Logits are held as keys by queries."""
    tile, head = program(padded // TILE)
    start = tile * TILE
    token = start + tl.arange(0, TILE)
    factor = ranges.logit_factor(context.longest, head, scale)
    boost = ranges.gradient_boost(context.longest, head)
    value_row = token_row(head, start, length, heads)
    values = load_rows(v, value_row, heads, token < length, V)

    d_values = tl.zeros([TILE, V], tl.float32)
    for member in range(group):
        query_head = head * group + member
        for offset in tl.static_range(0, TILE, STEP):
            query = start + offset + tl.arange(0, STEP)
            addresses, kept = own_logits(
                tree.logits + query_head * padded * CHUNK, query[None, :], token[:, None], CHUNK
            )
            log_total = tl.load(rows.log_totals + query_head * padded + query)
            weights = tl.exp2(tl.load(addresses, kept, float("-inf")) - log_total[None, :])
            upstream = stream(d_out_stream, query_head, start + offset, heads * group)
            d_values = tl.dot(weights.to(upstream.dtype), upstream, d_values, PRECISION)

    total = tl.zeros([TILE, K], tl.float32)
    for depth in range(levels):
        level = levels - 1 - depth
        half = start // CHUNK >> level
        midpoint = ((half + 1) << level) * CHUNK
        if (half % 2 == 0) & (midpoint < padded):
            left = token < midpoint
            node_end = midpoint + (CHUNK << level)
            key_row = origin(head, midpoint, level, padded, levels, KEYS, CHUNK) + start
            keys = load_rows(tree.keys, key_row, 1, left, K)
            if node_end < padded:
                right = tl.load(
                    block(tree.products, product_index(head, half + 1, level, padded // CHUNK), K, K)
                )
                total = tl.where(left[:, None], product(total, tl.trans(right), None, PRECISION), total)
            for member in range(group):
                query_head = head * group + member
                bounds = context.bounds + tl.where(shared == 1, 0, query_head) * padded
                open_until = tl.where(midpoint < start + TILE, midpoint, tl.load(bounds + start))
                end = tl.minimum(tl.minimum(node_end, padded), tl.load(bounds + start + TILE - 1))
                stop = tl.where(left, tl.load(bounds + token), midpoint)
                row = origin(query_head, midpoint, level, padded, levels, QUERIES, CHUNK).to(tl.int32)
                if context.gates is not None:
                    gates = context.gates + (query_head * levels + level) * padded
                    key_gates = tl.load(gates + token)
                flow = tl.zeros([TILE], tl.float32)
                for position in range(midpoint, end, STEP):
                    query = position + tl.arange(0, STEP)
                    shift = -tl.load(rows.log_totals + query_head * padded + query)
                    mean = tl.load(rows.means + query_head * padded + query) * boost
                    queries = query_stream.load([row + position, 0])
                    upstream = stream(d_out_stream, query_head, position, heads * group)
                    logits = tl.dot(keys, tl.trans(queries), None, PRECISION)
                    d_weights = tl.dot(values, tl.trans(upstream), None, PRECISION)
                    if context.gates is not None:
                        logits = (
                            logits * factor + (shift + tl.load(gates + query))[None, :] + key_gates[:, None]
                        )
                    else:
                        logits = logits * factor + shift[None, :]
                    if position + STEP > open_until:
                        logits = tl.where(query[None, :] < stop[:, None], logits, float("-inf"))
                    weights = tl.exp2(logits)
                    d_logits = weights * (d_weights * boost - mean[None, :])
                    if rows.flow is not None:
                        flow += tl.sum(d_logits, 1)
                    d_values = tl.dot(weights.to(upstream.dtype), upstream, d_values, PRECISION)
                    total = tl.dot(d_logits.to(queries.dtype), queries, total, PRECISION)
                if rows.flow is not None:
                    tl.store(rows.flow + (query_head * (levels + 2) + level) * padded + token, -flow / boost)
            store_rows(d_keys, key_row, 1, left, K, total)
    store_rows(dv, value_row, heads, token < length, V, d_values)
