"""Moving PaTH's boundary past the oldest ``FOLD`` tokens of the tail. With rows as vectors:

    P = H_first ... H_last        frozen keys <- frozen keys P        k_j <- k_j H_{j+1} ... H_last

Both kernels run whenever the host cannot rule out a fold, and leave at once unless a row's boundary moves.
``P`` is never rounded to 16 bits: on repetitive text it would err alike at every fold.
"""

import triton
import triton.language as tl

from seqmix.ops.attn.kernels.decode.layout import FOLD, boundary_of, split_range
from seqmix.ops.attn.kernels.products import SLICE, WHOLE
from seqmix.ops.kernels.decode import (
    committed_of,
    kernel,
    load_vector,
    load_vectors,
    place,
    store_vectors,
)
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, program


@kernel
def path_decode_fold(
    seqlens: tl.tuple,
    cache: tl.tuple,
    crossing: tl.tuple,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    tail_slots: Scalar,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Reflect ``FOLD`` vectors of one key head, token by token: its new keys, or rows of the identity."""
    piece, head = program(1 + (K + FOLD - 1) // FOLD)
    boundary = boundary_of(seqlens.before, head // heads)
    if boundary_of(seqlens.after, head // heads) > boundary:
        token = tl.arange(0, FOLD)
        tail, line = place(head, boundary + token, tail_slots, heads), (piece - 1) * FOLD + token
        identity = (line[:, None] == tl.arange(0, WIDTH)[None, :]).to(tl.float32)
        vectors = tl.where(piece == 0, load_vectors(cache.k, tail, K, WIDTH).to(tl.float32), identity)
        born = tl.where(piece == 0, token, -1)
        for t in range(FOLD):
            slot = place(head, boundary + t, tail_slots, heads)
            w = load_vector(cache.w, slot, True, K, WIDTH)[None, :]
            vectors -= (
                tl.where(t > born, tl.load(cache.beta + slot) * tl.sum(vectors * w, 1), 0.0)[:, None] * w
            )

        if piece > 0:
            store_vectors(crossing.product, head * K + line, line < K, K, vectors)
        else:
            frozen = boundary % slots + token
            sizes = tl.maximum(tl.max(tl.abs(vectors), 1), 2.0**-126)
            store_vectors(cache.keys, head * slots + frozen, token >= 0, K, vectors / sizes[:, None])
            tl.store(cache.sizes + head * slots + frozen, sizes)
            if cache.g is not None:
                following = place(head, boundary + token + 1, tail_slots, heads)
                for member in range(group):
                    later = tl.load(cache.g + following * group + member, token + 1 < FOLD, 0.0)
                    query_head = head * group + member
                    tl.store(cache.gates + query_head * slots + frozen, tl.cumsum(later, 0, reverse=True))
                    tl.store(crossing.gates + query_head, tl.sum(tl.load(cache.g + tail * group + member)))


@triton.jit
def _two_terms(x: Tile) -> tl.tuple:
    """Two float16 tiles that add up to ``x``, whose entries are of moderate size."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def _add_carried(old: Tile, rows: tl.tuple, total: Tile) -> Tile:
    """``total + old rows``, from the ``_two_terms`` of those rows of the product."""
    high, low = rows
    if old.dtype == tl.float32:
        old, rest = _two_terms(old)
        total = tl.dot(rest, high, total)
    return tl.dot(old, high, tl.dot(old, low, total))


@triton.jit
def _carry_keys(
    keys: Pointer,
    product: Pointer,
    begin: Scalar,
    end: Scalar,
    slots: Scalar,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """Past ``K`` the product's rows repeat, and meet zeros in the keys."""
    if WIDTH <= WHOLE:
        whole = _two_terms(load_vectors(product, tl.arange(0, WIDTH) % K, K, WIDTH))
    offset = tl.arange(0, LOOP_TILE)
    for position in range(begin, end, LOOP_TILE):
        slot = (position % slots + offset).to(tl.int64)
        if WIDTH <= WHOLE:
            new = _add_carried(load_vectors(keys, slot, K, WIDTH), whole, None)
        else:
            new = tl.zeros([LOOP_TILE, WIDTH], tl.float32)
            for start in range(0, K, SLICE):
                channel = start + tl.arange(0, SLICE)
                old = tl.load(keys + slot[:, None] * K + channel[None, :], channel[None, :] < K, 0.0)
                new = _add_carried(old, _two_terms(load_vectors(product, channel % K, K, WIDTH)), new)
            tl.debug_barrier()
        store_vectors(keys, slot, offset >= 0, K, new)


@kernel
def path_decode_carry(
    seqlens: tl.tuple,
    cache: tl.tuple,
    crossing: tl.tuple,
    window: Scalar,
    num_splits: Scalar,
    rows: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """Take one share of one key head's frozen keys to the new boundary, in every row that has one.

    Rows of different lengths fold at different steps, and this way each has the whole GPU.
    """
    part, key_head = program(num_splits)
    for row in range(rows):
        boundary = boundary_of(seqlens.before, row)
        if boundary_of(seqlens.after, row) > boundary:
            head = row * heads + key_head
            begin, end = split_range(
                committed_of(seqlens.after, row) - window + 1, boundary, part, num_splits, LOOP_TILE
            )
            keys, product = cache.keys + head * slots * K, crossing.product + head * K * K
            _carry_keys(keys, product, begin, end, slots, K, WIDTH, LOOP_TILE)
            if cache.gates is not None:
                for member in range(group):
                    total = tl.load(crossing.gates + head * group + member)
                    for start in range(begin, end, 1024):
                        key = start + tl.arange(0, 1024)
                        gates = cache.gates + (head * group + member) * slots + key % slots
                        tl.store(gates, tl.load(gates, key < end) + total, key < end)
