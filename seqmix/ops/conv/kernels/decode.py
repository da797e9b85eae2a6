"""A step of the short convolution.

y_t = silu(weight[-1] x_t + weight[-2] x_{t-1} + ...),    earlier inputs coming from a ring
"""

from collections.abc import Sequence

import triton.language as tl
from torch import Tensor

from seqmix.ops.backends import on_device
from seqmix.ops.conv.arguments import Operand
from seqmix.ops.conv.kernels.configs import DECODE
from seqmix.ops.conv.kernels.operands import locate, pick, prepared, tile_count
from seqmix.ops.kernels.decode import kernel, length_of, tile_width, unit
from seqmix.ops.kernels.launch import launch
from seqmix.ops.kernels.tiles import Scalar, program
from seqmix.ops.state import CacheSeqlens


@kernel
def conv_decode(
    xs: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    seqlens: tl.tuple,
    rings: tl.tuple,
    outs: tl.tuple,
    tokens: Scalar,
    count: Scalar,
    parts: Scalar,
    slots: Scalar,
    UNIT: tl.constexpr,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """``SIZE`` channels of one row, which has ``parts`` of them in all its operands."""
    tile, row = program(parts)
    which, tile, _ = locate(tile, sizes, SIZE)
    size, stride = pick(sizes, which), pick(strides, which)
    channel = tile * SIZE + tl.arange(0, WIDTH)
    live = (tl.arange(0, WIDTH) < SIZE) & (channel < size)
    x = pick(xs, which) + row * tokens * stride + channel
    ring = pick(rings, which) + row * slots * size + channel
    taps = pick(weights, which) + channel * TAPS
    length, new_length = length_of(seqlens.before, row), length_of(seqlens.after, row)
    for token in range(count):
        y = tl.zeros([WIDTH], tl.float32)
        if biases is not None:
            y += tl.load(pick(biases, which) + channel, live, 0.0).to(tl.float32)
        for lag in tl.static_range(TAPS):
            earlier = tl.cast(token - lag, tl.int64)
            is_kept = (earlier < 0) & (length + earlier >= 0)
            slot = ((length + token - lag) % slots).to(tl.int64)
            source = tl.load(x + earlier * stride, tl.where(earlier >= 0, live, False), 0.0).to(tl.float32)
            source += tl.load(ring + slot * size, tl.where(is_kept, live, False), 0.0).to(tl.float32)
            y += source * tl.load(taps + (TAPS - 1 - lag), live, 0.0).to(tl.float32)
        y *= tl.sigmoid(y)
        if UNIT:
            y = unit(y)
        tl.store(pick(outs, which) + (row * tokens + token) * size + channel, y, live)

    tl.debug_barrier()  # The ring is read to the end before any of it is overwritten.
    for position in range(tl.maximum(length, new_length - slots), new_length):
        latest = tl.load(x + tl.cast(position - length, tl.int64) * stride, live)
        tl.store(ring + tl.cast(position % slots, tl.int64) * size, latest, live)


def convolution_step(
    seqlens: CacheSeqlens,
    rings: tuple[Tensor, ...],
    operands: Sequence[Operand],
    outs: tuple[Tensor, ...],
    count: int,
    unit_length: bool,
) -> None:
    """Write the first ``count`` tokens of the contiguous ``outs``, and add the call's tokens to the rings."""
    given, (batch, tokens, _, head_size) = prepared(operands), outs[0].shape
    size = head_size if unit_length else DECODE.tile
    parts = tile_count(given.sizes, size)
    with on_device(outs[0].device):
        launch(
            conv_decode,
            batch * parts,
            DECODE,
            *(*given, seqlens, rings, outs, tokens, count, parts, rings[0].shape[1]),
            UNIT=unit_length,
            TAPS=given.weights[0].shape[-1],
            SIZE=size,
            WIDTH=tile_width(size),
        )
