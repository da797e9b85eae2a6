"""Finding a row's tokens in a cache. The counts are those of ``Feed``, and the tensors those of memory.py.

Every slot is taken modulo its ring's size, so a graph that is replayed too often stays in bounds.
"""

import functools

import triton
import triton.language as tl

from seqmix.ops.decode import memory
from seqmix.ops.kernels import launch
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile

FOLD = tl.constexpr(memory.FOLD)

# A decode kernel is also compiled once whatever the sizes of the call and the cache.
kernel = functools.partial(
    launch.kernel, more_sizes=("rows", "tokens", "group", "slots", "tail_slots", "window")
)


@triton.jit
def length_of(marks: Pointer, row: Scalar) -> Scalar:
    return tl.load(marks + 2 * row)


@triton.jit
def settled_of(marks: Pointer, row: Scalar) -> Scalar:
    return tl.load(marks + 2 * row + 1)


@triton.jit
def boundary_of(marks: Pointer, row: Scalar) -> Scalar:
    return settled_of(marks, row) // FOLD * FOLD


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


@triton.jit
def share(first: Scalar, stop: Scalar, part: Scalar, parts: Scalar, STEP: tl.constexpr) -> tl.tuple:
    """One of ``parts`` even shares of the aligned tiles that hold positions from ``first`` to ``stop``."""
    begin = tl.maximum(first, 0) // STEP * STEP
    size = tl.cdiv(tl.maximum(stop - begin, 0), parts * STEP) * STEP
    return begin + part * size, tl.minimum(begin + (part + 1) * size, stop)
