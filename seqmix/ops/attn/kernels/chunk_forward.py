"""The leaves of the tree: a chunk's reflections applied to its own queries and keys.

T = X diag(beta)    A = lower(Q W')    B = strict_lower(W K')    U = T W    C = T B

queries, carried back to the chunk's start      Q - A U
keys, carried forward to its end                K - C' W
the product of its reflections                  I - U' W
logits within it                                Q K' - A C
"""

import triton
import triton.language as tl

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.layout import (
    KEYS,
    NO_MAX,
    QUERIES,
    leaf_row,
    product_at,
    token_row,
)
from seqmix.ops.attn.kernels.products import store_product
from seqmix.ops.attn.kernels.softcap import split_factor, tanh
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    block,
    downcast,
    load_strided,
    lower,
    prefetch_block,
    prefetch_strided,
    program,
    store_rows,
    strict_lower,
)


@triton.jit
def scaled(x: Tile, factor: Tile, DTYPE: tl.constexpr) -> Tile:
    return downcast(x.to(tl.float32) * factor, DTYPE)


@triton.jit
def load_scaled(
    x: tl.tuple,
    row: Scalar,
    heads: Scalar,
    inside: Tile,
    factor: Tile,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> Tile:
    """Queries or keys in the tree's units and format."""
    return scaled(load_strided(x, row, heads, inside, K), factor, DTYPE)


@triton.jit
def prefetch_chunk(
    inputs: tl.tuple,
    reflections: tl.tuple,
    index: Scalar,
    row: Scalar,
    inside: Tile,
    heads: Scalar,
    group: Scalar,
    K: tl.constexpr,
) -> None:
    CHUNK: tl.constexpr = inside.shape[0]
    prefetch_block(reflections.w, index, CHUNK, K)
    prefetch_block(reflections.inverses, index, CHUNK, CHUNK)
    prefetch_strided(inputs.k, row, heads, inside, K)
    for member in range(group):
        prefetch_strided(inputs.q, row * group + member, heads * group, inside, K)


@triton.jit
def diagonal_softmax(
    diagonal: tl.tuple,
    logits: Tile,
    first: Pointer,
    gates: tl.tuple,
    norms: Pointer,
    scale: Scalar,
    softcap: Scalar,
    query_head: Scalar,
    chunk: Scalar,
    padded: Scalar,
) -> None:
    """Scale, cap, gate and mask the logits within a chunk, and store their softmax."""
    CHUNK: tl.constexpr = logits.shape[0]
    chunks, token = padded // CHUNK, chunk * CHUNK + tl.arange(0, CHUNK)
    inner, factor = split_factor(scaling.by_row(scaling.logit_factor(norms, scale)), softcap)
    if softcap is not None:
        logits = tanh(logits * inner, diagonal.weights.dtype.element_ty)
        tl.store(block(diagonal.slopes, query_head * chunks + chunk, CHUNK, CHUNK), 1 - logits * logits)
    logits *= factor
    if gates is not None:
        total = tl.load(gates.cumsum + query_head * padded + token)
        logits += (total[:, None] - total[None, :]).to(tl.float32)
        first = gates.first + query_head * padded
    if first is not None:
        logits = tl.where(token[None, :] >= tl.load(first + token)[:, None], logits, float("-inf"))
    logits = lower(logits, float("-inf"))
    m_i = tl.maximum(tl.max(logits, 1), NO_MAX)
    weights = tl.exp2(logits - m_i[:, None]).to(diagonal.weights.dtype.element_ty)
    tl.store(block(diagonal.weights, query_head * chunks + chunk, CHUNK, CHUNK), weights)
    tl.store(diagonal.row_max + query_head * padded + token, m_i)
    tl.store(diagonal.row_sum + query_head * padded + token, tl.sum(weights.to(tl.float32), 1))
    if gates is not None:
        scaling.raise_to(norms, scaling.GAP, scaling.logit_bound(norms, scale) - m_i)


@kernel
def path_fwd_chunk(
    inputs: tl.tuple,
    reflections: tl.tuple,
    scales: tl.tuple,
    gates: tl.tuple,
    tree: tl.tuple,
    diagonal: tl.tuple,
    scale: Scalar,
    softcap: Scalar,
    length: Scalar,
    padded: Scalar,
    levels: Scalar,
    heads: Scalar,
    group: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """One chunk of one key head."""
    DTYPE: tl.constexpr = reflections.w.dtype.element_ty
    chunks = padded // CHUNK
    chunk, head = program(chunks)
    index, token = head * chunks + chunk, chunk * CHUNK + tl.arange(0, CHUNK)
    row = token_row(head, chunk * CHUNK, length, heads)
    inside = token < length
    prefetch_chunk(inputs, reflections, index, row, inside, heads, group, K)
    norms = scaling.norms_of(scales, head, token, heads)
    query_scale, key_scale = scaling.tree_scales(norms, scale)

    w = tl.load(block(reflections.w, index, CHUNK, K))
    beta = tl.load(reflections.beta + head * padded + token)
    minus_t = downcast(tl.load(block(reflections.inverses, index, CHUNK, CHUNK)) * -beta[None, :], DTYPE)
    keys = load_scaled(inputs.k, row, heads, inside, key_scale, K, DTYPE)
    b = downcast(strict_lower(tl.dot(w, tl.trans(keys), None, PRECISION)), DTYPE)
    minus_c = downcast(tl.dot(minus_t, b, None, PRECISION), DTYPE)
    minus_u = downcast(tl.dot(minus_t, w, None, PRECISION), DTYPE)
    key_row, keys_needed = leaf_row(head, chunk, padded, levels, KEYS, CHUNK)
    store_rows(
        tree.keys, key_row, 1, keys_needed, K, tl.dot(tl.trans(minus_c), w, keys.to(tl.float32), PRECISION)
    )

    for member in range(group):
        query_head = head * group + member
        queries = load_scaled(inputs.q, row * group + member, heads * group, inside, query_scale, K, DTYPE)
        a = downcast(lower(tl.dot(queries, tl.trans(w), None, PRECISION)), DTYPE)
        logits = tl.dot(a, minus_c, tl.dot(queries, tl.trans(keys), None, PRECISION), PRECISION)
        diagonal_softmax(
            diagonal, logits, inputs.first, gates, norms, scale, softcap, query_head, chunk, padded
        )
        query_row, needed = leaf_row(query_head, chunk, padded, levels, QUERIES, CHUNK)
        store_rows(
            tree.queries, query_row, 1, needed, K, tl.dot(a, minus_u, queries.to(tl.float32), PRECISION)
        )

    store_product(product_at(tree.products, head, chunk, 0, chunks, K), minus_u, w, PRECISION)
