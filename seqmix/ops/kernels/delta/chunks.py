"""Everything about a chunk of the delta rule that does not depend on the state.

With ``G`` the chunk's running sum of ``g`` and ``D[i, j] = exp(G_i - G_j)`` on and below the diagonal:

    mixing = X * D        scores = scale * (Q K') * D

where ``X`` is the ungated solve. Normalising q and k only scales rows, so it goes into the factors here and
the vectors themselves are never rounded again.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.decay import between, running_sum
from seqmix.ops.kernels.delta.layout import chunk_span
from seqmix.ops.kernels.householder import solve
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, block, lag, load_rows, load_scalars, program

# The rows of ``factors``. With r the reciprocal length of a normalised vector, and otherwise 1:
BETA = tl.constexpr(0)
RECALL = tl.constexpr(1)  # exp(G) r_k
READ = tl.constexpr(2)  # scale exp(G) r_q
WRITE = tl.constexpr(3)  # exp(G_last - G) r_k
QUERY = tl.constexpr(4)  # scale r_q
KEY = tl.constexpr(5)  # r_k
FADE = tl.constexpr(6)  # exp(G_last), repeated
FACTORS = tl.constexpr(7)


class Chunks(NamedTuple):
    """What ``chunk_forward`` prepares, for each slot and value head."""

    mixing: Tensor  # [slots, HV, chunk, chunk]
    scores: Tensor  # [slots, HV, chunk, chunk]
    factors: Tensor  # [slots, HV, FACTORS, chunk]


@triton.jit
def factor(factors: Pointer, index: Scalar, ROW: tl.constexpr, CHUNK: tl.constexpr) -> Tile:
    """The addresses of one row of a chunk's factors."""
    return factors + (index * FACTORS + ROW) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def fade_of(factors: Pointer, index: Scalar, CHUNK: tl.constexpr) -> Scalar:
    return tl.load(factors + (index * FACTORS + FADE) * CHUNK)


@triton.jit
def reciprocal_length(x: Tile) -> Tile:
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + 1e-6)


@triton.jit
def chunk_decay(g: Pointer, row: Scalar, heads: Scalar, live: Tile) -> tl.tuple:
    """``D``, and ``G`` in base 2."""
    CHUNK: tl.constexpr = live.shape[0]
    if g is None:
        total = tl.zeros([CHUNK], tl.float32)
        decay = tl.where(lag(CHUNK) >= 0, 1.0, 0.0)
    else:
        total = running_sum(load_scalars(g, row, heads, live))
        decay = tl.exp2(tl.where(lag(CHUNK) >= 0, between(total), float("-inf")))
    return decay, total


@kernel
def chunk_forward(
    q: Pointer,
    k: Pointer,
    beta: Pointer,
    g: Pointer,
    spans: Pointer,
    chunks: tl.tuple,
    scale: Scalar,
    heads: Scalar,
    shared: Scalar,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One slot of one value head."""
    head, slot = program(heads)
    index = slot * heads + head
    start, live = chunk_span(spans, slot, CHUNK)
    row = start * heads + head
    keys = load_rows(k, row // shared, heads // shared, live, K)
    queries = load_rows(q, row // shared, heads // shared, live, K)
    strength = load_scalars(beta, row, heads, live)
    decay, total = chunk_decay(g, row, heads, live)

    gram = tl.dot(keys, tl.trans(keys), None, PRECISION)
    scores = tl.dot(queries, tl.trans(keys), None, PRECISION) * decay
    if NORMALIZE:
        query_scale, key_scale = scale * reciprocal_length(queries), reciprocal_length(keys)
        gram *= key_scale[:, None] * key_scale[None, :]
        scores *= key_scale[None, :]
    else:
        query_scale, key_scale = tl.full([CHUNK], 1.0, tl.float32) * scale, tl.full([CHUNK], 1.0, tl.float32)
    tl.store(block(chunks.scores, index, CHUNK, CHUNK), scores * query_scale[:, None])

    last = tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, total, 0.0))
    since_start = tl.exp2(total.to(tl.float32))
    tl.store(factor(chunks.factors, index, BETA, CHUNK), strength)
    tl.store(factor(chunks.factors, index, RECALL, CHUNK), since_start * key_scale)
    tl.store(factor(chunks.factors, index, READ, CHUNK), since_start * query_scale)
    tl.store(factor(chunks.factors, index, WRITE, CHUNK), tl.exp2((last - total).to(tl.float32)) * key_scale)
    tl.store(factor(chunks.factors, index, QUERY, CHUNK), query_scale)
    tl.store(factor(chunks.factors, index, KEY, CHUNK), key_scale)
    tl.store(factor(chunks.factors, index, FADE, CHUNK), tl.exp2(last.to(tl.float32)))

    inverse = solve(gram, strength, chunks.mixing.dtype.element_ty, PRECISION)
    tl.store(block(chunks.mixing, index, CHUNK, CHUNK), inverse * decay)
