"""What the convolution and the norm share: SiLU, and tiles that hold whole heads of any size."""

import triton
import triton.language as tl

from seqmix.ops.kernels.settings import Setting
from seqmix.ops.kernels.tiles import LOG2_E, Scalar, Tile


@triton.jit
def silu(z: Tile) -> tl.tuple:
    """``z sigmoid(z)`` and its derivative."""
    # A squared reciprocal root is two instructions, where Triton's division is five.
    root = tl.rsqrt(1 + tl.exp2(z * -LOG2_E))
    sigmoid = root * root
    y = z * sigmoid
    return y, sigmoid + y * (1 - sigmoid)


@triton.jit
def head_cells(
    first: Scalar, stop: Scalar, SIZE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """The offsets of ``HEADS`` heads from ``first`` on, and which of them lie in a head before ``stop``."""
    head, channel = first + tl.arange(0, HEADS)[:, None], tl.arange(0, DIM)[None, :]
    return head * SIZE + channel, (head < stop) & (channel < SIZE)


def head_tiling(setting: Setting, size: int) -> tuple[Setting, dict[str, int]]:
    """The constants of ``head_cells``. A head that is wider than the setting's tile gets more warps."""
    dim = triton.next_power_of_2(size)
    warps = min(setting.warps * max(dim // setting.tile, 1), 16)
    return setting._replace(warps=warps), {"SIZE": size, "HEADS": max(setting.tile // dim, 1), "DIM": dim}
