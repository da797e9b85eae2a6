"""The backward of chunks.py, in its symbols.

With dQ*, dK*, dP and dS the gradients of the carried queries, carried keys, product and logits:

    dU = -W dP' - A' dQ*        dC = -W dK*' - A' dS        dA = -lower(dQ* U' + dS C')
    F_U = X' dU                 F_C = X' dC                 dB = strict_lower(diag(beta) F_C)

    dQ = dQ* + dS K + dA W
    dK = dK* + dS' Q + dB' W
    dW = diag(beta) F_U + dB K + dA' Q - U dP - C dK*  +  what the solve gives

bfloat16 products would put ``dbeta`` 10% off on nearly parallel ``w``. So queries and keys are scaled to unit
length at most, the incoming gradients by one power of two for the chunk, and the products run in float16.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.householder import solve_backward
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.path import ranges
from seqmix.ops.kernels.path.chunks import apply_solve, load_reflections
from seqmix.ops.kernels.path.layout import KEYS, QUERIES, leaf_row, token_row
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    block,
    lag,
    load_rows,
    power_of_two,
    program,
    store_rows,
    store_scalars,
)


@triton.jit
def _largest(x: Tile) -> Scalar:
    return tl.max(tl.abs(x.to(tl.float32)))


@triton.jit
def _scaled(x: Tile, factor: Scalar, DTYPE: tl.constexpr) -> Tile:
    return (x.to(tl.float32) * factor).to(DTYPE)


@triton.jit
def _query_gradients(
    d_tree: tl.tuple,
    query_head: Scalar,
    chunk: Scalar,
    padded: Scalar,
    levels: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """dQ* and dS of one query head, as stored."""
    row, needed = leaf_row(query_head, chunk, padded, levels, QUERIES, CHUNK)
    d_logits = tl.load(block(d_tree.logits, query_head * (padded // CHUNK) + chunk, CHUNK, CHUNK))
    return load_rows(d_tree.queries, row, 1, needed, K), d_logits


@kernel
def chunk_backward(
    inputs: tl.tuple,
    inverses: Pointer,
    d_tree: tl.tuple,
    dq: Pointer,
    dk: Pointer,
    dw: Pointer,
    dbeta: Pointer,
    scale: Scalar,
    length: Scalar,
    padded: Scalar,
    levels: Scalar,
    heads: Scalar,
    group: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One chunk of one key head. The group is passed over several times, to keep few sums alive at once."""
    DTYPE: tl.constexpr = inverses.dtype.element_ty
    chunk, head = program(padded // CHUNK)
    index = head * (padded // CHUNK) + chunk
    token = chunk * CHUNK + tl.arange(0, CHUNK)
    inside = token < length
    real = inside & (tl.load(inputs.first + token) <= token)
    row = token_row(head, chunk * CHUNK, length, heads)

    key_row, keys_needed = leaf_row(head, chunk, padded, levels, KEYS, CHUNK)
    d_keys = load_rows(d_tree.keys, key_row, 1, keys_needed, K)
    d_product = tl.load(block(d_tree.products, index, K, K))
    largest = tl.maximum(_largest(d_keys), _largest(d_product) / ranges.REACH) / ranges.REACH
    for member in range(group):
        d_queries, d_logits = _query_gradients(d_tree, head * group + member, chunk, padded, levels, K, CHUNK)
        largest = tl.maximum(largest, tl.maximum(_largest(d_queries) / ranges.REACH, _largest(d_logits)))
    size, shrink = power_of_two(largest / 2)
    d_keys = _scaled(d_keys, shrink / ranges.REACH, DTYPE)
    d_product = _scaled(d_product, shrink / (ranges.REACH * ranges.REACH), DTYPE)
    restore = ranges.logit_unit(inputs.longest, head, scale) * (
        size / ranges.gradient_boost(inputs.longest, head)
    )
    query_scale = ranges.query_unit(inputs.longest, head, scale)
    key_scale = 1 / ranges.unit(inputs.longest, head, ranges.K)

    w, beta, w_scale = load_reflections(inputs, row, heads, real, K, DTYPE)
    keys = _scaled(load_rows(inputs.k, row, heads, real, K), key_scale, DTYPE)
    inverse = tl.load(block(inverses, index, CHUNK, CHUNK))

    # From here to dW, the names of dU, dC, F_U and F_C hold their negatives.
    d_u = tl.dot(w, tl.trans(d_product), None, PRECISION)
    d_c = tl.dot(w, tl.trans(d_keys), None, PRECISION)
    for member in range(group):
        queries = _scaled(
            load_rows(inputs.q, row * group + member, heads * group, real, K), query_scale, DTYPE
        )
        d_queries, d_logits = _query_gradients(d_tree, head * group + member, chunk, padded, levels, K, CHUNK)
        a_transposed = tl.where(lag(CHUNK) <= 0, tl.dot(w, tl.trans(queries), None, PRECISION), 0.0).to(DTYPE)
        d_u = tl.dot(a_transposed, _scaled(d_queries, shrink / ranges.REACH, DTYPE), d_u, PRECISION)
        d_c = tl.dot(a_transposed, _scaled(d_logits, shrink, DTYPE), d_c, PRECISION)
    d_u, d_c = d_u.to(DTYPE), d_c.to(DTYPE)

    u, c, overlap = apply_solve(inverse, w, beta, keys, PRECISION)
    f_c = tl.dot(tl.trans(inverse), d_c, None, PRECISION)
    d_beta = tl.sum(f_c * overlap, 1)
    d_b = tl.where(lag(CHUNK) > 0, beta[:, None] * f_c, 0.0).to(DTYPE)
    pairs = tl.dot(f_c.to(DTYPE), tl.trans(c), None, PRECISION)
    f_u = tl.dot(tl.trans(inverse), d_u, None, PRECISION)
    d_beta += tl.sum(f_u * w, 1)
    pairs = tl.dot(f_u.to(DTYPE), tl.trans(u), pairs, PRECISION)
    d_gram, d_beta_solve = solve_backward(pairs, tl.dot(w, tl.trans(w), None, PRECISION), beta)
    store_scalars(dbeta, row, heads, inside, (d_beta + d_beta_solve) * (-restore / (w_scale * w_scale)))

    d_w = tl.dot(d_gram.to(DTYPE), w, beta[:, None] * f_u, PRECISION)
    d_w = tl.dot(d_b, keys, d_w, PRECISION)
    d_w = tl.dot(u, d_product, d_w, PRECISION)
    d_w = tl.dot(c, d_keys, d_w, PRECISION)
    for member in range(group):
        query_row = row * group + member
        queries = _scaled(load_rows(inputs.q, query_row, heads * group, real, K), query_scale, DTYPE)
        d_queries, d_logits = _query_gradients(d_tree, head * group + member, chunk, padded, levels, K, CHUNK)
        d_queries, d_logits = (
            _scaled(d_queries, shrink / ranges.REACH, DTYPE),
            _scaled(d_logits, shrink, DTYPE),
        )
        d_a = tl.dot(d_logits, tl.trans(c), tl.dot(d_queries, tl.trans(u), None, PRECISION), PRECISION)
        d_a = tl.where(lag(CHUNK) >= 0, d_a, 0.0).to(DTYPE)
        d_w = tl.dot(tl.trans(d_a), queries, d_w, PRECISION)
        d_q = tl.dot(d_logits, keys, tl.dot(-d_a, w, None, PRECISION), PRECISION) + d_queries
        store_rows(dq, query_row, heads * group, inside, K, d_q * (restore * query_scale))
    store_rows(dw, row, heads, inside, K, d_w * (-restore * w_scale)[:, None])

    d_k = d_keys - tl.dot(tl.trans(d_b), w, None, PRECISION)
    for member in range(group):
        queries = _scaled(
            load_rows(inputs.q, row * group + member, heads * group, real, K), query_scale, DTYPE
        )
        d_queries, d_logits = _query_gradients(d_tree, head * group + member, chunk, padded, levels, K, CHUNK)
        d_k = tl.dot(tl.trans(_scaled(d_logits, shrink, DTYPE)), queries, d_k, PRECISION)
    store_rows(dk, row, heads, inside, K, d_k * (restore * key_scale))
