"""The backward of chunk_forward.py, in its symbols.

With dQ*, dK*, dP and dS the gradients of the carried queries, carried keys, product and logits:

    F_U = -(A X)' dQ* - (X' W) dP'        dA = -lower(dQ* U' + dS C')
    F_C = -(A X)' dS  - (X' W) dK*'       dB = strict_lower(diag(beta) F_C)

    dQ = dQ* + dS K + dA W
    dK = dK* + dS' Q + dB' W
    dW = diag(beta) F_U + dB K + dA' Q - U dP - C dK*  +  what the UT transform gives

On nearly parallel ``w`` a product with ``X`` is a sum of large terms that cancel, and bfloat16 would ruin it.
So ``X`` only ever meets bounded tiles, in float16. The results are rounded to meet the gradients in bfloat16.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.chunk_forward import prefetch_chunk, scaled
from seqmix.ops.attn.kernels.layout import KEYS, QUERIES, leaf_place, leaf_row, token_row
from seqmix.ops.attn.kernels.products import times
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    TmaDescriptor,
    block,
    diagonal,
    downcast,
    load_tokens,
    lower,
    prefetch_block,
    prefetch_rows,
    store_scalars,
    store_tokens,
    strict_lower,
)
from seqmix.ops.kernels.ut_transform import ut_transform_bwd


@triton.jit
def _prefetch_gradients(
    d_tree: tl.tuple,
    d_diagonal: Pointer,
    head: Scalar,
    chunk: Scalar,
    padded: Scalar,
    levels: Scalar,
    group: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunks = padded // CHUNK
    row, needed = leaf_row(head, chunk, padded, levels, KEYS, CHUNK)
    prefetch_rows(d_tree.keys, row, 1, needed, K)
    for member in range(group):
        row, needed = leaf_row(head * group + member, chunk, padded, levels, QUERIES, CHUNK)
        prefetch_rows(d_tree.queries, row, 1, needed, K)
        prefetch_block(d_diagonal, (head * group + member) * chunks + chunk, CHUNK, CHUNK)


@triton.jit
def _times_dp(
    x: Tile,
    pointer: Pointer,
    descriptor: TmaDescriptor,
    index: Scalar,
    total: Tile,
    TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Tile:
    """``times`` for the ``index``-th ``dP``, by its descriptor if it has one."""
    K: tl.constexpr = x.shape[1]
    if descriptor is None:
        return times(x, pointer + index.to(tl.int64) * (K * K), total, TRANSPOSED, PRECISION)
    else:
        whole = descriptor.load([index * K, 0])
        return tl.dot(x, tl.trans(whole) if TRANSPOSED else whole, total, PRECISION)


@kernel
def path_bwd_chunk(
    inputs: tl.tuple,
    reflections: tl.tuple,
    scales: tl.tuple,
    d_tree: tl.tuple,
    d_diagonal: Pointer,
    q: TmaDescriptor,
    k: TmaDescriptor,
    w_desc: TmaDescriptor,
    inverses: TmaDescriptor,
    d_queries: TmaDescriptor,
    d_keys: TmaDescriptor,
    d_products: TmaDescriptor,
    ds_desc: TmaDescriptor,
    dq: TmaDescriptor,
    dk: TmaDescriptor,
    dw: TmaDescriptor,
    dbeta: Pointer,
    count: Scalar,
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
    """One chunk of one key head. The descriptors describe the tensors before them; a head has ``count`` dP.

    Registers are what it runs short of. So tiles come by descriptor, which takes none for addresses, each is
    loaded again where it is next needed, and the group is passed over three times.
    """
    BOUNDED: tl.constexpr = reflections.w.dtype.element_ty
    DTYPE: tl.constexpr = d_diagonal.dtype.element_ty
    index, chunks = tl.program_id(0), padded // CHUNK
    chunk, head, wide_index = index % chunks, index // chunks, index.to(tl.int64)
    start, column = chunk * CHUNK, head % heads * K
    row, live = token_row(head.to(tl.int64), start, length, heads), start + tl.arange(0, CHUNK) < length
    prefetch_chunk(inputs, reflections, wide_index, row, live, heads, group, K)
    _prefetch_gradients(d_tree, d_diagonal, head.to(tl.int64), chunk, padded, levels, group, K, CHUNK)
    dp_index = head * count + chunk
    prefetch_block(d_tree.products, dp_index.to(tl.int64), K, K)
    inside = to_ragged_indices(head // heads * length, length, start)
    key_row = leaf_place(head, chunk, padded, levels, KEYS, CHUNK)
    norms = scaling.norms_of(scales, head, start + tl.arange(0, CHUNK), heads)
    query_scale, key_scale = scaling.tree_scales(norms, scale)
    restore = -scaling.gradient_unit(norms, scale)
    beta = tl.load(reflections.beta + wide_index * CHUNK + tl.arange(0, CHUNK))

    # F_U, F_C, dA, dB, dW and dbeta are held negated.
    w, inverse = w_desc.load([index * CHUNK, 0]), inverses.load([index * CHUNK, 0])
    keys = scaled(load_tokens(k, inside, column), key_scale, BOUNDED)
    b = downcast(strict_lower(tl.dot(w, tl.trans(keys), None, PRECISION)), BOUNDED)
    solved_w = downcast(tl.dot(tl.trans(inverse), w, None, PRECISION), DTYPE)
    f_c = tl.dot(solved_w, tl.trans(d_keys.load([key_row, 0])), None, PRECISION)
    f_u = _times_dp(solved_w, d_tree.products, d_products, dp_index, None, True, PRECISION)
    for member in range(group):
        query_head = head * group + member
        queries = scaled(load_tokens(q, inside, column * group + member * K), query_scale, BOUNDED)
        a = downcast(lower(tl.dot(queries, tl.trans(w), None, PRECISION)), BOUNDED)
        solved_a = downcast(tl.dot(tl.trans(inverse), tl.trans(a), None, PRECISION), DTYPE)
        d_carried = d_queries.load([leaf_place(query_head, chunk, padded, levels, QUERIES, CHUNK), 0])
        f_u = tl.dot(solved_a, d_carried, f_u, PRECISION)
        f_c = tl.dot(solved_a, ds_desc.load([query_head * padded + start, 0]), f_c, PRECISION)
    d_beta = tl.sum(f_c * b, 1)
    d_b = downcast(strict_lower(beta[:, None] * key_scale * f_c), DTYPE)
    f_u, f_c = downcast(f_u, DTYPE), downcast(f_c, DTYPE)

    t = downcast(tl.load(block(reflections.inverses, wide_index, CHUNK, CHUNK)) * beta[None, :], BOUNDED)
    wide_w = scaled(tl.load(block(reflections.w, wide_index, CHUNK, K)), 1.0, DTYPE)
    w_scale = tl.load(reflections.shrink + wide_index * CHUNK + tl.arange(0, CHUNK))
    c = downcast(tl.dot(t, b, None, PRECISION), DTYPE)
    u = downcast(tl.dot(t, w, None, PRECISION), DTYPE)
    d_beta += diagonal(tl.dot(f_u, tl.trans(wide_w), None, PRECISION))
    pairs = tl.dot(f_u, tl.trans(u), tl.dot(f_c, tl.trans(c), None, PRECISION), PRECISION)
    d_gram, through_ut = ut_transform_bwd(pairs, tl.dot(w, tl.trans(w), None, PRECISION), beta, DTYPE)
    d_beta += tl.sum(through_ut, 1)
    store_scalars(dbeta, row, heads, live, d_beta * (restore / (w_scale * w_scale)))

    # From here Q and K are used as given, and their scales go into dA and dB.
    d_w = _times_dp(u, d_tree.products, d_products, dp_index, beta[:, None] * f_u, False, PRECISION)
    d_w = tl.dot(d_gram, wide_w, d_w, PRECISION)
    d_k = tl.zeros([CHUNK, K], tl.float32)
    for member in range(group):
        d_own = ds_desc.load([(head * group + member) * padded + start, 0])
        queries = load_tokens(q, inside, column * group + member * K).to(DTYPE)
        d_k = tl.dot(tl.trans(d_own), queries, d_k, PRECISION)
    d_carried = d_keys.load([key_row, 0])
    d_k = tl.dot(tl.trans(d_b), wide_w, (d_k * query_scale + d_carried) * -key_scale, PRECISION)
    d_w = tl.dot(c, d_carried, d_w, PRECISION)
    store_tokens(dk, inside, column, d_k * scaling.by_row(restore))

    keys = load_tokens(k, inside, column).to(DTYPE)
    d_w = tl.dot(d_b, keys, d_w, PRECISION)
    for member in range(group):
        query_head, query_column = head * group + member, column * group + member * K
        d_carried = d_queries.load([leaf_place(query_head, chunk, padded, levels, QUERIES, CHUNK), 0])
        d_own = ds_desc.load([query_head * padded + start, 0])
        d_a = tl.dot(d_own, tl.trans(c), tl.dot(d_carried, tl.trans(u), None, PRECISION), PRECISION)
        d_a = downcast(lower(d_a * query_scale), DTYPE)
        d_q = tl.dot(d_own, keys, d_carried * (1 / key_scale), PRECISION)
        d_q = tl.dot(d_a, wide_w, d_q * (-key_scale * query_scale), PRECISION)
        store_tokens(dq, inside, query_column, d_q * scaling.by_row(restore))
        d_w = tl.dot(tl.trans(d_a), load_tokens(q, inside, query_column).to(DTYPE), d_w, PRECISION)
    store_tokens(dw, inside, column, d_w * (restore * w_scale)[:, None])
