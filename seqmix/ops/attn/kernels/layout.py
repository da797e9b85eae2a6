"""Where the tree over a row's chunks keeps its levels.

Level ``l`` joins halves of ``2^l`` chunks into nodes. Bit ``l`` of a chunk's number says which half it is in:
in a right half its queries take part, in a left half its keys. So a level holds about half of the queries
and half of the keys, node after node, and a query and a key of one node meet at the node's midpoint.

The row is padded with zeros to an even number of chunks; ``padded`` is that length.

Plain attention carries nothing, so its tree has no products, and all its levels share one copy of the row.
"""

import functools
import operator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels.configs import PathConfigs, attention_formats, path_configs
from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import Formats, LaunchConfig
from seqmix.ops.kernels.launch import Strided, launch
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile

_PADDING = 128

# The row max of a query that sees no key, as padding does. It is finite, so differences of them are too.
NO_MAX = tl.constexpr(-1e30)

QUERIES = tl.constexpr(1)
KEYS = tl.constexpr(0)


class Sizes(NamedTuple):
    """The run-time sizes that the kernels take, in this order."""

    length: int
    padded: int
    levels: int
    heads: int  # key heads
    group: int  # query heads for each


class Plan(NamedTuple):
    """How one call is laid out and launched."""

    batch: int
    sizes: Sizes
    formats: Formats
    configs: PathConfigs

    @property
    def chunks(self) -> int:
        return self.sizes.padded // self.formats.chunk

    @property
    def key_heads(self) -> int:
        """In the whole batch."""
        return self.batch * self.sizes.heads

    @property
    def query_heads(self) -> int:
        return self.key_heads * self.sizes.group

    @property
    def tree_rows(self) -> int:
        """The rows that one head's queries or keys take: ``_level_start`` of the top level, and a half."""
        top, padded = self.sizes.levels - 1, self.sizes.padded
        half = self.formats.chunk << top
        return (top * padded + max(half - (padded & -padded), 0)) // 2 + half

    def launch(
        self, function: Any, programs: int, config: LaunchConfig, *arguments: Any, **constants: Any
    ) -> None:
        """TF32 drops low bits, which would shorten every reflection. Only attention may ask for it."""
        precision = "tf32x3" if self.formats.bounded == torch.float32 else self.formats.precision
        constants = {
            "K": self.formats.key_size,
            "CHUNK": self.formats.chunk,
            "PRECISION": precision,
            **constants,
        }
        launch(function, programs, config, *arguments, **constants)


class Inputs(NamedTuple):
    """What the chunk kernels read."""

    q: Strided
    k: Strided
    first: Tensor | None  # [padded] each token's first visible key, under packing or a window


class Tree(NamedTuple):
    """Every level of the tree. The same layout holds its gradients."""

    queries: Tensor  # [B * HQ, tree_rows, K] carried back to the midpoint
    keys: Tensor  # [B * H, tree_rows, K] carried forward to it
    products: Tensor | None  # [B * H, 2 * chunks, K, K] of the reflections in each half that is crossed


class Diagonal(NamedTuple):
    """Each query's softmax over the keys of its own chunk, not yet divided by its row sum."""

    weights: Tensor  # [B * HQ, padded, chunk] in the dtype of v
    row_max: Tensor  # [B * HQ, padded] the logit, in base 2, that has weight 1
    row_sum: Tensor  # [B * HQ, padded]
    slopes: Tensor | None = None  # like weights: the soft cap's, at each logit


def new_tree(like: Tensor, plan: Plan, *, reflects: bool, is_capped: bool) -> tuple[Tree, Diagonal]:
    """``like`` has the dtype of v."""
    formats, padded, size = plan.formats, plan.sizes.padded, plan.formats.key_size
    rows = plan.tree_rows if reflects else padded
    new = functools.partial(like.new_empty, dtype=formats.bounded)
    products = new(plan.key_heads, 2 * plan.chunks, size, size) if reflects else None
    weights = like.new_empty(plan.query_heads, padded, formats.chunk)
    row_max, row_sum = (like.new_empty(plan.query_heads, padded, dtype=torch.float32) for _ in range(2))
    return (
        Tree(new(plan.query_heads, rows, size), new(plan.key_heads, rows, size), products),
        Diagonal(weights, row_max, row_sum, torch.empty_like(weights) if is_capped else None),
    )


def padded_length(length: int) -> int:
    return (length + _PADDING - 1) // _PADDING * _PADDING


def plan_for(q: Tensor, k: Tensor, v: Tensor) -> Plan:
    gpu = configs.gpu_of(q.device)
    formats = attention_formats(gpu, q.dtype, k.shape[-1], v.shape[-1])
    batch, length, heads, _ = k.shape
    padded = operator.index(padded_length(length))
    sizes = Sizes(length, padded, (padded // formats.chunk - 1).bit_length(), heads, q.shape[2] // heads)
    return Plan(batch, sizes, formats, path_configs(gpu, formats))


@triton.jit
def _level_start(level: Scalar, padded: Scalar, CHUNK: tl.constexpr) -> Scalar:
    """A level takes half of the row. Where its halves do not divide the row, it has room to round up."""
    return level * (padded // 2) + tl.maximum((CHUNK << level) - (padded & -padded), 0) // 2


@triton.jit
def level_row(
    head: Scalar, chunk: Scalar, level: Scalar, padded: Scalar, levels: Scalar, CHUNK: tl.constexpr
) -> Scalar:
    """The row at which ``level`` keeps ``chunk``."""
    head_rows = _level_start(levels - 1, padded, CHUNK) + (CHUNK << (levels - 1))
    slot = (chunk >> (level + 1) << level) + (chunk & ((1 << level) - 1))
    return head * head_rows + (_level_start(level, padded, CHUNK) + slot * CHUNK)


@triton.jit
def tree_row(
    tree: tl.tuple,
    head: Scalar,
    chunk: Scalar,
    level: Scalar,
    padded: Scalar,
    levels: Scalar,
    CHUNK: tl.constexpr,
) -> Scalar:
    """``level_row`` for a kernel that also serves plain attention."""
    if tree.products is None:
        return head * padded + chunk * CHUNK
    else:
        return level_row(head, chunk, level, padded, levels, CHUNK)


@triton.jit
def product_at(
    products: Pointer, head: Scalar, half: Scalar, level: Scalar, chunks: Scalar, K: tl.constexpr
) -> Pointer:
    """Where the product of the ``half``-th run of ``2^level`` chunks is kept."""
    return products + ((head + 1) * (2 * chunks) + (half - ((2 * chunks) >> level))) * (K * K)


@triton.jit
def next_level(chunk: Scalar, level: Scalar, chunks: Scalar, levels: Scalar, SIDE: tl.constexpr) -> tl.tuple:
    """The lowest level from ``level`` up that needs this chunk's queries or keys, and whether any does."""
    bits = ((chunk if SIDE == QUERIES else ~chunk) | (-1 << levels)) & (-1 << level)
    found = ((bits & -bits).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127
    return found, (((chunk >> found) ^ 1) << found) < chunks


@triton.jit
def leaf_row(
    head: Scalar, chunk: Scalar, padded: Scalar, levels: Scalar, SIDE: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """The row at which a chunk's queries or keys enter the tree, and a mask, false if they never do."""
    level, needed = next_level(chunk, 0, padded // CHUNK, levels, SIDE)
    return level_row(head, chunk, level, padded, levels, CHUNK), tl.full([CHUNK], 1, tl.int1) & needed


@triton.jit
def leaf_place(
    head: Scalar, chunk: Scalar, padded: Scalar, levels: Scalar, SIDE: tl.constexpr, CHUNK: tl.constexpr
) -> Scalar:
    """``leaf_row`` for a descriptor: beyond its end, where it loads zeros, if they never enter."""
    level, needed = next_level(chunk, 0, padded // CHUNK, levels, SIDE)
    return tl.where(needed, level_row(head, chunk, level, padded, levels, CHUNK), 2**31 - 1 - CHUNK)


@triton.jit
def real_tokens(first: Pointer, start: Scalar, length: Scalar, COUNT: tl.constexpr) -> Tile:
    """Which of the tokens from ``start`` are not padding."""
    token = start + tl.arange(0, COUNT)
    real = token < length
    if first is not None:
        real &= tl.load(first + token, real, 0) <= token
    return real


@triton.jit
def token_row(head: Scalar, token: Scalar, length: Scalar, heads: Scalar) -> Scalar:
    """The row of a ``[B, T, heads, D]`` tensor, for ``head = b * heads + h``."""
    return (head // heads * length + token) * heads + head % heads
