"""A chunk's input gradients, from what the two scans left: ``S``, ``U``, ``dS`` and ``F`` (see scan.py).

    dV = beta * F                    dA = (dO U') * D                    the solve gets (F U') * D
    dQ = read * (dO S') + dA K
    dK = write * (U dS') - beta recall * (F S') + dA' Q  +  what the solve gives

A gate acts on every term that straddles it: pairs of tokens on either side, reads of ``S`` at or after it,
writes before it, and the fading of ``S`` itself. Each is summed as it is, with no difference of large numbers.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.delta.chunks import (
    BETA,
    KEY,
    QUERY,
    READ,
    RECALL,
    WRITE,
    chunk_decay,
    factor,
    fade_of,
    reciprocal_length,
)
from seqmix.ops.kernels.delta.layout import chunk_span
from seqmix.ops.kernels.householder import solve_backward
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    cells,
    lag,
    load_rows,
    program,
    store_rows,
    store_scalars,
)


@kernel
def chunk_backward(
    inputs: tl.tuple,
    scanned: tl.tuple,
    gradients: tl.tuple,
    d_out: Pointer,
    factors: Pointer,
    spans: Pointer,
    heads: Scalar,
    shared: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One slot of one value head, ``TILE`` key channels and ``STEP`` value channels at a time.

    The gradients of q and k are per value head and take the lengths as fixed; ``gather`` finishes them.
    """
    DTYPE: tl.constexpr = scanned.states.dtype.element_ty
    head, slot = program(heads)
    index = slot * heads + head
    start, live = chunk_span(spans, slot, CHUNK)
    if tl.max(live.to(tl.int32)) == 0:
        return
    row = start * heads + head
    key_row, key_heads = row // shared, heads // shared

    pairs, d_scores = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    d_beta = tl.zeros([CHUNK], tl.float32)
    for channel in range(0, V, STEP):
        updates = tl.load(cells(scanned.updates + (index * V + channel) * CHUNK, CHUNK, STEP, CHUNK))
        upstream = load_rows(d_out + channel, row, heads, live, V, STEP).to(DTYPE)
        f = load_rows(scanned.solved + channel, row, heads, live, V, STEP)
        d_scores = tl.dot(upstream, updates, d_scores, PRECISION)
        pairs = tl.dot(f, updates, pairs, PRECISION)
        d_beta += tl.sum(f.to(tl.float32) * load_rows(inputs.v + channel, row, heads, live, V, STEP), 1)

    gram, scores = tl.zeros([CHUNK, CHUNK], tl.float32), tl.zeros([CHUNK, CHUNK], tl.float32)
    for column in range(0, K, TILE):
        keys = load_rows(inputs.k + column, key_row, key_heads, live, K, TILE)
        gram = tl.dot(keys, tl.trans(keys), gram, PRECISION)
        if inputs.g is not None:
            queries = load_rows(inputs.q + column, key_row, key_heads, live, K, TILE)
            scores = tl.dot(queries, tl.trans(keys), scores, PRECISION)

    beta = tl.load(factor(factors, index, BETA, CHUNK))
    key_scale = tl.load(factor(factors, index, KEY, CHUNK))
    decay = chunk_decay(inputs.g, row, heads, live)[0] * key_scale[None, :]
    d_scores *= decay * tl.load(factor(factors, index, QUERY, CHUNK))[:, None]
    d_gram, d_beta_solve = solve_backward(pairs * decay * key_scale[:, None], gram, beta)
    d_beta += d_beta_solve
    straddling = tl.where(lag(CHUNK) > 0, d_scores * scores + d_gram * gram, 0.0)
    from_here, before = tl.sum(straddling, 1) - tl.sum(straddling, 0), tl.zeros([CHUNK], tl.float32)
    d_scores, d_gram = d_scores.to(DTYPE), d_gram.to(DTYPE)

    read = tl.load(factor(factors, index, READ, CHUNK))
    recall = tl.load(factor(factors, index, RECALL, CHUNK))
    write = tl.load(factor(factors, index, WRITE, CHUNK))
    faded = tl.zeros([STEP], tl.float32)
    for column in range(0, K, TILE):
        d_q = tl.zeros([CHUNK, TILE], tl.float32)
        d_recalled, d_written = d_q, d_q
        for channel in range(0, V, STEP):
            state_cells = cells((index * V + channel) * K + column, K, STEP, TILE)
            state, d_state = tl.load(scanned.states + state_cells), tl.load(scanned.d_states + state_cells)
            updates = tl.load(cells(scanned.updates + (index * V + channel) * CHUNK, CHUNK, STEP, CHUNK))
            upstream = load_rows(d_out + channel, row, heads, live, V, STEP).to(DTYPE)
            f = load_rows(scanned.solved + channel, row, heads, live, V, STEP)
            d_q = tl.dot(upstream, state, d_q, PRECISION)
            d_recalled = tl.dot(f, state, d_recalled, PRECISION)
            d_written = tl.dot(tl.trans(updates), d_state, d_written, PRECISION)
            if inputs.g is not None:
                faded += tl.sum(state.to(tl.float32) * d_state.to(tl.float32), 1)
        queries = load_rows(inputs.q + column, key_row, key_heads, live, K, TILE).to(DTYPE)
        keys = load_rows(inputs.k + column, key_row, key_heads, live, K, TILE).to(DTYPE)
        d_q *= read[:, None]
        d_recalled *= recall[:, None]
        d_written *= write[:, None]
        recalled = tl.sum(d_recalled * keys, 1)
        d_beta -= recalled
        from_here += tl.sum(d_q * queries, 1) - beta * recalled
        before += tl.sum(d_written * keys, 1)
        store_rows(gradients.q + column, row, heads, live, K, tl.dot(d_scores, keys, d_q, PRECISION))
        d_k = tl.dot(d_gram, keys, d_written - beta[:, None] * d_recalled, PRECISION)
        store_rows(
            gradients.k + column, row, heads, live, K, tl.dot(tl.trans(d_scores), queries, d_k, PRECISION)
        )

    store_scalars(gradients.beta, row, heads, live, d_beta)
    if inputs.g is not None:
        d_g = tl.sum(tl.where(lag(CHUNK) > 0, before[None, :], from_here[None, :]), 1)
        store_scalars(gradients.g, row, heads, live, d_g + tl.sum(faded) * fade_of(factors, index, CHUNK))
    for channel in range(0, V, STEP):
        d_v = beta[:, None] * load_rows(scanned.solved + channel, row, heads, live, V, STEP)
        tl.debug_barrier()  # dv may take the place of F.
        store_rows(gradients.v + channel, row, heads, live, V, d_v)


@kernel
def gather(
    x: Pointer,
    partial: Pointer,
    dx: Pointer,
    count: Scalar,
    shared: Scalar,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sum the gradient of q or k over a key head's value heads, and take it through the normalisation."""
    row = tl.program_id(0).to(tl.int64) * TILE
    live = row + tl.arange(0, TILE) < count
    total = tl.zeros([TILE, K], tl.float32)
    for member in range(shared):
        total += load_rows(partial, row * shared + member, shared, live, K)
    if NORMALIZE:
        # Rows with no gradient are not read: they include the padding, which may hold anything.
        vectors = load_rows(x, row, 1, tl.max(tl.abs(total), 1) != 0, K)
        direction = vectors * reciprocal_length(vectors)[:, None]
        total -= direction * tl.sum(direction * total, 1)[:, None]
    store_rows(dx, row, 1, live, K, total)
