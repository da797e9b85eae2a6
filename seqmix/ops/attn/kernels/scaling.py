"""Fitting queries, keys and logit gradients into float16, which rounds 8 times more finely than bfloat16.

Reflections never lengthen a vector. So one power of two for each key head, taken from its longest query or
key, bounds every level of the tree. The logit gradients are bounded likewise, by ``2 |d_out| |v|``.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels.layout import Sizes, real_tokens, token_row
from seqmix.ops.kernels.configs import ROWS
from seqmix.ops.kernels.launch import kernel, launch
from seqmix.ops.kernels.tiles import LOG2_E, Pointer, Scalar, load_rows, power_of_two, program

# The columns of ``max_norm``.
Q, K, V, D_OUT = (tl.constexpr(column) for column in range(4))

# The tree holds queries and keys up to this long, which leaves room above for sums and below for short ones.
REACH = tl.constexpr(2.0**12)


@triton.jit
def unit(max_norm: Pointer, head: Scalar, COLUMN: tl.constexpr) -> Scalar:
    """A power of two that no vector of this kind exceeds in length, for a key head."""
    length = tl.load(max_norm + head * 4 + COLUMN)
    return 2 * power_of_two(tl.where(length > 0, tl.maximum(length, 2.0**-50), 1.0))[0]


@triton.jit
def tree_scales(max_norm: Pointer, head: Scalar, scale: Scalar) -> tl.tuple:
    """What queries and keys are multiplied by. Queries take all of ``scale`` but a power of two."""
    remainder = scale * LOG2_E * power_of_two(tl.abs(scale) * (2 * LOG2_E))[1]
    return remainder * REACH / unit(max_norm, head, Q), 1 / unit(max_norm, head, K) * REACH


@triton.jit
def logit_factor(max_norm: Pointer, head: Scalar, scale: Scalar) -> Scalar:
    """From a product of the tree's vectors to a logit in base 2.

    It is a power of two, so a row max cancels exactly even in a fused multiply-add, however large it is.
    """
    factor = power_of_two(tl.abs(scale) * (2 * LOG2_E))[0]
    return tl.maximum(
        factor * (unit(max_norm, head, Q) / REACH) * (unit(max_norm, head, K) / REACH), 2.0**-120
    )


@triton.jit
def gradient_boost(max_norm: Pointer, head: Scalar) -> Scalar:
    """The factor that every gradient inside the tree carries."""
    return 2.0**14 / (unit(max_norm, head, V) * unit(max_norm, head, D_OUT))


@triton.jit
def gradient_unit(max_norm: Pointer, head: Scalar, scale: Scalar) -> Scalar:
    """From a gradient inside the tree to the true gradient of the tree's vector."""
    return logit_factor(max_norm, head, scale) / LOG2_E / gradient_boost(max_norm, head)


@kernel
def path_max_norm(
    x: Pointer,
    first: Pointer,
    max_norm: Pointer,
    other: Pointer,
    dots: Pointer,
    length: Scalar,
    padded: Scalar,
    heads: Scalar,
    shared: Scalar,
    COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile, head = program(padded // TILE)
    token = tile * TILE + tl.arange(0, TILE)
    real = real_tokens(first, tile * TILE, length, TILE)
    row = token_row(head, tile * TILE, length, heads)
    vectors = load_rows(x, row, heads, real, WIDTH).to(tl.float32)
    if other is not None:
        others = load_rows(other, row, heads, real, WIDTH).to(tl.float32)
        tl.store(dots + head * padded + token, tl.sum(vectors * others, 1))
    size, shrink = power_of_two(tl.max(tl.abs(vectors), 1))
    vectors *= shrink[:, None]
    lengths = size * tl.sqrt(tl.sum(vectors * vectors, 1))
    # Positive floats sort as their bits do, and an integer maximum does not depend on the order.
    bits = tl.max(tl.where(lengths < float("inf"), lengths, 0.0)).to(tl.int32, bitcast=True)
    tl.atomic_max(max_norm + head // shared * 4 + COLUMN, bits, sem="relaxed")


def measure(
    x: Tensor,
    column: tl.constexpr,
    max_norm: Tensor,
    first: Tensor,
    sizes: Sizes,
    other: Tensor | None = None,
    dots: Tensor | None = None,
) -> None:
    """Raise a column of ``max_norm`` to the longest finite vector of ``x``, padding aside.

    The same pass fills ``dots [B * heads, padded]`` with the products of the rows of ``x`` and ``other``.
    """
    batch, length, heads, width = x.shape
    launch(
        path_max_norm,
        batch * heads * sizes.padded // ROWS.tile,
        ROWS,
        *(x, first, max_norm.view(torch.int32), other, dots),
        *(length, sizes.padded, heads, heads // sizes.heads),
        COLUMN=column.value,
        WIDTH=width,
        TILE=ROWS.tile,
    )
