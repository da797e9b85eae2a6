"""Each chunk's reflections and their UT transform, computed once for both passes.

``w`` is scaled by a power of two to a moderate length and rounded, and ``beta`` makes up for both:

    beta~ = beta |w|^2 / |w~|^2

So rounding moves a reflection's direction but never its eigenvalue, which would compound along the sequence.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.layout import real_tokens, token_row
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    block,
    downcast,
    load_rows,
    load_scalars,
    program,
)
from seqmix.ops.kernels.ut_transform import direction_size, ut_transform


class Reflections(NamedTuple):
    """What ``path_fwd_ut_transform`` writes. Padding has ``beta = 0``."""

    w: Tensor  # [B * H, padded, K]
    beta: Tensor  # [B * H, padded]
    shrink: Tensor  # [B * H, padded] what w was multiplied by
    inverses: Tensor  # [B * H, padded, chunk] X


@kernel
def path_fwd_ut_transform(
    w: Pointer,
    beta: Pointer,
    first: Pointer,
    scales: tl.tuple,
    reflections: tl.tuple,
    length: Scalar,
    padded: Scalar,
    heads: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = reflections.w.dtype.element_ty
    chunk, head = program(padded // CHUNK)
    index = head * (padded // CHUNK) + chunk
    row = token_row(head, chunk * CHUNK, length, heads)
    real = real_tokens(first, chunk * CHUNK, length, CHUNK)
    given = load_rows(w, row, heads, real, K).to(tl.float32)
    strength = load_scalars(beta, row, heads, real)
    square = tl.sum(given * given, 1)
    if scales.seq_idx is not None:
        is_usable = square + tl.abs(strength) < float("inf")
        token = chunk * CHUNK + tl.arange(0, CHUNK)
        scaling.invalidate(scaling.norms_of(scales, head, token, heads), ~is_usable)
        given = tl.where(is_usable[:, None], given, 0.0)
        square, strength = tl.where(is_usable, square, 0.0), tl.where(is_usable, strength, 0.0)

    size, shrink = direction_size(square, strength)
    rounded = downcast(given * shrink[:, None], DTYPE)
    tl.store(block(reflections.w, index, CHUNK, K), rounded)
    gram = tl.dot(rounded, tl.trans(rounded), None, PRECISION)
    new_square = tl.sum(rounded.to(tl.float32) * rounded.to(tl.float32), 1)
    strength *= tl.where(new_square > 2.0**-20, square / tl.maximum(new_square, 2.0**-20), size * size)

    tl.store(reflections.beta + index * CHUNK + tl.arange(0, CHUNK), strength)
    tl.store(reflections.shrink + index * CHUNK + tl.arange(0, CHUNK), shrink)
    tl.store(block(reflections.inverses, index, CHUNK, CHUNK), ut_transform(gram, strength, DTYPE, PRECISION))
