"""A chunk's input gradients, from what the two scans left: ``S``, ``U``, ``dS`` and ``dV`` (see scan.py).

    dA = scale (dO U') * D            dQ = read * (dO S') + dA K
    dL = -strict_lower(dV U') * D     dE = -recall * (dV S') + dL K
                                      dK = write * (U dS') + dA' Q + dL' E

This is for one gate a head, or none. In the delta rule ``E`` is ``K``, and ``dE`` is added to ``dK``. With
neither ``beta`` nor an erase term there is no ``dL`` and no ``dE``.

Each token writes ``k . dK``, on which its ``beta`` is a factor, and reads ``q . dQ + e . dE``. A gate acts on
every term that straddles it: pairs of tokens on either side, reads of ``S`` at or after it, writes before it,
and the decay of ``S`` itself. The last, ``<S, dS>``, sets the rounding of ``S`` against directions in which
``dS`` has grown all along the sequence. So with a gate ``S`` comes in float16, with a scale for each channel,
rather than in bfloat16. On nearly parallel keys the pairs' terms are large and cancel, so ``dg`` also gets
back what rounding ``dL`` has lost.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    cells,
    diagonal,
    downcast,
    load_rows,
    prefetch_block,
    prefetch_rows,
    program,
    store_rows,
    store_scalars,
    strict_lower,
)
from seqmix.ops.linear.kernels.chunk_forward import (
    BETA,
    ERASER,
    FACTORS,
    LEAST_KEY,
    LEAST_WRITE,
    QUERY,
    READ,
    RECALL,
    chunk_decay,
    factor,
    total_decay,
)
from seqmix.ops.linear.kernels.finish import clear_gradients
from seqmix.ops.linear.kernels.layout import chunk_span

# The largest states that fit in the L2 cache for all running programs at once.
_PREFETCHED = tl.constexpr(128 * 128)


@triton.jit
def _transposed(x: Tile) -> Tile:
    """``x'`` in the register layout of ``x``. Triton would keep a plain transpose in shared memory."""
    return tl.where(x == x, tl.trans(x), x)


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
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One slot of one value head, ``TILE`` key channels at a time.

    The gradients of q and k are per value head and take the norms as fixed; ``delta_bwd_gather`` finishes
    them.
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
    prefetch_rows(scanned.u if SOLVES else inputs.v, row, heads, live, V)
    if SOLVES:
        prefetch_rows(gradients.v, row, heads, live, V)
    prefetch_rows(factors, index * FACTORS, 1, tl.arange(0, 16) < FACTORS, CHUNK)
    prefetch_rows(inputs.k, key_row, key_heads, live, K)
    prefetch_rows(inputs.q, key_row, key_heads, live, K)

    u = load_rows(scanned.u if SOLVES else inputs.v, row, heads, live, V).to(DTYPE)
    do = load_rows(d_out, row, heads, live, V).to(DTYPE)
    if SOLVES:
        dv = load_rows(gradients.v, row, heads, live, V)
        tl.debug_barrier()  # dq may take the place of U.
    if V * K <= _PREFETCHED:
        prefetch_block(scanned.states, index, V, K)
        prefetch_block(scanned.d_states, index, V, K)

    decay = chunk_decay(factors, index, inputs.g is not None, CHUNK)
    decay *= tl.load(factor(factors, index, LEAST_KEY, CHUNK))[None, :]
    dA = (
        tl.dot(do, tl.trans(u), None, PRECISION)
        * decay
        * tl.load(factor(factors, index, QUERY, CHUNK))[:, None]
    )
    # No gate acts on what a token reads of its own write. Under steep gates, that would drown all the rest.
    own, dA = diagonal(dA), downcast(strict_lower(dA), DTYPE)
    dA_t = _transposed(dA)
    if SOLVES:
        dL = tl.dot(dv, tl.trans(u), None, PRECISION) * decay
        exact = strict_lower(dL * -tl.load(factor(factors, index, ERASER, CHUNK))[:, None])
        dL = downcast(exact, DTYPE)
        dL_t = _transposed(dL)

    zeros = tl.zeros([CHUNK], tl.float32)
    written, read, into_state, overlap, d_decay = zeros, zeros, zeros, zeros, tl.zeros([V], tl.float32)
    if SOLVES and inputs.g is not None and inputs.k.dtype.element_ty.primitive_bitwidth == 16:
        gram = tl.zeros([CHUNK, CHUNK], tl.float32)
        for column in range(0, K, 64):
            writers = load_rows(inputs.k + column, key_row, key_heads, live, K, 64)
            erasers = load_rows(inputs.erase + column, row, heads, live, K, 64) if ERASES else writers
            gram = tl.dot(erasers, tl.trans(writers), gram)
        lost = (exact - dL) * gram
        read = tl.sum(lost - tl.trans(lost), 1)
    if inputs.g is not None:
        sizes = tl.load(scanned.state_sizes + index * V + tl.arange(0, V))
    for column in range(0, K, TILE):
        state_cells = cells(index * (V * K) + column, K, V, TILE)
        state = tl.load(scanned.states + state_cells)
        queries = load_rows(inputs.q + column, key_row, key_heads, live, K, TILE).to(DTYPE)
        keys = load_rows(inputs.k + column, key_row, key_heads, live, K, TILE).to(DTYPE)
        erase = load_rows(inputs.erase + column, row, heads, live, K, TILE).to(DTYPE) if ERASES else keys
        d_state = tl.load(scanned.d_states + state_cells)
        if inputs.g is not None:
            state = state * sizes[:, None]
            d_decay += tl.sum(state * d_state, 1)
            state = downcast(state, DTYPE)

        d_q = tl.dot(do, state, None, PRECISION) * tl.load(factor(factors, index, READ, CHUNK))[:, None]
        d_q = tl.dot(dA, keys, d_q, PRECISION)
        read += tl.sum(d_q * queries, 1)
        store_rows(gradients.q + column, row, heads, live, K, d_q + own[:, None] * keys)

        d_k = (
            tl.dot(u, d_state, None, PRECISION) * tl.load(factor(factors, index, LEAST_WRITE, CHUNK))[:, None]
        )
        into_state += tl.sum(d_k * keys, 1)
        d_k = tl.dot(dA_t, queries, d_k, PRECISION)
        if SOLVES:
            d_k = tl.dot(dL_t, erase, d_k, PRECISION)
        written += tl.sum(d_k * keys, 1)
        own_part = own[:, None] * queries
        overlap += tl.sum(own_part * keys, 1)
        d_k += own_part
        if SOLVES:
            d_e = (
                tl.dot(dv, state, None, PRECISION) * -tl.load(factor(factors, index, RECALL, CHUNK))[:, None]
            )
            d_e = tl.dot(dL, keys, d_e, PRECISION)
            read += tl.sum(d_e * erase, 1)
            if ERASES:
                store_rows(gradients.erase + column, row, heads, live, K, d_e)
            else:
                d_k += d_e
        store_rows(gradients.k + column, row, heads, live, K, d_k)

    if inputs.beta is not None:
        d_beta = (written + overlap) / tl.load(factor(factors, index, BETA, CHUNK))
        store_scalars(gradients.beta, row, heads, live, d_beta)
    if inputs.g is not None:
        earlier = tl.arange(0, CHUNK)[:, None] < tl.arange(0, CHUNK)[None, :]
        d_g = tl.sum(tl.where(earlier, into_state[:, None], (read - (written - into_state))[:, None]), 0)
        d_g += tl.sum(d_decay) * total_decay(factors, index, CHUNK)
        store_scalars(gradients.g, row, heads, live, d_g)
