"""Sums of log decays between two tokens, shared by PaTH-FoX and the gated delta rule.

    g_{j+1} + ... + g_i = G_i - G_j,    G the running sum

In float32 one large gate would spoil that difference for all its neighbours, and ``-inf`` would give NaN. So
gates are floored at a value that outweighs any usable logit, and ``G`` is kept in float64.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.tiles import LOG2_E, Tile

_FLOOR = tl.constexpr(-(2.0**16))


@triton.jit
def gate_cumsum(g: Tile) -> Tile:
    """``G``, in float64 and in base 2."""
    return tl.cumsum((tl.where(g < _FLOOR, _FLOOR, g) * LOG2_E).to(tl.float64), 0)
