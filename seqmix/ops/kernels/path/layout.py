"""Where the tree over a row's chunks keeps its levels.

Level ``l`` joins halves of ``2^l`` chunks into nodes. Bit ``l`` of a chunk's number says which half it is in:
in a right half its queries take part, in a left half its keys. So a level holds about half of the queries
and half of the keys, node after node, and a query and a key of one node meet at the node's midpoint.

The row is padded with zeros to whole attention tiles; ``padded`` is that length.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.settings import Formats
from seqmix.ops.kernels.tiles import Scalar

_PADDING = 128

QUERIES = tl.constexpr(1)
KEYS = tl.constexpr(0)


class Sizes(NamedTuple):
    """The run-time sizes that the kernels take, in this order."""

    length: int
    padded: int
    levels: int
    heads: int  # key heads
    group: int  # query heads for each


class Inputs(NamedTuple):
    """What the chunk kernels read."""

    q: Tensor
    k: Tensor
    w: Tensor
    beta: Tensor
    first: Tensor  # [padded] each token's first visible key
    longest: Tensor  # [B * H, 4] see ranges.py


class Tree(NamedTuple):
    """Every level of the tree. The same layout holds its gradients."""

    queries: Tensor  # [B * HQ, slots * chunk, K] carried back to the midpoint
    keys: Tensor  # [B * H, slots * chunk, K] carried forward to it
    products: Tensor  # [B * H, 2 * chunks, K, K] the product of the reflections in each complete half
    logits: Tensor  # [B * HQ, padded, chunk] within each chunk: base 2, gated and masked


def padded_length(length: int) -> int:
    return (length + _PADDING - 1) // _PADDING * _PADDING


def sizes_of(q: Tensor, k: Tensor, formats: Formats) -> Sizes:
    length, heads = k.shape[1:3]
    padded = padded_length(length)
    return Sizes(length, padded, (padded // formats.chunk - 1).bit_length(), heads, q.shape[2] // heads)


def tree_rows(sizes: Sizes, chunk: int) -> int:
    """The rows that one head's queries or keys take: ``level_row`` at the end of the top level."""
    top = sizes.levels - 1
    return top * (sizes.padded // 2) + ((3 << top) >> 1) * chunk


@triton.jit
def level_row(
    head: Scalar, chunk: Scalar, level: Scalar, padded: Scalar, levels: Scalar, CHUNK: tl.constexpr
) -> Scalar:
    """The row at which ``level`` keeps ``chunk``. A level has room for an unfinished last node."""
    top = levels - 1
    head_rows = top * (padded // 2) + ((3 << top) >> 1) * CHUNK
    slot = ((1 << level) >> 1) + (chunk >> (level + 1) << level) + (chunk & ((1 << level) - 1))
    return head * head_rows + (level * (padded // 2) + slot * CHUNK)


@triton.jit
def origin(
    head: Scalar,
    midpoint: Scalar,
    level: Scalar,
    padded: Scalar,
    levels: Scalar,
    SIDE: tl.constexpr,
    CHUNK: tl.constexpr,
) -> Scalar:
    """What to add to a token to get its row, for the queries or keys of the node with this midpoint."""
    start = midpoint if SIDE == QUERIES else midpoint - (CHUNK << level)
    return level_row(head, start // CHUNK, level, padded, levels, CHUNK) - start


@triton.jit
def product_index(head: Scalar, half: Scalar, level: Scalar, chunks: Scalar) -> Scalar:
    """Where the product of the ``half``-th run of ``2^level`` chunks is kept."""
    return (head + 1) * (2 * chunks) + (half - ((2 * chunks) >> level))


@triton.jit
def next_level(chunk: Scalar, level: Scalar, chunks: Scalar, levels: Scalar, SIDE: tl.constexpr) -> tl.tuple:
    """The lowest level from ``level`` up that needs this chunk's queries or keys, and whether there is one."""
    bits = ((chunk if SIDE == QUERIES else ~chunk) | (-1 << levels)) & (-1 << level)
    found = ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return found, (((chunk >> found) ^ 1) << found) < chunks


@triton.jit
def leaf_row(
    head: Scalar, chunk: Scalar, padded: Scalar, levels: Scalar, SIDE: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """The row at which a chunk's queries or keys enter the tree, and a mask that is false if they never do."""
    level, needed = next_level(chunk, 0, padded // CHUNK, levels, SIDE)
    return level_row(head, chunk, level, padded, levels, CHUNK), tl.full([CHUNK], 1, tl.int1) & needed


@triton.jit
def token_row(head: Scalar, token: Scalar, length: Scalar, heads: Scalar) -> Scalar:
    """The row of a ``[B, T, heads, D]`` tensor, for ``head = b * heads + h``."""
    return (head // heads * length + token) * heads + head % heads
