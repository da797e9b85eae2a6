"""Multiplying by one of the tree's ``[K, K]`` products, and making one.

Past 128 channels a product would fill the shared memory or the registers, so it is taken in slices.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, cells, identity, product

WHOLE = tl.constexpr(128)  # the most channels of a product that is taken whole
SLICE = tl.constexpr(32)


@triton.jit
def _columns(x: Tile, start: Scalar) -> Tile:
    """``x[:, start : start + SLICE]``."""
    COUNT: tl.constexpr = x.shape[1] // SLICE
    is_chosen = tl.arange(0, COUNT)[None, :, None] == start // SLICE
    return tl.sum(tl.where(is_chosen, x.reshape(x.shape[0], COUNT, SLICE).to(tl.float32), 0.0), 1).to(x.dtype)


@triton.jit
def _add_product(a: Tile, b: Tile, total: Tile, PRECISION: tl.constexpr) -> Tile:
    if a.dtype == tl.float32:
        return product(a, b, total, PRECISION)
    else:
        return tl.dot(a, b.to(a.dtype), total, PRECISION)


@triton.jit
def times(x: Tile, p: Pointer, total: Tile, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr) -> Tile:
    """``total + x P`` or ``total + x P'``. ``total`` may be None, and a float32 ``x`` may have any size."""
    K: tl.constexpr = x.shape[1]
    if K <= WHOLE:
        whole = tl.load(cells(p, K, K, K))
        result = _add_product(x, tl.trans(whole) if TRANSPOSED else whole, total, PRECISION)
    else:
        result = tl.zeros(x.shape, tl.float32) if total is None else total
        for start in tl.range(0, K, SLICE, num_stages=1 if p.dtype.element_ty == tl.float32 else 2):
            if TRANSPOSED:
                rows = tl.trans(tl.load(cells(p + start, K, K, SLICE)))
            else:
                rows = tl.load(cells(p + start * K, K, SLICE, K))
            result = _add_product(_columns(x, start), rows, result, PRECISION)
    return result


@triton.jit
def store_product(p: Pointer, a: Tile, b: Tile, PRECISION: tl.constexpr) -> None:
    """``P = I + a' b``."""
    K: tl.constexpr = a.shape[1]
    if K <= WHOLE:
        tl.store(cells(p, K, K, K), tl.dot(tl.trans(a), b, None, PRECISION) + tl.where(identity(K), 1.0, 0.0))
    else:
        for start in range(0, K, SLICE):
            ones = tl.where(start + tl.arange(0, SLICE)[:, None] == tl.arange(0, K)[None, :], 1.0, 0.0)
            rows = tl.dot(tl.trans(_columns(a, start)), b, ones, PRECISION)
            tl.store(cells(p + start * K, K, SLICE, K), rows)
