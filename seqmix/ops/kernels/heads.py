"""What the convolution and the norm share: SiLU, and tiles that hold whole heads of any size."""

import triton
import triton.language as tl

from seqmix.ops.kernels.configs import LaunchConfig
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


def head_tiling(config: LaunchConfig, size: int) -> tuple[LaunchConfig, dict[str, int]]:
    """The constants of ``head_cells``. A head that is wider than the config's tile gets more warps."""
    dim = triton.next_power_of_2(size)
    warps = min(config.warps * max(dim // config.tile, 1), 16)
    return config._replace(warps=warps), {"SIZE": size, "HEADS": max(config.tile // dim, 1), "DIM": dim}
