"""The backward of forward.py: flash attention's for each node, from the top of the tree down.

    ds = p * (do v' - delta),    delta = do . out - d_lse
    dQ_R = ds K_L + dQ_up P_L        dK_L = ds' Q_R + dK_up P_R'

Queries and keys have a kernel each, so that no sum needs an atomic and results repeat bit for bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.forward import hide_keys, load_chunk, visible_keys
from seqmix.ops.attn.kernels.layout import product_at, token_row, tree_row
from seqmix.ops.attn.kernels.products import times
from seqmix.ops.attn.kernels.softcap import split_factor, tanh
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    TmaDescriptor,
    block,
    cells,
    downcast,
    in_registers,
    load_rows,
    load_strided,
    program,
    store_rows,
    strict_lower,
)


class RowStats(NamedTuple):
    """The softmax's numbers for each query."""

    lse: Tensor  # [B * HQ, padded] the logarithm of its denominator
    delta: Tensor  # [B * HQ, padded] d_out . out - d_lse
    d_gates: Tensor | None  # [B * HQ, levels + 1, padded] zeroed, and filled for gate_gradient


@triton.jit
def _factors(norms: Pointer, scale: Scalar, softcap: Scalar) -> tl.tuple:
    """``split_factor`` for the logits, and the boost for their gradients."""
    inner, factor = split_factor(scaling.by_row(scaling.logit_factor(norms, scale)), softcap)
    return inner, factor, scaling.by_row(scaling.gradient_boost(norms))


@triton.jit
def _weigh(p: Tile, x: Tile, ACROSS_DOCUMENTS: tl.constexpr) -> Tile:
    """``p x``. Where ``x`` pairs two documents, its weight is 0 and it may have overflowed."""
    if ACROSS_DOCUMENTS:
        x = tl.where(p == 0, 0.0, x)
    return p * x


@kernel
def path_bwd_dq(
    tree: tl.tuple,
    diagonal: tl.tuple,
    terms: tl.tuple,
    scales: tl.tuple,
    stats: tl.tuple,
    k_desc: TmaDescriptor,
    v_desc: TmaDescriptor,
    gate_desc: TmaDescriptor,
    v: tl.tuple,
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
    do = load_rows(d_out, row, heads * group, token < length, V)
    own_values = load_strided(v, token_row(key_head, chunk * CHUNK, length, heads), heads, token < length, V)
    own_weights = tl.load(block(diagonal.weights, head * chunks + chunk, CHUNK, CHUNK))
    norms = scaling.norms_of(scales, key_head, token, heads)
    inner, factor, boost = _factors(norms, scale, terms.softcap)
    first, seen_from, open_from = visible_keys(terms.first_key, head, chunk, padded, CHUNK)
    lse_i = tl.load(stats.lse + head * padded + token)
    delta_i = tl.load(stats.delta + head * padded + token)[:, None] * boost
    share = tl.exp2(tl.load(diagonal.row_max + head * padded + token) - lse_i)
    # At 128 channels, two programs fit a multiprocessor only if their own tiles stay out of shared memory.
    if K + V > 128:
        do = in_registers(do)

    d_own = tl.dot(do, tl.trans(own_values), None, PRECISION) * boost - delta_i
    d_own = _weigh(share[:, None] * own_weights, d_own, scales.seq_idx is not None)
    if stats.d_gates is not None:
        straddling = strict_lower(d_own)
        d_gates = tl.sum(straddling, 1) - tl.sum(straddling, 0)
    if terms.softcap is not None:
        d_own *= tl.load(block(diagonal.slopes, head * chunks + chunk, CHUNK, CHUNK))
    tl.store(block(d_diagonal, head * chunks + chunk, CHUNK, CHUNK), d_own)

    dq = tl.zeros([CHUNK, K], tl.float32)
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
                    sibling = product_at(tree.products, key_head, half - 1, level, chunks, K)
                    dq = times(dq, sibling, None, False, PRECISION)
                if K + V > 128:
                    queries = in_registers(queries)
                key_row = tree_row(tree, key_head, left, level, padded, levels, CHUNK).to(tl.int32)
                gate_row, shift = (head * levels + level).to(tl.int32), -lse_i
                if terms.gates is not None:
                    shift += tl.load(terms.gates + (head * levels + level) * padded + token)
                begin = tl.maximum(left, seen_from)
                edge = tl.minimum(tl.maximum(left, open_from), midpoint)
                for masked in tl.static_range(0 if terms.first_key is None else 1, -1, -1):
                    for other in range(begin if masked else edge, edge if masked else midpoint):
                        keys = k_desc.load([key_row + (other - left) * CHUNK, 0])
                        values = load_chunk(v_desc, key_head, other, heads)
                        logits = tl.dot(queries, tl.trans(keys), None, PRECISION)
                        dp = tl.dot(do, tl.trans(values), None, PRECISION)
                        if terms.softcap is not None:
                            capped = tanh(logits * inner, keys.dtype)
                            logits = capped
                        logits = logits * factor + shift[:, None]
                        if terms.gates is not None:
                            logits += gate_desc.load([gate_row, other * CHUNK])
                        if masked:
                            logits = hide_keys(logits, first, other)
                        ds = _weigh(
                            tl.exp2(logits), dp * boost - delta_i, masked and scales.seq_idx is not None
                        )
                        if stats.d_gates is not None:
                            d_gates += tl.sum(ds, 1)
                        if terms.softcap is not None:
                            ds *= 1 - capped * capped
                        dq = tl.dot(ds.to(keys.dtype), keys, dq, PRECISION)
            # A leaf gets its gradient even if that is 0.
            if tree.products is not None and (seen_from < midpoint or midpoint == chunk):
                tl.store(cells(d_queries + query_row * K, K, CHUNK, K), dq)
    if tree.products is None:
        tl.store(block(d_queries, head * chunks + chunk, CHUNK, K), dq)
    if stats.d_gates is not None:
        d_gates = scaling.unless_invalid(norms, d_gates / scaling.gradient_boost(norms))
        tl.store(stats.d_gates + (head * (levels + 1) + levels) * padded + token, d_gates)


@kernel
def path_bwd_dkv(
    tree: tl.tuple,
    diagonal: tl.tuple,
    terms: tl.tuple,
    scales: tl.tuple,
    stats: tl.tuple,
    q_desc: TmaDescriptor,
    do_desc: TmaDescriptor,
    shift_desc: TmaDescriptor,
    delta_desc: TmaDescriptor,
    query_end: Pointer,
    v: tl.tuple,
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

    ``shift_desc`` gives each query's lse, less its gate at each level if there are gates. With
    ``first_key``, ``query_end [B * HQ, padded]`` gives the query after the last that sees each key.
    """
    chunks = padded // CHUNK
    chunk, head = program(chunks)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    row = token_row(head, chunk * CHUNK, length, heads)
    norms = scaling.norms_of(scales, head, token, heads)
    inner, factor, boost = _factors(norms, scale, terms.softcap)

    d_values = tl.zeros([CHUNK, V], tl.float32)
    seen_until = chunks if terms.first_key is None else 0
    for member in range(group):
        query_head = head * group + member
        own_do = load_rows(d_out, row * group + member, heads * group, token < length, V)
        own_weights = tl.load(block(diagonal.weights, query_head * chunks + chunk, CHUNK, CHUNK))
        lse_i = tl.load(stats.lse + query_head * padded + token)
        share = tl.exp2(tl.load(diagonal.row_max + query_head * padded + token) - lse_i)
        own_weights = downcast(own_weights * share[:, None], own_do.dtype)
        d_values = tl.dot(tl.trans(own_weights), own_do, d_values, PRECISION)
        if terms.first_key is not None:
            last_end = tl.load(query_end + query_head * padded + chunk * CHUNK + CHUNK - 1)
            seen_until = tl.maximum(seen_until, tl.cdiv(last_end, CHUNK))

    values = load_strided(v, row, heads, token < length, V)  # Any earlier, it makes the loop spill more.
    dk = tl.zeros([CHUNK, K], tl.float32)
    for depth in range(levels):
        level = levels - 1 - depth
        half = chunk >> level
        midpoint, right_end = (half + 1) << level, (half + 2) << level
        if (half % 2 == 0) & (midpoint < chunks):
            key_row = tree_row(tree, head, chunk, level, padded, levels, CHUNK)
            if midpoint < seen_until:
                keys = tl.load(cells(tree.keys + key_row * K, K, CHUNK, K))
                if tree.products is not None and right_end < seen_until:
                    sibling = product_at(tree.products, head, half + 1, level, chunks, K)
                    dk = times(dk, sibling, None, True, PRECISION)
                for member in range(group):
                    query_head = head * group + member
                    end = tl.minimum(right_end, seen_until)
                    edge = end
                    if terms.first_key is not None:
                        own_ends = query_end + query_head * padded + chunk * CHUNK
                        end = tl.minimum(end, tl.cdiv(tl.load(own_ends + CHUNK - 1), CHUNK))
                        edge = tl.maximum(tl.minimum(end, tl.load(own_ends) // CHUNK), midpoint)
                    query_row = tree_row(tree, query_head, midpoint, level, padded, levels, CHUNK).to(
                        tl.int32
                    )
                    shift_row = query_head.to(tl.int32)
                    if terms.gates is not None:
                        shift_row = shift_row * levels + level
                        key_gates = tl.load(terms.gates + (query_head * levels + level) * padded + token)
                    d_gates = tl.zeros([CHUNK], tl.float32)
                    for masked in tl.static_range(1 if terms.first_key is None else 2):
                        for other in range(edge if masked else midpoint, end if masked else edge):
                            queries = q_desc.load([query_row + (other - midpoint) * CHUNK, 0])
                            do = load_chunk(do_desc, query_head, other, heads * group)
                            logits = tl.dot(keys, tl.trans(queries), None, PRECISION)
                            if terms.softcap is not None:
                                capped = tanh(logits * inner, keys.dtype)
                                logits = capped
                            logits = logits * factor - shift_desc.load([shift_row, other * CHUNK])
                            if terms.gates is not None:
                                logits += key_gates[:, None]
                            if masked:
                                stop = tl.load(own_ends + tl.arange(0, CHUNK)) - other * CHUNK
                                logits = tl.where(
                                    tl.arange(0, CHUNK)[None, :] < stop[:, None], logits, float("-inf")
                                )
                            p = tl.exp2(logits)
                            d_values = tl.dot(p.to(do.dtype), do, d_values, PRECISION)
                            dp = tl.dot(values, tl.trans(do), None, PRECISION)
                            delta_i = delta_desc.load([query_head.to(tl.int32), other * CHUNK])
                            ds = _weigh(
                                p, dp * boost - delta_i * boost, masked and scales.seq_idx is not None
                            )
                            if stats.d_gates is not None:
                                d_gates -= tl.sum(ds, 1)
                            if terms.softcap is not None:
                                ds *= 1 - capped * capped
                            dk = tl.dot(ds.to(queries.dtype), queries, dk, PRECISION)
                    if stats.d_gates is not None:
                        tl.store(
                            stats.d_gates + (query_head * (levels + 1) + level) * padded + token,
                            d_gates / scaling.gradient_boost(norms),
                        )
            if tree.products is not None and (midpoint < seen_until or midpoint == chunk + 1):
                tl.store(cells(d_keys + key_row * K, K, CHUNK, K), dk)
    if tree.products is None:
        tl.store(block(d_keys, head * chunks + chunk, CHUNK, K), dk)
    store_rows(dv, row, heads, token < length, V, scaling.unless_invalid(scaling.by_row(norms), d_values))
