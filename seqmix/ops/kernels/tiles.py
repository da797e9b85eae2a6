"""Moving tiles to and from memory, and keeping them inside float16's range.

Kernels see every tensor as a contiguous matrix of ``WIDTH`` columns. In a ``[B, T, H, D]`` tensor, the row of
a token and head is ``(b * T + t) * H + h`` and the same head's next token lies ``H`` rows further on. Row
numbers are int64, so tensors may hold more than 2^31 elements.
"""

from typing import TypeAlias

import triton
import triton.language as tl

# Names for what a kernel's arguments hold. To Triton they are all tensors.
Pointer: TypeAlias = tl.tensor
TmaDescriptor: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def program(count: Scalar) -> tl.tuple:
    """Split this program's number in two: which of ``count`` it is, and (as int64) of which set."""
    return tl.program_id(0) % count, (tl.program_id(0) // count).to(tl.int64)


@triton.jit
def cells(corner: Pointer, stride: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """The addresses of a tile whose rows lie ``stride`` elements apart."""
    return corner + (tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def block(base: Pointer, index: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """The addresses of one of a run of whole tiles."""
    return cells(base + index * (ROWS * COLUMNS), COLUMNS, ROWS, COLUMNS)


@triton.jit
def load_rows(
    base: Pointer,
    row: Scalar,
    row_stride: Scalar,
    live: Tile,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr = 0,
    PAST_L1: tl.constexpr = False,
) -> Tile:
    """The first ``COLUMNS`` (by default all) of rows ``row, row + row_stride, ...``, 0 where not ``live``."""
    addresses = cells(base + row * WIDTH, row_stride * WIDTH, live.shape[0], COLUMNS if COLUMNS else WIDTH)
    return tl.load(addresses, live[:, None], 0.0, cache_modifier=".cg" if PAST_L1 else "")


@triton.jit
def _strided_corner(x: tl.tuple, row: Scalar, heads: Scalar, WIDTH: tl.constexpr) -> Pointer:
    return x.data + (row // heads * x.stride + row % heads * WIDTH)


@triton.jit
def load_strided(x: tl.tuple, row: Scalar, heads: Scalar, live: Tile, WIDTH: tl.constexpr) -> Tile:
    """``load_rows`` for one head of a ``Strided``, from the row that it would have if it were contiguous."""
    addresses = cells(_strided_corner(x, row, heads, WIDTH), x.stride, live.shape[0], WIDTH)
    return tl.load(addresses, live[:, None], 0.0)


@triton.jit
def store_rows(
    base: Pointer, row: Scalar, row_stride: Scalar, live: Tile, WIDTH: tl.constexpr, x: Tile
) -> None:
    tl.store(cells(base + row * WIDTH, row_stride * WIDTH, x.shape[0], x.shape[1]), x, live[:, None])


@triton.jit
def load_scalars(base: Pointer, row: Scalar, row_stride: Scalar, live: Tile) -> Tile:
    """``load_rows`` for a tensor with one number per token and head."""
    return tl.load(base + row + tl.arange(0, live.shape[0]) * row_stride, live, 0.0)


@triton.jit
def store_scalars(base: Pointer, row: Scalar, row_stride: Scalar, live: Tile, x: Tile) -> None:
    tl.store(base + row + tl.arange(0, live.shape[0]) * row_stride, x, live)


@triton.jit
def load_tokens(source: TmaDescriptor, place: tl.tuple, column: Scalar) -> Tile:
    """A tile from a ``tma_tokens`` descriptor at ``to_ragged_indices``, with zeros past the run's end."""
    tile = source.load([place[0], place[1], place[2], column])
    return tile.reshape(tile.shape[2], tile.shape[3])


@triton.jit
def store_tokens(target: TmaDescriptor, place: tl.tuple, column: Scalar, x: Tile) -> None:
    target.store(
        [place[0], place[1], place[2], column], x.to(target.dtype).reshape(1, 1, x.shape[0], x.shape[1])
    )


@triton.jit
def _prefetch(base: Pointer, corner: Pointer, stride: Scalar, live: Tile, WIDTH: tl.constexpr) -> None:
    """Start a tile's live rows on their way to the L2 cache.

    A long kernel loads each tile just before it needs it, and would otherwise wait out memory's latency for
    one tile after another.
    """
    if COMPILED:
        LINE: tl.constexpr = min(WIDTH, 1024 // base.dtype.element_ty.primitive_bitwidth)
        lines = cells(corner, stride, live.shape[0], 1) + tl.arange(0, WIDTH // LINE) * LINE
        instruction: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(
            instruction, "=r,l", [tl.where(live[:, None], lines, base)], tl.int32, False, 1
        )


@triton.jit
def prefetch_rows(
    base: Pointer, row: Scalar, row_stride: Scalar, live: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr = 0
) -> None:
    _prefetch(base, base + row * WIDTH, row_stride * WIDTH, live, COLUMNS if COLUMNS else WIDTH)


@triton.jit
def prefetch_strided(x: tl.tuple, row: Scalar, heads: Scalar, live: Tile, WIDTH: tl.constexpr) -> None:
    _prefetch(x.data, _strided_corner(x, row, heads, WIDTH), x.stride, live, WIDTH)


@triton.jit
def prefetch_block(base: Pointer, index: Scalar, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    prefetch_rows(base, index * ROWS, 1, tl.full([ROWS], 1, tl.int1), COLUMNS)


@triton.jit
def in_registers(x: Tile) -> Tile:
    """``x`` itself. Triton leaves a loaded left operand in shared memory, and a computed one in registers."""
    return tl.where(x == x, x, float("nan")).to(x.dtype)


@triton.jit
def lag(SIZE: tl.constexpr) -> Tile:
    """Row minus column: positive below the diagonal."""
    return tl.arange(0, SIZE)[:, None] - tl.arange(0, SIZE)[None, :]


@triton.jit
def strict_lower(x: Tile) -> Tile:
    return tl.where(lag(x.shape[0]) > 0, x, 0.0)


@triton.jit
def lower(x: Tile, fill: Scalar = 0.0) -> Tile:
    """``x`` on and below the diagonal.

    Masks that share ``lag`` hold it in registers from the first to the last. That pays in the delta rule,
    whose masks are close together, and spills in PaTH, which uses this one and ``identity``.
    """
    index = tl.arange(0, x.shape[0])
    return tl.where(index[:, None] >= index[None, :], x, fill)


@triton.jit
def identity(SIZE: tl.constexpr) -> Tile:
    """True on the diagonal."""
    return tl.arange(0, SIZE)[:, None] == tl.arange(0, SIZE)[None, :]


@triton.jit
def diagonal(x: Tile) -> Tile:
    return tl.sum(tl.where(identity(x.shape[0]), x, 0.0), 1)


@triton.jit
def downcast(x: Tile, DTYPE: tl.constexpr) -> Tile:
    """``x.to(DTYPE)``, two numbers at a time.

    Left to itself the compiler converts a masked or long-lived tile one number at a time, at a quarter of
    the rate, and gives each a register of its own.
    """
    if COMPILED and x.dtype == tl.float32 and DTYPE.primitive_bitwidth == 16:
        convert: tl.constexpr = (
            "cvt.rn.f16x2.f32 $0, $2, $1;" if DTYPE.is_fp16() else "cvt.rn.bf16x2.f32 $0, $2, $1;"
        )
        x = tl.inline_asm_elementwise(convert, "=r,r,r", [x], DTYPE.value, True, 2)
    return x.to(DTYPE)


@triton.jit
def power_of_two(size: Tile) -> tl.tuple:
    """The power of two in ``(size / 2, size]`` and its reciprocal. Scaling by either rounds nothing."""
    exponent = tl.maximum(size, 2.0**-100).to(tl.int32, bitcast=True) & (0xFF << 23)
    return exponent.to(tl.float32, bitcast=True), ((254 << 23) - exponent).to(tl.float32, bitcast=True)


@triton.jit
def product(a: Tile, b: Tile, total: Tile, PRECISION: tl.constexpr) -> Tile:
    """``total + a b`` in the format of ``b``, for an ``a`` of any size. ``total`` may be None."""
    if b.dtype == tl.float16:
        a = a.to(tl.float32)
        # Each row is taken to the top of float16's range, which leaves the most room for its small entries.
        size, shrink = power_of_two(tl.max(tl.abs(a), 1) * 2.0**-14)
        result = tl.dot(downcast(a * shrink[:, None], tl.float16), b) * size[:, None]
        if total is not None:
            result += total
    else:
        result = tl.dot(a.to(b.dtype), b, total, PRECISION)
    return result
