"""The leaves of the tree: a chunk's reflections applied to its own queries and keys.

U = X diag(beta) W        C = X diag(beta) strict_lower(W K')        A = lower(Q W')

queries, carried back to the chunk's start      Q - A U
keys, carried forward to its end                K - C' W
the product of its reflections                  I - U' W
logits within it                                Q K' - A C
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.decay import between
from seqmix.ops.kernels.householder import solve
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.path import ranges
from seqmix.ops.kernels.path.layout import KEYS, QUERIES, leaf_row, product_index, token_row
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    block,
    lag,
    load_rows,
    load_scalars,
    power_of_two,
    program,
    store_rows,
)


@triton.jit
def load_reflections(
    inputs: tl.tuple, row: Scalar, heads: Scalar, real: Tile, K: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """The same reflections with ``w`` of moderate length and in ``DTYPE``, and what ``w`` was multiplied by.

    ``beta`` makes up for the rounding of ``w``, which therefore moves a direction but never an eigenvalue.
    """
    w = load_rows(inputs.w, row, heads, real, K).to(tl.float32)
    beta = load_scalars(inputs.beta, row, heads, real)
    square = tl.sum(w * w, 1)
    size, shrink = power_of_two(tl.sqrt(2 * tl.maximum(square, 1 / tl.maximum(beta, 1.0))))
    w = (w * shrink[:, None]).to(DTYPE)
    rounded = tl.sum(w.to(tl.float32) * w.to(tl.float32), 1)
    return w, beta * tl.where(rounded > 2.0**-20, square / tl.maximum(rounded, 2.0**-20), size * size), shrink


@triton.jit
def apply_solve(inverse: Tile, w: Tile, beta: Tile, keys: Tile, PRECISION: tl.constexpr) -> tl.tuple:
    """``U``, ``C`` and ``strict_lower(W K')``."""
    overlap = tl.where(lag(w.shape[0]) > 0, tl.dot(w, tl.trans(keys), None, PRECISION), 0.0)
    u = tl.dot(inverse, (beta[:, None] * w).to(w.dtype), None, PRECISION)
    c = tl.dot(inverse, (beta[:, None] * overlap).to(w.dtype), None, PRECISION)
    return u.to(w.dtype), c.to(w.dtype), overlap


@kernel
def chunk_forward(
    inputs: tl.tuple,
    totals: Pointer,
    inverses: Pointer,
    tree: tl.tuple,
    scale: Scalar,
    length: Scalar,
    padded: Scalar,
    levels: Scalar,
    heads: Scalar,
    group: Scalar,
    SOLVE: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One chunk of one key head. With ``SOLVE`` it writes ``X`` to ``inverses``; otherwise it reads it."""
    DTYPE: tl.constexpr = inverses.dtype.element_ty
    chunks = padded // CHUNK
    chunk, head = program(chunks)
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    first = tl.load(inputs.first + token)
    real = (token < length) & (first <= token)
    row = token_row(head, chunk * CHUNK, length, heads)

    w, beta, _ = load_reflections(inputs, row, heads, real, K, DTYPE)
    key_scale = ranges.REACH / ranges.unit(inputs.longest, head, ranges.K)
    keys = (load_rows(inputs.k, row, heads, real, K).to(tl.float32) * key_scale).to(DTYPE)
    if SOLVE:
        inverse = solve(tl.dot(w, tl.trans(w), None, PRECISION), beta, DTYPE, PRECISION)
        tl.store(block(inverses, head * chunks + chunk, CHUNK, CHUNK), inverse)
    else:
        inverse = tl.load(block(inverses, head * chunks + chunk, CHUNK, CHUNK))
    u, c, _overlap = apply_solve(inverse, w, beta, keys, PRECISION)

    key_row, keys_needed = leaf_row(head, chunk, padded, levels, KEYS, CHUNK)
    store_rows(tree.keys, key_row, 1, keys_needed, K, keys - tl.dot(tl.trans(c), w, None, PRECISION))
    reflections = tl.where(lag(K) == 0, 1.0, 0.0) - tl.dot(tl.trans(u), w, None, PRECISION)
    tl.store(block(tree.products, product_index(head, chunk, 0, chunks), K, K), reflections)

    query_scale = ranges.REACH * ranges.query_unit(inputs.longest, head, scale)
    factor = ranges.logit_factor(inputs.longest, head, scale)
    for member in range(group):
        query_head = head * group + member
        queries = load_rows(inputs.q, row * group + member, heads * group, real, K)
        queries = (queries.to(tl.float32) * query_scale).to(DTYPE)
        minus_a = tl.where(lag(CHUNK) >= 0, -tl.dot(queries, tl.trans(w), None, PRECISION), 0.0).to(DTYPE)
        query_row, needed = leaf_row(query_head, chunk, padded, levels, QUERIES, CHUNK)
        store_rows(tree.queries, query_row, 1, needed, K, queries + tl.dot(minus_a, u, None, PRECISION))

        logits = factor * tl.dot(minus_a, c, tl.dot(queries, tl.trans(keys), None, PRECISION), PRECISION)
        if totals is not None:
            logits += between(tl.load(totals + query_head * padded + token))
        visible = (lag(CHUNK) >= 0) & (token[None, :] >= first[:, None])
        logits = tl.where(visible, logits, float("-inf"))
        tl.store(block(tree.logits, query_head * chunks + chunk, CHUNK, CHUNK), logits)
