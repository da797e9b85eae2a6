"""The leaves of plain attention, which has no reflections: both chunk kernels with ``W = 0``.

logits within a chunk = Q K'        dQ = dQ* + dS K        dK = dK* + dS' Q
"""

import triton.language as tl

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.chunk_forward import diagonal_softmax, load_scaled
from seqmix.ops.attn.kernels.layout import token_row
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import Pointer, Scalar, block, load_strided, program, store_rows


@kernel
def attn_fwd_chunk(
    inputs: tl.tuple,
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
    DTYPE: tl.constexpr = tree.keys.dtype.element_ty
    chunks = padded // CHUNK
    chunk, head = program(chunks)
    token, row = chunk * CHUNK + tl.arange(0, CHUNK), token_row(head, chunk * CHUNK, length, heads)
    inside, norms = token < length, scaling.norms_of(scales, head, token, heads)
    query_scale, key_scale = scaling.tree_scales(norms, scale)

    keys = load_scaled(inputs.k, row, heads, inside, key_scale, K, DTYPE)
    tl.store(block(tree.keys, head * chunks + chunk, CHUNK, K), keys)
    for member in range(group):
        query_head = head * group + member
        queries = load_scaled(inputs.q, row * group + member, heads * group, inside, query_scale, K, DTYPE)
        tl.store(block(tree.queries, query_head * chunks + chunk, CHUNK, K), queries)
        logits = tl.dot(queries, tl.trans(keys), None, PRECISION)
        diagonal_softmax(
            diagonal, logits, inputs.first, gates, norms, scale, softcap, query_head, chunk, padded
        )


@kernel
def attn_bwd_chunk(
    inputs: tl.tuple,
    scales: tl.tuple,
    d_tree: tl.tuple,
    d_diagonal: Pointer,
    dq: Pointer,
    dk: Pointer,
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
    """One chunk of one key head. Q and K are used as given, and their scales follow the products."""
    DTYPE: tl.constexpr = d_diagonal.dtype.element_ty
    chunks = padded // CHUNK
    chunk, head = program(chunks)
    token, row = chunk * CHUNK + tl.arange(0, CHUNK), token_row(head, chunk * CHUNK, length, heads)
    inside, norms = token < length, scaling.norms_of(scales, head, token, heads)
    query_scale, key_scale = scaling.tree_scales(norms, scale)
    restore = scaling.by_row(scaling.gradient_unit(norms, scale))

    keys = load_strided(inputs.k, row, heads, inside, K).to(DTYPE)
    d_k = tl.zeros([CHUNK, K], tl.float32)
    for member in range(group):
        index = (head * group + member) * chunks + chunk
        ds = tl.load(block(d_diagonal, index, CHUNK, CHUNK))
        queries = load_strided(inputs.q, row * group + member, heads * group, inside, K).to(DTYPE)
        d_k = tl.dot(tl.trans(ds), queries, d_k, PRECISION)
        d_q = tl.dot(ds, keys, None, PRECISION) * key_scale
        d_q += tl.load(block(d_tree.queries, index, CHUNK, K))
        store_rows(dq, row * group + member, heads * group, inside, K, d_q * query_scale * restore)
    d_k = d_k * query_scale + tl.load(block(d_tree.keys, head * chunks + chunk, CHUNK, K))
    store_rows(dk, row, heads, inside, K, d_k * key_scale * restore)
