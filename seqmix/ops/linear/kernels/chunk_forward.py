"""Everything about a chunk that does not depend on the state, with one gate for a head or with none.

With ``G`` the chunk's running sum of ``g`` and ``D[i, j] = exp(G_i - G_j)`` on and below the diagonal:

    A_kk = X * D        A_qk = scale * (Q K') * D

where ``X`` is the delta rule's ungated UT transform. An erase term may need its gate to keep ``X`` bounded,
so there ``D`` goes in before the solve. Normalising q and k only scales rows, so it goes into the factors
here and the vectors themselves are never rounded again.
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

# The rows of ``factors``. r is the reciprocal length of a vector that is normalised, and otherwise 1. But
# keys that are not normalised are evened out by a power of two, r_k, so that X fits float16 whatever their
# lengths. U then comes out divided by r_k, which leaves K' U as it was.
BETA = tl.constexpr(0)  # beta; beta / r_k if the keys are not normalised
RECALL = tl.constexpr(1)  # exp(G) r_k; exp(G) if they are not
READ = tl.constexpr(2)  # scale exp(G) r_q
WRITE = tl.constexpr(3)  # exp(G_last - G) r_k
QUERY = tl.constexpr(4)  # scale r_q
KEY = tl.constexpr(5)  # r_k
DECAY = tl.constexpr(6)  # exp(G_last), repeated
HIGH = tl.constexpr(7)  # G in base 2, rounded to float32
LOW = tl.constexpr(8)  # what that rounding lost
FACTORS = tl.constexpr(9)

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
def chunk_decay(factors: Pointer, index: Scalar, GATED: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    """``D``."""
    between = 0.0
    if GATED:
        high, low = tl.load(factor(factors, index, HIGH, CHUNK)), tl.load(factor(factors, index, LOW, CHUNK))
        between = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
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

    query_scale, key_scale, recall_scale = ones * scale, ones, 1.0
    if NORMALIZE:
        query_scale, key_scale = reciprocal_length(queries) * scale, reciprocal_length(keys)
        if inputs.erase is None:
            recall_scale = key_scale
    elif chunks.A_kk is not None:
        size, key_scale = direction_size(_square(keys), strength if inputs.erase is None else _square(erase))
        strength *= size
    total = (
        tl.zeros([CHUNK], tl.float32)
        if inputs.g is None
        else _gate_cumsum(load_scalars(inputs.g, row, heads, live))
    )
    high, last = total.to(tl.float32), tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, total, 0.0))
    factors = chunks.factors
    tl.store(factor(factors, index, BETA, CHUNK), strength)
    tl.store(factor(factors, index, RECALL, CHUNK), tl.exp2(high) * recall_scale)
    tl.store(factor(factors, index, READ, CHUNK), tl.exp2(high) * query_scale)
    tl.store(factor(factors, index, WRITE, CHUNK), tl.exp2((last - total).to(tl.float32)) * key_scale)
    tl.store(factor(factors, index, QUERY, CHUNK), query_scale)
    tl.store(factor(factors, index, KEY, CHUNK), key_scale)
    tl.store(factor(factors, index, DECAY, CHUNK), tl.exp2(last.to(tl.float32)))
    tl.store(factor(factors, index, HIGH, CHUNK), high)
    tl.store(factor(factors, index, LOW, CHUNK), total - high)
    # Read back, the factors arrive in the products' register layout, and no tile has to be rearranged.
    tl.debug_barrier()

    gram = tl.dot(erase, tl.trans(keys), None, PRECISION)
    A_qk = tl.dot(queries, tl.trans(keys), None, PRECISION)
    key_scale = tl.load(factor(factors, index, KEY, CHUNK))
    gram *= (
        key_scale[:, None] * key_scale[None, :] if NORMALIZE and inputs.erase is None else key_scale[None, :]
    )
    A_qk *= key_scale[None, :]
    decay = chunk_decay(factors, index, inputs.g is not None, CHUNK)
    A_qk *= decay * tl.load(factor(factors, index, QUERY, CHUNK))[:, None]
    tl.store(block(chunks.A_qk, index, CHUNK, CHUNK), downcast(A_qk, chunks.A_qk.dtype.element_ty))
    if inputs.erase is not None:
        inverse = ut_transform(gram * decay, strength, chunks.A_kk.dtype.element_ty, PRECISION)
        tl.store(block(chunks.A_kk, index, CHUNK, CHUNK), inverse)
    elif inputs.beta is not None:
        inverse = ut_transform(gram, strength, chunks.A_kk.dtype.element_ty, PRECISION)
        tl.store(block(chunks.A_kk, index, CHUNK, CHUNK), downcast(inverse * decay, inverse.dtype))
