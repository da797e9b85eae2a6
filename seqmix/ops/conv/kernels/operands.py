"""Several operands in one launch. Each argument is a tuple, and a program picks its own operand's item."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.conv.arguments import Operand
from seqmix.ops.kernels.launch import pad_aligned, pad_strided
from seqmix.ops.kernels.tiles import Scalar


class Operands(NamedTuple):
    """The leading arguments of the kernels."""

    xs: tuple[Tensor, ...]
    strides: tuple[int, ...]  # from one token of x to the next
    sizes: tuple[int, ...]  # the channels of a token
    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...] | None


def prepared(operands: Sequence[Operand]) -> Operands:
    rows = []
    for x, weight, _ in operands:
        size = weight.shape[0]
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = pad_strided(x, x.shape[3])
        rows.append((x, size if x.is_contiguous() else x.stride(1), size, weight.contiguous()))
    xs, strides, sizes, weights = zip(*rows, strict=True)
    biases = tuple([pad_aligned(bias) for _, _, bias in operands if bias is not None])
    return Operands(xs, strides, sizes, weights, biases or None)


def tile_count(sizes: tuple[int, ...], tile: int) -> int:
    """No tile holds channels of two operands."""
    return sum([-(-size // tile) for size in sizes])


@triton.jit
def locate(tile: Scalar, sizes: tl.tuple, TILE: tl.constexpr) -> tl.tuple:
    """The operand that has this one of all the tiles, the tile's number in it, and the channels before it."""
    which, before = 0, 0
    for i in tl.static_range(len(sizes) - 1):
        tiles = (sizes[i] + TILE - 1) // TILE
        is_later = (tile >= tiles) & (which == i)
        which = tl.where(is_later, i + 1, which)
        before = tl.where(is_later, before + sizes[i], before)
        tile = tl.where(is_later, tile - tiles, tile)
    return which, tile, before


@triton.jit
def pick(items: tl.tuple, which: Scalar) -> Scalar:
    item = items[0]
    for i in tl.static_range(1, len(items)):
        item = tl.where(which == i, items[i], item)
    return item
