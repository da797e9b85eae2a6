"""Finding a row's tokens in a cache. The counts are those of ``DecodeMetadata``.

Every slot is taken modulo its ring's size, so a graph that is replayed too often stays in bounds.
"""

import functools

import triton
import triton.language as tl

from seqmix.ops.kernels import launch
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile

# A decode kernel is also compiled once whatever the sizes of the call and the cache.
kernel = functools.partial(
    launch.kernel, more_sizes=("rows", "tokens", "group", "slots", "tail_slots", "window", "num_splits")
)


@functools.cache
def tile_width(channels: int) -> int:
    """As in training, no tile is narrower than 64."""
    return max(64, triton.next_power_of_2(channels))


@triton.jit
def length_of(seqlens: Pointer, row: Scalar) -> Scalar:
    return tl.load(seqlens + 2 * row)


@triton.jit
def committed_of(seqlens: Pointer, row: Scalar) -> Scalar:
    return tl.load(seqlens + 2 * row + 1)


@triton.jit
def place(head: Scalar, position: Scalar, slots: Scalar, heads: Scalar) -> Scalar:
    """Where a ring ``[B, slots, heads]``, or a call's input, has a token of ``head = b * heads + h``."""
    return (head // heads * slots + position % slots) * heads + head % heads


@triton.jit
def load_vector(base: Pointer, index: Scalar, live: Scalar, SIZE: tl.constexpr, WIDTH: tl.constexpr) -> Tile:
    """One row of ``SIZE`` channels in float32, filled with zeros to ``WIDTH``. All zeros unless ``live``."""
    channel = tl.arange(0, WIDTH)
    return tl.load(base + index * SIZE + channel, tl.where(live, channel < SIZE, False), 0.0).to(tl.float32)


@triton.jit
def store_vector(base: Pointer, index: Scalar, SIZE: tl.constexpr, x: Tile) -> None:
    channel = tl.arange(0, x.shape[0])
    tl.store(base + index * SIZE + channel, x, channel < SIZE)


@triton.jit
def load_vectors(
    base: Pointer, index: Tile, SIZE: tl.constexpr, WIDTH: tl.constexpr, live: Tile = None
) -> Tile:
    """Several rows, in the format in which they are stored."""
    channel = tl.arange(0, WIDTH)[None, :]
    mask = channel < SIZE if live is None else live[:, None] & (channel < SIZE)
    return tl.load(base + index[:, None] * SIZE + channel, mask, 0.0)


@triton.jit
def store_vectors(base: Pointer, index: Tile, live: Tile, SIZE: tl.constexpr, x: Tile) -> None:
    channel = tl.arange(0, x.shape[1])[None, :]
    tl.store(base + index[:, None] * SIZE + channel, x, live[:, None] & (channel < SIZE))


@triton.jit
def unit(x: Tile) -> Tile:
    return x * tl.rsqrt(tl.sum(x * x) + 1e-6)
