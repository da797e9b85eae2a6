"""Where a row's frozen keys end, and how split-KV shares them among programs."""

import triton
import triton.language as tl

from seqmix.ops.attn import kv_cache
from seqmix.ops.kernels.decode import committed_of
from seqmix.ops.kernels.tiles import Pointer, Scalar

FOLD = tl.constexpr(kv_cache.FOLD)


@triton.jit
def boundary_of(seqlens: Pointer, row: Scalar) -> Scalar:
    return committed_of(seqlens, row) // FOLD * FOLD


@triton.jit
def split_range(
    first: Scalar, stop: Scalar, part: Scalar, num_splits: Scalar, LOOP_TILE: tl.constexpr
) -> tl.tuple:
    """One of ``num_splits`` even shares of the aligned tiles that hold positions ``first`` to ``stop``."""
    begin = tl.maximum(first, 0) // LOOP_TILE * LOOP_TILE
    size = tl.cdiv(tl.maximum(stop - begin, 0), num_splits * LOOP_TILE) * LOOP_TILE
    return begin + part * size, tl.minimum(begin + (part + 1) * size, stop)
