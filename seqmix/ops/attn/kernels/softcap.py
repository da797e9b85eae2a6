"""The soft cap on a logit, ``c tanh(z / c)``. In base 2 it is the same with ``c log2(e)`` for ``c``.

The training kernels hold ``t = tanh(z / c)`` where they would hold a product, and the cap for its factor. The
cap's slope is ``1 - t^2``.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.tiles import COMPILED, LOG2_E, Scalar, Tile


@triton.jit
def split_factor(factor: Tile, softcap: Scalar) -> tl.tuple:
    """The factors inside and outside the tanh. With no cap there is only the second."""
    if softcap is None:
        return 1.0, factor
    else:
        cap = tl.full([], LOG2_E, tl.float32) * softcap
        return factor / cap, cap


@triton.jit
def capped(logits: Tile, softcap: Scalar) -> Tile:
    """For decoding, whose logits are in natural units."""
    if softcap is not None:
        logits = softcap * tanh(logits / softcap, tl.float32)
    return logits


@triton.jit
def tanh(x: Tile, DTYPE: tl.constexpr) -> Tile:
    """As exact as input of ``DTYPE`` needs. For 16 bits it is one instruction."""
    if COMPILED and DTYPE.primitive_bitwidth == 16:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        # Near 0 the quotient would lose digits, and the series takes over.
        near, decay = tl.clamp(x, -0.3, 0.3), tl.exp2(tl.abs(x) * (-2 * LOG2_E))
        square = near * near
        series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        return tl.where(near == x, near * series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))
