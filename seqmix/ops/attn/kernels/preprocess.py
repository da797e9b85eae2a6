"""The first read of q, k, v and d_out: their norms for scaling.py, and the backward's ``delta``.

Documents of a packed row share tiles, where a weight of 0 would not stop a NaN. So the later kernels read
clean copies, with zeros for padding and for any vector whose products could overflow. The document of such a
vector is marked invalid, and gets NaN for its results.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.layout import real_tokens, token_row
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    LOG2_E,
    Pointer,
    Scalar,
    Tile,
    load_rows,
    load_strided,
    power_of_two,
    program,
    store_rows,
)
from seqmix.ops.varlen import MAX_PACKED_NORM

_MAX_NORM = tl.constexpr(MAX_PACKED_NORM)


class Clean(NamedTuple):
    """Where a packed row's copies go."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


@triton.jit
def _measure(
    x: tl.tuple, clean: Pointer, norms: Pointer, place: tl.tuple, COLUMN: tl.constexpr, WIDTH: tl.constexpr
) -> Tile:
    """One head's vectors, in float32, as the later kernels will see them."""
    row, row_stride, real, inside = place
    vectors = load_strided(x, row, row_stride, real, WIDTH).to(tl.float32)
    size, shrink = power_of_two(tl.max(tl.abs(vectors), 1))
    shrunk = vectors * shrink[:, None]
    lengths = size * tl.sqrt(tl.sum(shrunk * shrunk, 1))
    if clean is not None:
        is_usable = (lengths < _MAX_NORM) & (size < _MAX_NORM)
        scaling.invalidate(norms, ~is_usable)
        vectors, lengths = tl.where(is_usable[:, None], vectors, 0.0), tl.where(is_usable, lengths, 0.0)
        store_rows(clean, row, row_stride, inside, WIDTH, vectors)
    scaling.raise_to(norms, COLUMN, lengths)
    return vectors


@kernel
def path_fwd_preprocess(
    inputs: tl.tuple,
    v: tl.tuple,
    scales: tl.tuple,
    clean: tl.tuple,
    length: Scalar,
    padded: Scalar,
    heads: Scalar,
    group: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """``TILE`` tokens of one key head. Only the backward needs the values' norms, if they need no copy."""
    tile, head = program(padded // TILE)
    token, row = tile * TILE + tl.arange(0, TILE), token_row(head, tile * TILE, length, heads)
    real, inside = real_tokens(inputs.first, tile * TILE, length, TILE), token < length
    norms = scaling.norms_of(scales, head, token, heads)
    _measure(inputs.k, clean.k, norms, (row, heads, real, inside), scaling.K, K)
    if clean.v is not None:
        _measure(v, clean.v, norms, (row, heads, real, inside), scaling.V, V)
    for member in range(group):
        _measure(inputs.q, clean.q, norms, (row * group + member, heads * group, real, inside), scaling.Q, K)


@kernel
def path_bwd_preprocess(
    v: tl.tuple,
    d_out: tl.tuple,
    d_lse: Pointer,
    out: Pointer,
    first: Pointer,
    scales: tl.tuple,
    clean_d_out: Pointer,
    delta: Pointer,
    length: Scalar,
    padded: Scalar,
    heads: Scalar,
    group: Scalar,
    V: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """``TILE`` tokens of one key head.

    ``out`` is in float32. Where a query has nearly all its weight on one key, that logit's gradient is a tiny
    difference from ``delta``, which the rounding of a 16-bit output would swamp.
    """
    tile, head = program(padded // TILE)
    token, row = tile * TILE + tl.arange(0, TILE), token_row(head, tile * TILE, length, heads)
    real, inside = real_tokens(first, tile * TILE, length, TILE), token < length
    norms = scaling.norms_of(scales, head, token, heads)
    if clean_d_out is None:
        _measure(v, None, norms, (row, heads, real, inside), scaling.V, V)
    for member in range(group):
        query_row = row * group + member
        outputs = load_rows(out, query_row, heads * group, real, V)
        do = _measure(d_out, clean_d_out, norms, (query_row, heads * group, real, inside), scaling.D_OUT, V)
        place, total = (head * group + member) * padded + token, tl.sum(do * outputs, 1)
        if d_lse is not None:
            own = tl.load(d_lse + place, real, 0.0) * LOG2_E  # The lse was in base 2.
            if clean_d_out is not None:
                scaling.invalidate(norms, ~(tl.abs(own) < _MAX_NORM))
                own = tl.where(tl.abs(own) < _MAX_NORM, own, 0.0)
            scaling.raise_to(norms, scaling.D_LSE, tl.abs(own))
            total -= own
        tl.store(delta + place, total)
