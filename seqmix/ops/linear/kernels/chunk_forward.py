"""Everything about a chunk that does not depend on the state, with one gate for a head or with none.

With ``G`` the chunk's running sum of ``g`` and ``D[i, j] = exp(G_i - G_j)`` on and below the diagonal:

    A_kk = X * D        A_qk = scale * (Q K') * D

where ``X`` is the delta rule's ungated UT transform. An erase term may need its gate to keep ``X`` bounded,
so there ``D`` goes in before the solve. Normalising q and k only scales rows, so it goes into the factors
here and the vectors themselves are never rounded again.

``beta`` is a factor on the key that writes. So a scan's ``U`` is each value less what the state recalls of
it, and the backward needs nothing else of ``v``.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    LOG2_E,
    Pointer,
    Scalar,
    Tile,
    block,
    downcast,
    lag,
    load_rows,
    load_scalars,
    program,
)
from seqmix.ops.kernels.ut_transform import direction_size, ut_transform
from seqmix.ops.linear.kernels.layout import chunk_span, clear_rows

# The rows of ``factors``. r is the reciprocal length of a vector that is normalised, and otherwise 1. r_e is
# that of the vector that erases.
#
# U comes out multiplied by a free factor, SIZE, which KEY undoes. It has two uses. It evens out keys that are
# not normalised, so that X fits float16 whatever their lengths. And it makes WRITE a power of two, so that
# the state is written from U just as U is rounded, and the backward can repeat that exactly.
#
# G is rounded to float32 in D. The rounding's loss, ``rest``, goes into the factors on D's rows and columns.
SIZE = tl.constexpr(0)
RECALL = tl.constexpr(1)  # exp(G) r_e
READ = tl.constexpr(2)  # scale exp(G) r_q
WRITE = tl.constexpr(3)  # exp(G_last - G) beta r_k / SIZE
QUERY = tl.constexpr(4)  # scale r_q exp(rest)
KEY = tl.constexpr(5)  # beta r_k / SIZE / exp(rest)
DECAY = tl.constexpr(6)  # exp(G_last), repeated
TOTAL = tl.constexpr(7)  # G in base 2
ERASER = tl.constexpr(8)  # r_e exp(rest)
BETA = tl.constexpr(9)  # beta, or LEAST_BETA where that is more
LEAST_KEY = tl.constexpr(10)  # KEY and WRITE with that beta
LEAST_WRITE = tl.constexpr(11)
FACTORS = tl.constexpr(12)

# Stands in for a smaller beta in the backward, which divides by it. Any rounding loses it.
LEAST_BETA = tl.constexpr(2.0**-40)

# Any lower gate, ``-inf`` included, has the same exponential: 0.
_FLOOR = tl.constexpr(-(2.0**16))


class Chunks(NamedTuple):
    """What a chunk kernel prepares, for each slot and value head."""

    A_kk: Tensor | None  # [slots, HV, chunk, chunk]
    A_qk: Tensor  # [slots, HV, chunk, chunk]
    factors: Tensor  # [slots, HV, FACTORS, chunk]


@triton.jit
def factor(factors: Pointer, index: Scalar, ROW: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    """The addresses of one row of a chunk's factors."""
    return factors + (index * FACTORS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def total_decay(factors: Pointer, index: Scalar, CHUNK: tl.constexpr) -> Scalar:
    return tl.load(factors + (index.to(tl.int64) * FACTORS + DECAY) * CHUNK)


@triton.jit
def _gate_cumsum(g: Tile) -> Tile:
    """``G`` in base 2. In float32, one large gate would spoil ``G_i - G_j`` for all its neighbours."""
    return tl.cumsum((tl.where(g < _FLOOR, _FLOOR, g) * LOG2_E).to(tl.float64), 0)


@triton.jit
def _square(x: Tile) -> Tile:
    x = x.to(tl.float32)
    return tl.sum(x * x, 1)


@triton.jit
def reciprocal_length(x: Tile) -> Tile:
    return tl.rsqrt(_square(x) + 1e-6)


@triton.jit
def _significand(x: Tile) -> tl.tuple:
    """``x`` as a number in [1, 2) and a signed power of two, or 0."""
    bits = x.to(tl.int32, bitcast=True)
    significand = ((bits & 0x7FFFFF) | (127 << 23)).to(tl.float32, bitcast=True)
    return significand, (bits & (-1 << 23)).to(tl.float32, bitcast=True)


@triton.jit
def chunk_decay(factors: Pointer, index: Scalar, GATED: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    """``D``."""
    between = 0.0
    if GATED:
        total = tl.load(factor(factors, index, TOTAL, CHUNK))
        between = total[:, None] - total[None, :]
    return tl.where(lag(CHUNK) >= 0, tl.exp2(between), 0.0)


@kernel
def delta_fwd_chunk(
    inputs: tl.tuple,
    chunk_indices: Pointer,
    chunks: tl.tuple,
    out: Pointer,
    scale: Scalar,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One slot of one value head. Of ``out`` it writes only the padding, which no scan reaches."""
    head, slot = program(heads)
    index = slot * heads + head
    start, tokens = chunk_span(chunk_indices, slot, length, CHUNK)
    row, live = start * heads + head, tl.arange(0, CHUNK) < tokens
    if chunk_indices is not None and tokens < 0:
        clear_rows(out, row, heads, tl.arange(0, CHUNK) < -tokens, V)
    keys = load_rows(inputs.k, row // shared, heads // shared, live, K)
    queries = load_rows(inputs.q, row // shared, heads // shared, live, K)
    ones = tl.full([CHUNK], 1.0, tl.float32)
    strength = ones if inputs.beta is None else load_scalars(inputs.beta, row, heads, live)
    erase = keys if inputs.erase is None else load_rows(inputs.erase, row, heads, live, K)

    query_scale, key_scale, size = ones * scale, ones, ones
    if NORMALIZE:
        query_scale, key_scale = reciprocal_length(queries) * scale, reciprocal_length(keys)
    elif inputs.erase is not None:
        size, key_scale = direction_size(_square(keys), _square(erase))
    elif inputs.beta is not None:
        key_scale, size = direction_size(_square(keys), strength)
    eraser = key_scale if NORMALIZE and inputs.erase is None else ones
    total = (
        tl.zeros([CHUNK], tl.float32)
        if inputs.g is None
        else _gate_cumsum(load_scalars(inputs.g, row, heads, live))
    )
    rounded, last = total.to(tl.float32), tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, total, 0.0))
    rest, to_end = tl.exp2((total - rounded).to(tl.float32)), tl.exp2((last - total).to(tl.float32))
    least = size * size * LEAST_BETA
    beta = strength if inputs.beta is None else tl.where(tl.abs(strength) < least, least, strength)
    write = to_end * strength * key_scale
    if chunks.A_kk is not None:
        significand, write = _significand(write)
        size, key_scale = size * significand, key_scale / significand
    factors = chunks.factors
    tl.store(factor(factors, index, SIZE, CHUNK), size)
    tl.store(factor(factors, index, RECALL, CHUNK), tl.exp2(rounded) * eraser)
    tl.store(factor(factors, index, READ, CHUNK), tl.exp2(rounded) * query_scale)
    tl.store(factor(factors, index, WRITE, CHUNK), write)
    tl.store(factor(factors, index, QUERY, CHUNK), query_scale * rest)
    tl.store(factor(factors, index, KEY, CHUNK), strength * (key_scale / rest))
    tl.store(factor(factors, index, DECAY, CHUNK), tl.exp2(last.to(tl.float32)))
    tl.store(factor(factors, index, TOTAL, CHUNK), rounded)
    tl.store(factor(factors, index, ERASER, CHUNK), eraser * rest)
    tl.store(factor(factors, index, BETA, CHUNK), beta)
    tl.store(factor(factors, index, LEAST_KEY, CHUNK), beta * (key_scale / rest))
    write = tl.where(beta == strength, write, to_end * beta * key_scale)
    tl.store(factor(factors, index, LEAST_WRITE, CHUNK), write)
    # Read back, the factors arrive in the products' register layout, and no tile has to be rearranged.
    tl.debug_barrier()

    gram = tl.dot(erase, tl.trans(keys), None, PRECISION)
    A_qk = tl.dot(queries, tl.trans(keys), None, PRECISION)
    key_scale = tl.load(factor(factors, index, KEY, CHUNK))
    gram *= key_scale[None, :]
    A_qk *= key_scale[None, :]
    decay = chunk_decay(factors, index, inputs.g is not None, CHUNK)
    A_qk *= decay * tl.load(factor(factors, index, QUERY, CHUNK))[:, None]
    tl.store(block(chunks.A_qk, index, CHUNK, CHUNK), downcast(A_qk, chunks.A_qk.dtype.element_ty))
    eraser = tl.load(factor(factors, index, SIZE, CHUNK)) * tl.load(factor(factors, index, ERASER, CHUNK))
    if inputs.erase is not None:
        inverse = ut_transform(gram * decay, eraser, chunks.A_kk.dtype.element_ty, PRECISION)
        tl.store(block(chunks.A_kk, index, CHUNK, CHUNK), inverse)
    elif inputs.beta is not None:
        inverse = ut_transform(gram, eraser, chunks.A_kk.dtype.element_ty, PRECISION)
        tl.store(block(chunks.A_kk, index, CHUNK, CHUNK), downcast(inverse * decay, inverse.dtype))
