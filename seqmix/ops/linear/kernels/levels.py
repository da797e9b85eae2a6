"""Decays between the tokens of a chunk, when each channel has a gate of its own.

The sum over the channels of ``a_i k_j exp(g_{j+1} + ... + g_i)`` is a matrix product once the decay is split
at some token ``m``, with ``j < m <= i``. Every pair has one such split among the middles of the blocks of
2, 4, ... tokens, so each of those levels takes one product, of which it keeps the blocks' corners. At a level
each token has one factor: the decay from the middle to itself, or from itself to the middle.

One product serves for both ``pairs(E)`` and ``pairs(Q)``. With that factor on each token's row,

    Y = E in a block's second half, K in its first        Z = Q in the second half, K in the first

and ``Y Z'`` has ``pairs(E)`` in the corners below the diagonal and ``pairs(Q)'`` in those above it.

No factor exceeds 1, whatever the gates. Its exponent is ``spans @ g``, which adds up only the gates that it
spans, and a gate's gradient is ``spans' @ ...``, which adds up only the terms that it acts on.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.tiles import COMPILED, LOG2_E, Pointer, Scalar, Tile, load_rows

# In base 2. Any lower gate, ``-inf`` included, has the same exponential: 0.
_FLOOR = tl.constexpr(-1024.0)


@triton.constexpr_function
def level_count(chunk: int) -> int:
    return chunk.bit_length() - 1


@triton.jit
def stream_rows(
    base: Pointer, row: Scalar, row_stride: Scalar, live: Tile, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> Tile:
    """``load_rows`` past the L1 cache, which is left to the factors and to spilled registers."""
    return load_rows(base, row, row_stride, live, WIDTH, COLUMNS, PAST_L1=True)


@triton.jit
def load_gates(
    g: Pointer, row: Scalar, heads: Scalar, live: Tile, K: tl.constexpr, TILE: tl.constexpr
) -> Tile:
    """Some channels' gates, finite and in base 2."""
    gates = stream_rows(g, row, heads, live, K, TILE).to(tl.float32) * LOG2_E
    return tl.maximum(gates, _FLOOR, tl.PropagateNan.ALL)


@triton.jit
def laid_like(x: Tile, like: Tile) -> Tile:
    """``x`` in the registers' layout of the product ``like``. Triton would rearrange it for each use."""
    if COMPILED and x.dtype.primitive_bitwidth == 16:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [x, like.to(x.dtype)], x.dtype, False, 2)
    return x


@triton.jit
def multiply_add(a: Tile, b: Tile, c: Tile = None) -> Tile:
    """``a * b + c``, two numbers at a time. The compiler pairs them only now and then."""
    if COMPILED and a.dtype.primitive_bitwidth == 16:
        fma: tl.constexpr = (
            "fma.rn.f16x2 $0, $1, $2, $3;" if a.dtype.is_fp16() else "fma.rn.bf16x2 $0, $1, $2, $3;"
        )
        result = tl.inline_asm_elementwise(
            fma, "=r,r,r,r", [a, b, tl.zeros_like(a) if c is None else c], a.dtype, True, 2
        )
    else:
        result = a * b if c is None else a * b + c
    return result


@triton.jit
def keep_columns(x: Tile, first: Tile, stop: Tile, like: Tile) -> Tile:
    """``x`` in each row's columns from ``first`` up to ``stop``, and 0 elsewhere.

    Left to itself the compiler takes four times the instructions, and lays a tile that no product has made
    out badly. So this goes two numbers at a time, in the registers' layout of ``like``.
    """
    column = tl.arange(0, x.shape[1])[None, :]
    if COMPILED and x.dtype.primitive_bitwidth == 16:
        select: tl.constexpr = (
            "{.reg .b32 a, b; set.ge.u32.f16x2 a, $2, $3; set.lt.u32.f16x2 b, $2, $4;"
            "lop3.b32 $0, $1, a, b, 0x80;}"
        )
        # Small integers compare as the float16 numbers with the same bits do.
        operands = [x, column.to(tl.int16), first.to(tl.int16), stop.to(tl.int16), like]
        kept = tl.inline_asm_elementwise(select, "=r,r,r,r,r,r", operands, x.dtype, False, 2)
    else:
        kept = tl.where((first <= column) & (column < stop), x, 0.0)
    return kept


@triton.jit
def by_half(token: Tile, level: Scalar, early: Tile, late: Tile) -> Tile:
    """``early`` for a token in the first half of its block of ``2 << level``, and otherwise ``late``."""
    if COMPILED and late.dtype.primitive_bitwidth == 16:
        select: tl.constexpr = (
            "{.reg .b32 a, zero; mov.b32 zero, 0; and.b32 a, $1, $2; set.ne.u32.f16x2 a, a, zero;"
            "lop3.b32 $0, a, $3, $4, 0xCA;}"
        )
        operands = [token.to(tl.int16), (1 << level).to(tl.int16), late, early]
        chosen = tl.inline_asm_elementwise(select, "=r,r,r,r,r", operands, late.dtype, True, 2)
    else:
        chosen = tl.where((token >> level) & 1 == 1, late, early)
    return chosen


@triton.jit
def spans(level: Scalar, like: Tile) -> Tile:
    """1 at ``[i, t]`` if gate ``t`` lies between token ``i`` and the middle of its block."""
    return spans_to(((tl.arange(0, like.shape[0])[:, None] >> level) | 1) << level, like)


@triton.jit
def spans_to(middle: Tile, like: Tile) -> Tile:
    """The same for any ``middle``, such as an end of the chunk. ``like`` is a square tile of this dtype."""
    after = tl.arange(1, like.shape[0] + 1)[:, None]
    ones = tl.full(like.shape, 1.0, tl.float32).to(like.dtype)
    return keep_columns(ones, tl.minimum(after, middle), tl.maximum(after, middle), like)


@triton.jit
def corners(x: Tile, level: Scalar) -> Tile:
    """``x`` where two tokens lie in opposite halves of one block, and 0 elsewhere."""
    first = ((tl.arange(0, x.shape[0])[:, None] >> level) ^ 1) << level
    return keep_columns(x, first, first + (1 << level), x)


@triton.jit
def on_diagonal(x: Tile) -> Tile:
    token = tl.arange(0, x.shape[0])[:, None]
    return keep_columns(x, token, token + 1, x)
