"""The last steps of the backward: sums over channels and over heads, and the zeros of the padding."""

import triton
import triton.language as tl

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, load_rows, program, store_rows, store_scalars
from seqmix.ops.linear.kernels.chunk_forward import BETA, factor, reciprocal_length
from seqmix.ops.linear.kernels.layout import chunk_span, clear_rows

# The rows of a tile's ``sums``. ``OF_STATE`` is ``<S, dS>`` at the chunk's end, and runs by key channel.
WRITTEN = tl.constexpr(0)
READS = tl.constexpr(1)
OF_STATE = tl.constexpr(2)
LOST = tl.constexpr(3)  # what rounding ``dL`` took from each token's reads
SUMS = tl.constexpr(4)


@triton.jit
def clear_gradients(
    gradients: tl.tuple,
    row: Scalar,
    heads: Scalar,
    padding: Tile,
    K: tl.constexpr,
    V: tl.constexpr,
    GATES: tl.constexpr,
) -> None:
    WIDTHS: tl.constexpr = K, K, V, 1, GATES, K
    for field in tl.static_range(len(WIDTHS)):
        if gradients[field] is not None:
            clear_rows(gradients[field], row, heads, padding, WIDTHS[field])


@kernel
def delta_bwd_gates(
    sums: Pointer,
    gradients: tl.tuple,
    factors: Pointer,
    chunk_indices: Pointer,
    length: Scalar,
    heads: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Finish one slot of one value head after ``delta_bwd_segment``, whose tiles have ``CHUNK`` channels.

    A gate acts on the state that leaves its chunk and on all that is read from its token on, less all that is
    written from there on.
    """
    head, slot = program(heads)
    index = slot * heads + head
    start, tokens = chunk_span(chunk_indices, slot, length, CHUNK)
    row, token = start * heads + head, tl.arange(0, CHUNK)
    if chunk_indices is not None and tokens <= 0:
        clear_gradients(gradients, row, heads, token < -tokens, K, V, 1)
        return
    zeros = tl.zeros([CHUNK], tl.float32)
    written, read, of_state = zeros, zeros, zeros
    for tile in tl.static_range(K // CHUNK):
        own = sums + (index * (K // CHUNK) + tile) * (SUMS * CHUNK) + token
        written += tl.load(own + WRITTEN * CHUNK)
        if gradients.g is not None:
            read += tl.load(own + READS * CHUNK)
            if gradients.beta is not None:
                read += tl.load(own + LOST * CHUNK)
            of_state += tl.load(own + OF_STATE * CHUNK)
    if gradients.beta is not None:
        d_beta = written / tl.load(factor(factors, index, BETA, CHUNK))
        store_scalars(gradients.beta, row, heads, token < tokens, d_beta)
    if gradients.g is not None:
        d_g = tl.sum(of_state) + tl.cumsum(read - written, 0, reverse=True)
        store_scalars(gradients.g, row, heads, token < tokens, d_g)


@triton.jit
def through_norm(vectors: Tile, gradient: Tile) -> Tile:
    """Finish a gradient that takes the vectors' norms as fixed."""
    direction = vectors * reciprocal_length(vectors)[:, None]
    return gradient - direction * tl.sum(direction * gradient, 1)[:, None]


@kernel
def delta_bwd_gather(
    vectors: tl.tuple,
    partials: tl.tuple,
    gradients: tl.tuple,
    chunk_indices: Pointer,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Sum the gradients of q and k over a key head's value heads, and take them through the normalisation."""
    key_heads = heads // shared
    key_head, piece = program(key_heads)
    slot, before = piece // (CHUNK // TILE), (piece % (CHUNK // TILE) * TILE).to(tl.int32)
    start, tokens = chunk_span(chunk_indices, slot, length, CHUNK)
    live, owned = before + tl.arange(0, TILE) < tokens, before + tl.arange(0, TILE) < tl.abs(tokens)
    row = (start + before) * key_heads + key_head
    for field in tl.static_range(2):
        total = tl.zeros([TILE, K], tl.float32)
        for member in range(shared):
            total += load_rows(partials[field], row * shared + member, heads, live, K)
        if NORMALIZE:
            total = through_norm(load_rows(vectors[field], row, key_heads, live, K), total)
        store_rows(gradients[field], row, key_heads, owned, K, total)
