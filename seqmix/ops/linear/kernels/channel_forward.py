"""Everything about a chunk that does not depend on the state, with a gate for each key channel.

With ``E`` for ``erase``, or for ``K`` in the delta rule, and ``pairs`` as in chunked.py:

    A_kk = (I + strict_lower(beta * pairs(E)))^-1        A_qk = scale * pairs(Q)

These decays do not scale whole rows, so the scans get decayed copies of the vectors in place of q and k.
Those are bounded: each vector is first taken to the top of float16's range, and the factors undo that.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    block,
    diagonal,
    downcast,
    identity,
    lag,
    load_rows,
    load_scalars,
    power_of_two,
    prefetch_rows,
    program,
    store_rows,
)
from seqmix.ops.kernels.ut_transform import direction_size, ut_transform
from seqmix.ops.linear.kernels.chunk_forward import (
    FACTORS,
    KEY,
    LEAST_BETA,
    QUERY,
    READ,
    RECALL,
    SIZE,
    WRITE,
    factor,
)
from seqmix.ops.linear.kernels.layout import chunk_span, clear_rows
from seqmix.ops.linear.kernels.levels import by_half, laid_like, level_count, load_gates, spans, spans_to

# The factors are the first six of chunk_forward.py without the decays, and then these. beta is part of SIZE
# here, and not of KEY. A vector's fit is the power of two that takes it to the top of float16's range. READ
# and WRITE undo those of q and k, and RECALL that of E.
ERASURE = tl.constexpr(6)  # all that multiplies E, for the backward: -beta r_k, or -SIZE if r_k is not a norm
_FIT_Q = tl.constexpr(7)
_FIT_K = tl.constexpr(8)


@triton.jit
def _row_products(a: Tile, b: Tile) -> Tile:
    """In 16 bits, a whole matrix product takes a third of the instructions of the sums."""
    return diagonal(tl.dot(a, tl.trans(b))) if a.dtype.primitive_bitwidth == 16 else tl.sum(a * b, 1)


@triton.jit
def _fit(square: Tile) -> tl.tuple:
    """The reciprocal of a vector's fit, and the fit."""
    return power_of_two(tl.maximum(tl.sqrt(square), 2.0**-60) * 2.0**-14)


@triton.jit
def _store_factors(
    inputs: tl.tuple,
    factors: Pointer,
    index: Scalar,
    row: Scalar,
    live: Tile,
    scale: Scalar,
    heads: Scalar,
    shared: Scalar,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
) -> Tile:
    """Returns each token's ``q . k``, times their fits."""
    CHUNK: tl.constexpr = live.shape[0]
    queries = load_rows(inputs.q, row // shared, heads // shared, live, K)
    keys = load_rows(inputs.k, row // shared, heads // shared, live, K)
    ones = tl.full([CHUNK], 1.0, tl.float32)
    strength = ones if inputs.beta is None else load_scalars(inputs.beta, row, heads, live)
    if inputs.erase is not None:
        erase = load_rows(inputs.erase, row, heads, live, K)
    query_square, key_square = _row_products(queries, queries), _row_products(keys, keys)
    overlap = _row_products(queries, keys)
    query_size, query_fit = _fit(query_square)
    key_size, key_fit = _fit(key_square)
    query_scale, key_scale, recall = ones * scale, ones, key_size
    if inputs.erase is not None:
        erase_square = _row_products(erase, erase)
        recall = _fit(erase_square)[0]

    if NORMALIZE:
        query_scale, key_scale = tl.rsqrt(query_square + 1e-6) * scale, tl.rsqrt(key_square + 1e-6)
    elif inputs.beta is not None or inputs.erase is not None:
        size, key_scale = direction_size(key_square, strength if inputs.erase is None else erase_square)
        strength *= size
    erasure = strength
    if inputs.beta is not None:
        least = LEAST_BETA if NORMALIZE else key_scale * LEAST_BETA
        erasure = tl.where(tl.abs(strength) < least, least, strength)
        if NORMALIZE:
            erasure, recall = erasure * key_scale, recall * key_scale
    tl.store(factor(factors, index, SIZE, CHUNK), strength)
    tl.store(factor(factors, index, RECALL, CHUNK), recall)
    tl.store(factor(factors, index, READ, CHUNK), query_size * query_scale)
    tl.store(factor(factors, index, WRITE, CHUNK), key_size * key_scale)
    tl.store(factor(factors, index, QUERY, CHUNK), query_scale)
    tl.store(factor(factors, index, KEY, CHUNK), key_scale)
    tl.store(factor(factors, index, ERASURE, CHUNK), -erasure)
    tl.store(factor(factors, index, _FIT_Q, CHUNK), query_fit)
    tl.store(factor(factors, index, _FIT_K, CHUNK), key_fit)
    for unused in tl.static_range(_FIT_K + 1, FACTORS):
        tl.store(factor(factors, index, unused, CHUNK), ones)
    return overlap * query_fit * key_fit


@triton.jit
def _store(target: Pointer, row: Scalar, heads: Scalar, owned: Tile, K: tl.constexpr, x: Tile) -> None:
    store_rows(target, row, heads, owned, K, downcast(x, target.dtype.element_ty))


@kernel
def linear_fwd_chunk(
    decayed: tl.tuple,
    inputs: tl.tuple,
    chunk_indices: Pointer,
    chunks: tl.tuple,
    out: Pointer,
    scale: Scalar,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    DTYPE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One slot of one value head, ``TILE`` key channels at a time. Of ``out`` it writes only the padding."""
    head, slot = program(heads)
    index, factors = slot * heads + head, chunks.factors
    start, tokens = chunk_span(chunk_indices, slot, length, CHUNK)
    row, live = start * heads + head, tl.arange(0, CHUNK) < tokens
    owned = tl.arange(0, CHUNK) < tl.abs(tokens)
    key_row, key_heads = row // shared, heads // shared
    if chunk_indices is not None and tokens < 0:
        clear_rows(out, row, heads, owned, V)
    prefetch_rows(inputs.g, row, heads, live, K, TILE)
    overlap = _store_factors(inputs, factors, index, row, live, scale, heads, shared, NORMALIZE, K)
    tl.debug_barrier()  # The factors are read back, in the layout of each use.

    pairs, token = tl.where(identity(CHUNK), overlap[:, None], 0.0), tl.arange(0, CHUNK)
    for column in tl.range(0, K, TILE, disable_licm=True):
        gates = load_gates(inputs.g + column, row, heads, live, K, TILE)
        queries = load_rows(inputs.q + column, key_row, key_heads, live, K, TILE)
        keys = load_rows(inputs.k + column, key_row, key_heads, live, K, TILE)
        queries = downcast(queries * tl.load(factor(factors, index, _FIT_Q, CHUNK))[:, None], DTYPE)
        keys = downcast(keys * tl.load(factor(factors, index, _FIT_K, CHUNK))[:, None], DTYPE)
        if inputs.erase is not None:
            erase = load_rows(inputs.erase + column, row, heads, live, K, TILE)
            fit = power_of_two(tl.load(factor(factors, index, RECALL, CHUNK)))[1]
            erase = downcast(erase * fit[:, None], DTYPE)
        tl.store(decayed.total + index * K + column + tl.arange(0, TILE), tl.exp2(tl.sum(gates, 0)))
        gates = downcast(gates, DTYPE)

        like = pairs.to(DTYPE)
        from_start = tl.exp2(tl.dot(spans_to(0, like), gates, None, PRECISION))
        queries, keys = laid_like(queries, from_start), laid_like(keys, from_start)
        erase = keys if inputs.erase is None else laid_like(erase, from_start)
        _store(decayed.q + column, row, heads, owned, K, queries * from_start)
        if chunks.A_kk is not None:
            _store(decayed.erase + column, row, heads, owned, K, erase * from_start)
        to_end = tl.exp2(tl.dot(spans_to(CHUNK, like), gates, None, PRECISION))
        _store(decayed.k + column, row, heads, owned, K, keys * to_end)

        # From the top level down, each keeps its whole blocks, and the next overwrites all but their corners.
        found = tl.zeros([CHUNK, CHUNK], tl.float32)
        for level in tl.range(level_count(CHUNK) - 1, -1, -1, num_stages=1):
            decay = downcast(tl.exp2(tl.dot(spans(level, found.to(DTYPE)), gates, None, PRECISION)), DTYPE)
            z = by_half(token[:, None], level, keys, queries) * decay
            y = (keys if inputs.erase is None else by_half(token[:, None], level, keys, erase)) * decay
            in_block = ((token[:, None] ^ token[None, :]) & (-2 << level)) == 0
            found = tl.where(in_block, tl.dot(y, tl.trans(z), None, PRECISION), found)
        pairs = tl.where(identity(CHUNK), pairs, pairs + found)

    write, read = tl.load(factor(factors, index, WRITE, CHUNK)), tl.load(factor(factors, index, READ, CHUNK))
    A_qk = tl.where(lag(CHUNK) <= 0, pairs * write[:, None] * read[None, :], 0.0)
    tl.store(block(chunks.A_qk, index, CHUNK, CHUNK), tl.trans(downcast(A_qk, chunks.A_qk.dtype.element_ty)))
    if chunks.A_kk is not None:
        gram = pairs * write[None, :] * tl.load(factor(factors, index, RECALL, CHUNK))[:, None]
        inverse = ut_transform(gram, tl.load(factor(factors, index, SIZE, CHUNK)), DTYPE, PRECISION)
        tl.store(block(chunks.A_kk, index, CHUNK, CHUNK), inverse)
