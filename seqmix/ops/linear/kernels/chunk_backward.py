"""A chunk's input gradients, from what the two scans left: ``S``, ``U``, ``dS`` and ``F`` (see scan.py).

    dV = beta * F                    dA_qk = scale (dO U') * D           the UT transform gets (F U') * D
    dQ = read * (dO S') + dA_qk K
    dK = write * (U dS') - beta recall * (F S') + dA_qk' Q  +  what the UT transform gives

This is for one gate a head, or none. An erase term takes the terms in ``F`` that recall from dK. With neither
it nor ``beta`` they drop out, and the scan writes dV.

A gate acts on every term that straddles it: pairs of tokens on either side, reads of ``S`` at or after it,
writes before it, and the decay of ``S`` itself. Each is summed as it is, with no difference of large
numbers. The last, ``<S, dS>``, sets the rounding of ``S`` against directions in which ``dS`` has grown all
along the sequence. So with a gate ``S`` comes in float16, with a scale for each channel, rather than in
bfloat16.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    block,
    cells,
    diagonal,
    downcast,
    lag,
    load_rows,
    prefetch_block,
    prefetch_rows,
    program,
    store_rows,
    store_scalars,
    strict_lower,
)
from seqmix.ops.kernels.ut_transform import ut_transform_bwd
from seqmix.ops.linear.kernels.chunk_forward import (
    BETA,
    FACTORS,
    KEY,
    QUERY,
    READ,
    RECALL,
    WRITE,
    chunk_decay,
    factor,
    reciprocal_length,
    total_decay,
)
from seqmix.ops.linear.kernels.layout import chunk_span, clear_rows

# The largest states that fit in the L2 cache for all running programs at once.
_PREFETCHED = tl.constexpr(128 * 128)


@triton.jit
def _transposed(x: Tile) -> Tile:
    """``x'`` in the register layout of ``x``. Triton would keep a plain transpose in shared memory."""
    return tl.where(x == x, tl.trans(x), x)


@triton.jit
def clear_gradients(
    gradients: tl.tuple,
    row: Scalar,
    heads: Scalar,
    padding: Tile,
    K: tl.constexpr,
    V: tl.constexpr,
    GATES: tl.constexpr,
) -> None:
    WIDTHS: tl.constexpr = K, K, V, 1, GATES, K
    for field in tl.static_range(len(WIDTHS)):
        if gradients[field] is not None:
            clear_rows(gradients[field], row, heads, padding, WIDTHS[field])


@triton.jit
def through_norm(vectors: Tile, gradient: Tile) -> Tile:
    """Finish a gradient that takes the vectors' norms as fixed."""
    direction = vectors * reciprocal_length(vectors)[:, None]
    return gradient - direction * tl.sum(direction * gradient, 1)[:, None]


@kernel
def delta_bwd_chunk(
    inputs: tl.tuple,
    scanned: tl.tuple,
    gradients: tl.tuple,
    d_out: Pointer,
    chunks: tl.tuple,
    chunk_indices: Pointer,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """One slot of one value head, ``TILE`` key channels at a time, or ``LOOP_TILE`` for ``K K'``.

    The gradients of q and k are per value head and take the norms as fixed; ``delta_bwd_gather`` finishes
    them. If it is to, ``gradients.k`` is None, and dK overwrites the first rows of the chunk's ``dS'``.
    """
    DTYPE: tl.constexpr = scanned.d_states.dtype.element_ty
    SOLVES: tl.constexpr = chunks.A_kk is not None
    ERASES: tl.constexpr = inputs.erase is not None
    head, slot = program(heads)
    index = slot * heads + head
    start, tokens = chunk_span(chunk_indices, slot, length, CHUNK)
    row, live = start * heads + head, tl.arange(0, CHUNK) < tokens
    if chunk_indices is not None and tokens <= 0:
        clear_gradients(gradients, row, heads, tl.arange(0, CHUNK) < -tokens, K, V, 1)
        return
    key_row, key_heads, factors = row // shared, heads // shared, chunks.factors

    prefetch_rows(d_out, row, heads, live, V)
    if SOLVES:
        prefetch_rows(scanned.f, row, heads, live, V)
        prefetch_rows(scanned.u, row, heads, live, V)
    prefetch_rows(inputs.v, row, heads, live, V)
    prefetch_rows(inputs.k, key_row, key_heads, live, K)
    prefetch_rows(inputs.q, key_row, key_heads, live, K)
    prefetch_rows(factors, index * FACTORS, 1, tl.arange(0, 16) < FACTORS, CHUNK)
    if inputs.g is not None:
        prefetch_block(chunks.A_qk, index, CHUNK, CHUNK)

    if SOLVES:
        f = load_rows(scanned.f, row, heads, live, V)
    values = load_rows(inputs.v, row, heads, live, V).to(DTYPE)
    u = load_rows(scanned.u, row, heads, live, V) if SOLVES else values
    do = load_rows(d_out, row, heads, live, V).to(DTYPE)
    if SOLVES:
        beta = tl.load(factor(factors, index, BETA, CHUNK))
        d_beta = diagonal(tl.dot(f, tl.trans(values), None, PRECISION))
        tl.debug_barrier()  # dv and dq may take the places of F and U.
        store_rows(gradients.v, row, heads, live, V, beta[:, None] * f)
    if V * K <= _PREFETCHED:
        prefetch_block(scanned.states, index, V, K)
        prefetch_block(scanned.d_states, index, V, K)

    decay = chunk_decay(factors, index, inputs.g is not None, CHUNK)
    decay *= tl.load(factor(factors, index, KEY, CHUNK))[None, :]
    dA_qk = tl.dot(do, tl.trans(u), None, PRECISION)
    if inputs.g is not None:
        straddling = dA_qk * tl.load(block(chunks.A_qk, index, CHUNK, CHUNK))
    dA_qk = downcast(dA_qk * decay * tl.load(factor(factors, index, QUERY, CHUNK))[:, None], DTYPE)

    if SOLVES:
        pairs = tl.dot(f, tl.trans(u), None, PRECISION) * decay
        if NORMALIZE and not ERASES:
            pairs *= tl.load(factor(factors, index, KEY, CHUNK))[:, None]
        gram = tl.zeros([CHUNK, CHUNK], tl.float32)
        for column in range(0, K, LOOP_TILE):
            keys = load_rows(inputs.k + column, key_row, key_heads, live, K, LOOP_TILE)
            erase = load_rows(inputs.erase + column, row, heads, live, K, LOOP_TILE) if ERASES else keys
            gram = tl.dot(erase, tl.trans(keys), gram, PRECISION)
        d_gram, through_ut = ut_transform_bwd(pairs, gram, beta, DTYPE)
        if ERASES:  # The two triangles go to different vectors.
            dL, dL_t = strict_lower(d_gram), tl.where(lag(CHUNK) < 0, d_gram, 0.0)
        d_beta += tl.sum(through_ut, 1)
        if inputs.g is not None:
            straddling += beta[:, None] * through_ut
    if inputs.g is not None:
        from_here = tl.sum(straddling - tl.trans(straddling), 1)
    dA_qk_t = tl.trans(dA_qk) if inputs.g is None else _transposed(dA_qk)

    if inputs.g is not None:
        sizes = tl.load(scanned.state_sizes + index * V + tl.arange(0, V))
        before, d_decay = tl.zeros([CHUNK], tl.float32), tl.zeros([V], tl.float32)
    for column in range(0, K, TILE):
        state_cells = cells(index * (V * K) + column, K, V, TILE)
        state = tl.load(scanned.states + state_cells)
        queries = load_rows(inputs.q + column, key_row, key_heads, live, K, TILE).to(DTYPE)
        keys = load_rows(inputs.k + column, key_row, key_heads, live, K, TILE).to(DTYPE)
        d_state = tl.load(scanned.d_states + state_cells)
        if inputs.g is not None:
            state = state * sizes[:, None]
            d_decay += tl.sum(state * d_state, 1)
            state = downcast(state, DTYPE)

        d_q = tl.dot(do, state, None, PRECISION) * tl.load(factor(factors, index, READ, CHUNK))[:, None]
        if inputs.g is not None:
            from_here += tl.sum(d_q * queries, 1)
        store_rows(gradients.q + column, row, heads, live, K, tl.dot(dA_qk, keys, d_q, PRECISION))

        if SOLVES:
            d_recalled = (
                tl.dot(f, state, None, PRECISION) * tl.load(factor(factors, index, RECALL, CHUNK))[:, None]
            )
            erase = load_rows(inputs.erase + column, row, heads, live, K, TILE).to(DTYPE) if ERASES else keys
            recalled = tl.sum(d_recalled * erase, 1)
            d_beta -= recalled
        d_k = tl.dot(u, d_state, None, PRECISION) * tl.load(factor(factors, index, WRITE, CHUNK))[:, None]
        if inputs.g is not None:
            before += tl.sum(d_k * keys, 1)
        if SOLVES:
            if inputs.g is not None:
                from_here -= beta * recalled
            if ERASES:
                d_erase = tl.dot(dL, keys, -beta[:, None] * d_recalled, PRECISION)
                store_rows(gradients.erase + column, row, heads, live, K, d_erase)
                d_k = tl.dot(dL_t, erase, d_k, PRECISION)
            else:
                d_k = tl.dot(d_gram, keys, d_k - beta[:, None] * d_recalled, PRECISION)
        d_k = tl.dot(dA_qk_t, queries, d_k, PRECISION)
        if gradients.k is None:
            # The product with dS has read these columns. A barrier here would stop the loop's pipelining.
            store_rows(scanned.d_states + column, index * V, 1, live, K, d_k)
        else:
            store_rows(gradients.k + column, row, heads, live, K, d_k)

    if inputs.beta is not None:
        if not NORMALIZE:
            d_beta /= tl.load(factor(factors, index, KEY, CHUNK))
        store_scalars(gradients.beta, row, heads, live, d_beta)
    if inputs.g is not None:
        earlier = tl.arange(0, CHUNK)[:, None] < tl.arange(0, CHUNK)[None, :]
        d_g = tl.sum(tl.where(earlier, before[:, None], from_here[:, None]), 0)
        store_scalars(
            gradients.g, row, heads, live, d_g + tl.sum(d_decay) * total_decay(factors, index, CHUNK)
        )


@kernel
def delta_bwd_gather(
    x: Pointer,
    partial: Pointer,
    dx: Pointer,
    chunk_indices: Pointer,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    NORMALIZE: tl.constexpr,
    SLOT_ROWS: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sum the gradient of q or k over a key head's value heads, and take it through the normalisation.

    ``partial`` runs by token, or with ``SLOT_ROWS`` has that many rows for each slot and value head.
    """
    key_heads = heads // shared
    key_head, piece = program(key_heads)
    slot, before = piece // (CHUNK // TILE), (piece % (CHUNK // TILE) * TILE).to(tl.int32)
    start, tokens = chunk_span(chunk_indices, slot, length, CHUNK)
    live, owned = before + tl.arange(0, TILE) < tokens, before + tl.arange(0, TILE) < tl.abs(tokens)
    row = (start + before) * key_heads + key_head
    total = tl.zeros([TILE, K], tl.float32)
    for member in range(shared):
        if SLOT_ROWS is None:
            total += load_rows(partial, row * shared + member, heads, live, K)
        else:
            total += load_rows(
                partial, (slot * heads + key_head * shared + member) * SLOT_ROWS + before, 1, live, K
            )
    if NORMALIZE:
        total = through_norm(load_rows(x, row, key_heads, live, K), total)
    store_rows(dx, row, key_heads, owned, K, total)
