"""A chunk's input gradients with a gate for each key channel, from ``S``, ``U``, ``dS`` and ``F`` (scan.py).

    dV = beta * F                     dP = scale * lower(dO U')            dL = -strict_lower(beta * F U')
    dQ = scale exp(G) * (dO S')       + what dP gives
    dE = -beta exp(G) * (F S')        + what dL gives
    dK = exp(G_last - G) * (U dS')    + what both give

``dP`` and ``dL`` go back through the products of levels.py. A gate gets each term that straddles it, and the
decay of ``S`` itself. Tiles of channels are held transposed, which makes them the left operand of every
product and keeps them in registers.

In the delta rule ``dE`` is part of ``dK``, and ``dbeta = F . U / beta``. Where beta is too small for that,
it is ``F . v + (k . dK - F . U) / beta``, since ``k . dK`` is ``F . U`` without ``dE``.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    COMPILED,
    Pointer,
    Scalar,
    Tile,
    cells,
    diagonal,
    downcast,
    lag,
    load_rows,
    load_scalars,
    prefetch_rows,
    program,
    store_rows,
    store_scalars,
)
from seqmix.ops.linear.kernels.channel_forward import ERASURE
from seqmix.ops.linear.kernels.chunk_forward import FACTORS, KEY, QUERY, SIZE, factor
from seqmix.ops.linear.kernels.finish import clear_gradients, through_norm
from seqmix.ops.linear.kernels.layout import chunk_span
from seqmix.ops.linear.kernels.levels import (
    by_half,
    corners,
    laid_like,
    level_count,
    load_gates,
    multiply_add,
    on_diagonal,
    spans,
    spans_to,
    stream_rows,
)

# Below this, float16 keeps too few digits of a row of A_kk for U to be divided by beta.
_SMALL_BETA = tl.constexpr(2.0**-10)


@triton.jit
def _afresh(x: Scalar) -> Scalar:
    """``x``, as a number that the compiler has not met. It would keep every address that it needs again."""
    if COMPILED:
        WIDE: tl.constexpr = x.dtype.primitive_bitwidth == 64
        move: tl.constexpr = "mov.b64 $0, $1;" if WIDE else "mov.b32 $0, $1;"
        x = tl.inline_asm_elementwise(move, "=l,l" if WIDE else "=r,r", [x], x.dtype, False, 1)
    return x


@triton.jit
def _load(x: Pointer, row: Scalar, heads: Scalar, live: Tile, K: tl.constexpr, like: Tile) -> Tile:
    return tl.trans(stream_rows(x, row, heads, live, K, like.shape[0]).to(like.dtype))


@triton.jit
def _store(dx: Pointer, row: Scalar, heads: Scalar, live: Tile, K: tl.constexpr, x: Tile) -> None:
    store_rows(dx, row, heads, live, K, tl.trans(downcast(x, dx.dtype.element_ty)))


@triton.jit
def _prefetch_tile(
    inputs: tl.tuple,
    scanned: tl.tuple,
    index: Scalar,
    row: Scalar,
    heads: Scalar,
    key_row: Scalar,
    key_heads: Scalar,
    live: Tile,
    column: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    prefetch_rows(inputs.g + column, row, heads, live, K, TILE)
    prefetch_rows(inputs.q + column, key_row, key_heads, live, K, TILE)
    prefetch_rows(inputs.k + column, key_row, key_heads, live, K, TILE)
    if inputs.erase is not None:
        prefetch_rows(inputs.erase + column, row, heads, live, K, TILE)
    prefetch_rows(scanned.states + column, index * V, 1, tl.full([V], 1, tl.int1), K, TILE)
    prefetch_rows(scanned.d_states + column, index * V, 1, tl.full([V], 1, tl.int1), K, TILE)


@triton.jit
def _beta(factors: Pointer, index: Scalar, NORMALIZE: tl.constexpr, CHUNK: tl.constexpr) -> tl.tuple:
    """The beta in ``ERASURE``, and whether it is small for the length of its key."""
    erasure = tl.load(factor(factors, index, ERASURE, CHUNK))
    key_scale = tl.load(factor(factors, index, KEY, CHUNK))
    beta = -erasure / key_scale if NORMALIZE else -erasure * key_scale
    return beta, tl.abs(erasure) < key_scale * _SMALL_BETA


@triton.jit
def _through_levels(
    d_q: Tile,
    d_k: Tile,
    d_erase: Tile,
    d_g: Tile,
    d_pairs: Tile,
    gates: Tile,
    queries: Tile,
    keys: Tile,
    erase: Tile,
    ERASES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tuple:
    """Add what the pairs give to dQ, dK, dE and dg. Unless there is an erase term, dE is part of dK.

    ``d_pairs`` has ``dL`` below the diagonal and ``dP'`` above it. This order of steps spills least.
    """
    DTYPE: tl.constexpr = d_pairs.dtype
    CHUNK: tl.constexpr = d_pairs.shape[0]
    token, zeros = tl.arange(0, CHUNK)[None, :], tl.zeros_like(d_k)
    for level in tl.range(level_count(CHUNK), num_stages=1):
        between, d_corners = spans(level, d_pairs), corners(d_pairs, level)
        decay = downcast(tl.exp2(tl.dot(gates, tl.trans(between), None, PRECISION)), DTYPE)
        erasers = by_half(token, level, keys, erase) if ERASES else keys
        d_z = downcast(tl.dot(multiply_add(erasers, decay), d_corners, None, PRECISION), DTYPE)
        d_z = multiply_add(decay, d_z)
        readers = by_half(token, level, keys, queries)
        d_q += by_half(token, level, zeros, d_z)
        terms = multiply_add(readers, d_z)
        d_k += by_half(token, level, d_z, zeros)
        d_y = downcast(tl.dot(multiply_add(readers, decay), tl.trans(d_corners), None, PRECISION), DTYPE)
        d_y = multiply_add(decay, d_y)
        if ERASES:
            d_erase += by_half(token, level, zeros, d_y)
        d_k += by_half(token, level, d_y, zeros) if ERASES else d_y
        d_g = tl.dot(multiply_add(erasers, d_y, terms), between, d_g, PRECISION)
    return d_q, d_k, d_erase, d_g


@kernel
def linear_bwd_chunk(
    total: Pointer,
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
    GATHERED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One slot of one value head, ``TILE`` key channels at a time.

    If the gradients of q and k are to be ``GATHERED``, they take the norms as fixed.
    """
    DTYPE: tl.constexpr = scanned.d_states.dtype.element_ty
    SOLVES: tl.constexpr = scanned.u is not None
    ERASES: tl.constexpr = inputs.erase is not None
    head, slot = program(heads)
    index = slot * heads + head
    start, tokens = chunk_span(chunk_indices, slot, length, CHUNK)
    row, live = start * heads + head, tl.arange(0, CHUNK) < tokens
    if chunk_indices is not None and tokens <= 0:
        clear_gradients(gradients, row, heads, tl.arange(0, CHUNK) < -tokens, K, V, K)
        return
    key_row, key_heads, factors = row // shared, heads // shared, chunks.factors

    prefetch_rows(factors, index * FACTORS, 1, tl.arange(0, 8) <= ERASURE, CHUNK)
    do = stream_rows(d_out, row, heads, live, V, V).to(DTYPE)
    u = stream_rows(scanned.u if SOLVES else inputs.v, row, heads, live, V, V).to(DTYPE)
    if SOLVES:
        f = stream_rows(scanned.f, row, heads, live, V, V)
    _prefetch_tile(inputs, scanned, index, row, heads, key_row, key_heads, live, 0, K, V, TILE)
    key_scale = tl.load(factor(factors, index, KEY, CHUNK))
    d_pairs = tl.dot(u, tl.trans(do), None, PRECISION) * key_scale[:, None]
    d_pairs *= tl.load(factor(factors, index, QUERY, CHUNK))[None, :]
    dL = 0.0
    if SOLVES:
        beta = tl.load(factor(factors, index, SIZE, CHUNK))
        dL = tl.dot(f, tl.trans(u), None, PRECISION)
        if inputs.beta is not None:
            true_beta, is_small = _beta(factors, index, NORMALIZE, CHUNK)
            d_beta, any_small = diagonal(dL) / true_beta, tl.max(tl.where(is_small & live, 1, 0)) > 0
            if any_small:
                values = load_rows(inputs.v, row, heads, live, V).to(DTYPE)
                f_v = diagonal(tl.dot(f, tl.trans(values), None, PRECISION))
                d_beta = tl.where(is_small, (f_v if NORMALIZE else f_v / key_scale) - d_beta, d_beta)
            store_scalars(gradients.beta, row, heads, live, d_beta)
        tl.debug_barrier()  # dv and dq may take the places of F and U.
        store_rows(gradients.v, row, heads, live, V, beta[:, None] * f)
        dL = dL * tl.load(factor(factors, index, ERASURE, CHUNK))[:, None] * key_scale[None, :]
    d_pairs = downcast(tl.where(lag(CHUNK) > 0, dL, d_pairs), DTYPE)

    for column in tl.range(0, K, TILE, disable_licm=True):
        index, row, heads, tokens = _afresh(index), _afresh(row), _afresh(heads), _afresh(tokens)
        key_heads = _afresh(key_heads)
        present = tl.arange(0, CHUNK) < tokens
        gates = tl.trans(downcast(load_gates(inputs.g + column, row, heads, present, K, TILE), DTYPE))
        queries = _load(inputs.q + column, key_row, key_heads, present, K, gates)
        keys = _load(inputs.k + column, key_row, key_heads, present, K, gates)
        if ERASES:
            erase = _load(inputs.erase + column, row, heads, present, K, gates)
        state_cells = cells(index * (V * K) + column, K, V, TILE)
        state = tl.load(scanned.states + state_cells, cache_modifier=".cg")
        d_state = tl.load(scanned.d_states + state_cells, cache_modifier=".cg")
        kept = tl.load(total + index * K + column + tl.arange(0, TILE))
        d_total = kept * diagonal(tl.dot(tl.trans(state), d_state, None, PRECISION))

        between = spans_to(CHUNK, d_pairs)
        decay = tl.exp2(tl.dot(gates, tl.trans(between), None, PRECISION))
        queries, keys = laid_like(queries, decay), laid_like(keys, decay)
        erase = laid_like(erase, decay) if ERASES else keys
        decay *= tl.load(factor(factors, index, KEY, CHUNK))[None, :]
        d_k = downcast(tl.dot(tl.trans(d_state), tl.trans(u), None, PRECISION) * decay, DTYPE)
        d_g = tl.broadcast_to(d_total[:, None], TILE, CHUNK)
        d_g = tl.dot(multiply_add(d_k, keys), between, d_g, PRECISION)

        between = spans_to(0, d_pairs)
        decay = downcast(tl.exp2(tl.dot(gates, tl.trans(between), None, PRECISION)), DTYPE)
        d_q = tl.dot(tl.trans(state), tl.trans(do), None, PRECISION)
        d_q = downcast(d_q * tl.load(factor(factors, index, QUERY, CHUNK))[None, :], DTYPE)
        d_q, d_erase = multiply_add(d_q, decay), d_k
        terms = multiply_add(d_q, queries)
        if SOLVES:
            d_erased = tl.dot(tl.trans(state), tl.trans(f), None, PRECISION)
            d_erased = downcast(d_erased * tl.load(factor(factors, index, ERASURE, CHUNK))[None, :], DTYPE)
            d_erase = multiply_add(d_erased, decay)
            terms = multiply_add(d_erase, erase, terms)
            if not ERASES:
                d_k = multiply_add(d_erased, decay, d_k)
        d_g = tl.dot(terms, between, d_g, PRECISION)

        d_diagonal = on_diagonal(d_pairs)
        d_q = downcast(tl.dot(keys, d_diagonal, d_q.to(tl.float32), PRECISION), DTYPE)
        d_k = downcast(tl.dot(queries, d_diagonal, d_k.to(tl.float32), PRECISION), DTYPE)
        d_q, d_k, d_erase, d_g = _through_levels(
            d_q, d_k, d_erase, d_g, d_pairs, gates, queries, keys, erase, ERASES, PRECISION
        )

        index, row, heads, tokens = _afresh(index), _afresh(row), _afresh(heads), _afresh(tokens)
        present = tl.arange(0, CHUNK) < tokens
        if column + TILE < K:
            _prefetch_tile(
                inputs, scanned, index, row, heads, key_row, key_heads, present, column + TILE, K, V, TILE
            )
        if ERASES:
            _store(gradients.erase + column, row, heads, present, K, d_erase)
        _store(gradients.q + column, row, heads, present, K, d_q)
        _store(gradients.k + column, row, heads, present, K, d_k)
        _store(gradients.g + column, row, heads, present, K, d_g)
        if inputs.beta is not None:  # noqa: SIM102
            if any_small:
                own_beta, is_own_small = _beta(factors, index, NORMALIZE, CHUNK)
                so_far = load_scalars(gradients.beta, row, heads, present)
                so_far += tl.sum(keys.to(tl.float32) * d_k, 0) / own_beta
                store_scalars(gradients.beta, row, heads, present & is_own_small, so_far)

    if NORMALIZE and not GATHERED:
        live = tl.arange(0, CHUNK) < tokens
        tl.debug_barrier()  # Whole rows are read back.
        _finish(gradients.q, inputs.q, row, heads, live, K)
        _finish(gradients.k, inputs.k, row, heads, live, K)


@triton.jit
def _finish(dx: Pointer, x: Pointer, row: Scalar, heads: Scalar, live: Tile, K: tl.constexpr) -> None:
    partial = load_rows(dx, row, heads, live, K).to(tl.float32)
    store_rows(dx, row, heads, live, K, through_norm(load_rows(x, row, heads, live, K), partial))
