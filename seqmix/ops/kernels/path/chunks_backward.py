"""The backward of chunks.py, in its symbols.

With dQ*, dK*, dP and dS the gradients of the carried queries, carried keys, product and logits:

    F_U = -(A X)' dQ* - (X' W) dP'        dA = -lower(dQ* U' + dS C')
    F_C = -(A X)' dS  - (X' W) dK*'       dB = strict_lower(diag(beta) F_C)

    dQ = dQ* + dS K + dA W
    dK = dK* + dS' Q + dB' W
    dW = diag(beta) F_U + dB K + dA' Q - U dP - C dK*  +  what the solve gives

On nearly parallel ``w`` a product with ``X`` is a sum of large terms that cancel, and bfloat16 would ruin it.
So ``X`` only ever meets bounded tiles, in float16. The results are rounded to meet the gradients in bfloat16.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.householder import solve_backward
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.path import ranges
from seqmix.ops.kernels.path.chunks import load_scaled, prefetch_chunk
from seqmix.ops.kernels.path.layout import KEYS, QUERIES, leaf_row, real_tokens, token_row
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    block,
    diagonal,
    lag,
    load_rows,
    narrow,
    prefetch_block,
    prefetch_rows,
    program,
    store_rows,
    store_scalars,
)


@triton.jit
def _query_gradients(
    d_tree: tl.tuple,
    d_diagonal: Pointer,
    query_head: Scalar,
    chunk: Scalar,
    padded: Scalar,
    levels: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tl.tuple:
    """dQ* and dS of one query head."""
    row, needed = leaf_row(query_head, chunk, padded, levels, QUERIES, CHUNK)
    d_logits = tl.load(block(d_diagonal, query_head * (padded // CHUNK) + chunk, CHUNK, CHUNK))
    return load_rows(d_tree.queries, row, 1, needed, K), d_logits


@triton.jit
def _add_scaled(total: Tile, x: Tile, factor: Scalar, PRECISION: tl.constexpr) -> Tile:
    """``total + factor x`` for a power of two, on the matrix units, which read ``x`` where it lies."""
    return tl.dot(narrow(tl.where(lag(x.shape[0]) == 0, factor, 0.0), x.dtype), x, total, PRECISION)


@kernel
def chunk_backward(
    inputs: tl.tuple,
    reflections: tl.tuple,
    d_tree: tl.tuple,
    d_diagonal: Pointer,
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
    """One chunk of one key head. The group is passed over three times, to keep few sums alive at once."""
    BOUNDED: tl.constexpr = reflections.w.dtype.element_ty
    DTYPE: tl.constexpr = d_diagonal.dtype.element_ty
    chunks = padded // CHUNK
    chunk, head = program(chunks)
    index, token = head * chunks + chunk, chunk * CHUNK + tl.arange(0, CHUNK)
    row, inside = token_row(head, chunk * CHUNK, length, heads), token < length
    key_row, keys_needed = leaf_row(head, chunk, padded, levels, KEYS, CHUNK)
    prefetch_chunk(inputs, reflections, index, row, inside, heads, group, K)
    for member in range(group):
        query_row, needed = leaf_row(head * group + member, chunk, padded, levels, QUERIES, CHUNK)
        prefetch_rows(d_tree.queries, query_row, 1, needed, K)
        prefetch_block(d_diagonal, (head * group + member) * chunks + chunk, CHUNK, CHUNK)
    prefetch_rows(d_tree.keys, key_row, 1, keys_needed, K)
    prefetch_block(d_tree.products, index, K, K)
    real = real_tokens(inputs.first, chunk * CHUNK, length, CHUNK)
    query_scale, key_scale = ranges.tree_scales(inputs.longest, head, scale)
    restore = ranges.gradient_unit(inputs.longest, head, scale)

    # F_U, F_C, dA, dB, dW and dbeta are held negated.
    w = tl.load(block(reflections.w, index, CHUNK, K))
    inverse = tl.load(block(reflections.inverses, index, CHUNK, CHUNK))
    keys = load_rows(inputs.k, row, heads, real, K)
    d_keys = load_rows(d_tree.keys, key_row, 1, keys_needed, K)
    d_product = tl.load(block(d_tree.products, index, K, K))
    beta = tl.load(reflections.beta + head * padded + token)
    w_scale = tl.load(reflections.scales + head * padded + token)
    wide_w = narrow(w.to(tl.float32), DTYPE)
    keys = narrow(keys.to(tl.float32) * key_scale, BOUNDED)

    b = tl.where(lag(CHUNK) > 0, tl.dot(w, tl.trans(keys), None, PRECISION), 0.0)
    c = narrow(tl.dot(inverse, narrow(beta[:, None] * b, BOUNDED), None, PRECISION), DTYPE)
    b = narrow(b, BOUNDED)
    u = narrow(tl.dot(inverse, narrow(beta[:, None] * w, BOUNDED), None, PRECISION), DTYPE)
    d_w = narrow(tl.dot(c, d_keys, tl.dot(u, d_product, None, PRECISION), PRECISION), DTYPE)
    solved_w = narrow(tl.dot(tl.trans(inverse), w, None, PRECISION), DTYPE)
    f_c = tl.dot(solved_w, tl.trans(d_keys), None, PRECISION)
    f_u = tl.dot(solved_w, tl.trans(d_product), None, PRECISION)
    for member in range(group):
        queries = load_scaled(inputs.q, row * group + member, heads * group, real, query_scale, K, BOUNDED)
        d_queries, d_logits = _query_gradients(
            d_tree, d_diagonal, head * group + member, chunk, padded, levels, K, CHUNK
        )
        a = narrow(tl.where(lag(CHUNK) <= 0, tl.dot(w, tl.trans(queries), None, PRECISION), 0.0), BOUNDED)
        solved_a = narrow(tl.dot(tl.trans(inverse), a, None, PRECISION), DTYPE)
        f_u = tl.dot(solved_a, d_queries, f_u, PRECISION)
        f_c = tl.dot(solved_a, d_logits, f_c, PRECISION)
    d_w = d_w + beta[:, None] * f_u
    f_u, f_c = narrow(f_u, DTYPE), narrow(f_c, DTYPE)

    d_beta = tl.sum(f_c.to(tl.float32) * b, 1) + diagonal(tl.dot(f_u, tl.trans(wide_w), None, PRECISION))
    pairs = tl.dot(f_u, tl.trans(u), tl.dot(f_c, tl.trans(c), None, PRECISION), PRECISION)
    d_b = narrow(tl.where(lag(CHUNK) > 0, (beta * key_scale)[:, None] * f_c, 0.0), DTYPE)
    d_gram, d_beta_solve = solve_backward(pairs, tl.dot(w, tl.trans(w), None, PRECISION), beta)
    d_beta += d_beta_solve

    # From here Q and K are used as given, and their scales go into dA and dB. The barrier has wide tiles
    # loaded again rather than kept, which leaves room for a second program.
    if K > 64:
        tl.debug_barrier()
    keys = load_rows(inputs.k, row, heads, real, K).to(DTYPE)
    d_w = tl.dot(d_b, keys, tl.dot(narrow(d_gram, DTYPE), wide_w, d_w, PRECISION), PRECISION)

    for member in range(group):
        d_queries, d_logits = _query_gradients(
            d_tree, d_diagonal, head * group + member, chunk, padded, levels, K, CHUNK
        )
        queries = load_rows(inputs.q, row * group + member, heads * group, real, K).to(DTYPE)
        d_a = tl.dot(d_logits, tl.trans(c), tl.dot(d_queries, tl.trans(u), None, PRECISION), PRECISION)
        d_a = narrow(tl.where(lag(CHUNK) >= 0, d_a * query_scale, 0.0), DTYPE)
        d_w = tl.dot(tl.trans(d_a), queries, d_w, PRECISION)
        d_q = _add_scaled(tl.dot(d_logits, keys, None, PRECISION), d_queries, 1 / key_scale, PRECISION)
        d_q = tl.dot(d_a, wide_w, d_q * (-key_scale * query_scale), PRECISION)
        store_rows(dq, row * group + member, heads * group, inside, K, d_q * -restore)

    if K > 64:
        d_keys = load_rows(d_tree.keys, key_row, 1, keys_needed, K)
    d_k = tl.zeros([CHUNK, K], tl.float32)
    for member in range(group):
        d_logits = tl.load(block(d_diagonal, (head * group + member) * chunks + chunk, CHUNK, CHUNK))
        queries = load_rows(inputs.q, row * group + member, heads * group, real, K).to(DTYPE)
        d_k = tl.dot(tl.trans(d_logits), queries, d_k, PRECISION)
    store_rows(dw, row, heads, inside, K, d_w * (-restore * w_scale)[:, None])
    d_k = _add_scaled(d_k * (-key_scale * query_scale), d_keys, -key_scale, PRECISION)
    store_rows(dk, row, heads, inside, K, tl.dot(tl.trans(d_b), wide_w, d_k, PRECISION) * -restore)
    store_scalars(dbeta, row, heads, inside, d_beta * (-restore / (w_scale * w_scale)))
