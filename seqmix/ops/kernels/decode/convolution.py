"""A step of the short convolution.

y_t = silu(weight[-1] x_t + weight[-2] x_{t-1} + ...),    earlier inputs coming from a ring
"""

import torch
import triton.language as tl
from torch import Tensor

from seqmix.ops.decode.feed import Progress
from seqmix.ops.decode.memory import ConvolutionMemory
from seqmix.ops.kernels.decode import settings
from seqmix.ops.kernels.decode.layout import kernel, length_of, load_vector, place, store_vector, unit
from seqmix.ops.kernels.launch import launch, on_device
from seqmix.ops.kernels.tiles import Pointer, Scalar


@kernel
def convolve(
    progress: tl.tuple,
    ring: Pointer,
    x: Pointer,
    weight: Pointer,
    out: Pointer,
    tokens: Scalar,
    heads: Scalar,
    slots: Scalar,
    UNIT: tl.constexpr,
    TAPS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One head of one row."""
    head = tl.program_id(0).to(tl.int64)
    length, new_length = length_of(progress.before, head // heads), length_of(progress.after, head // heads)
    channel = tl.arange(0, WIDTH)
    taps = weight + (head % heads * SIZE + channel) * TAPS
    for token in range(tokens):
        y = tl.zeros([WIDTH], tl.float32)
        for lag in tl.static_range(TAPS):
            earlier = token - lag
            is_kept = (earlier < 0) & (length + earlier >= 0)
            source = load_vector(x, place(head, earlier, tokens, heads), earlier >= 0, SIZE, WIDTH)
            source += load_vector(ring, place(head, length + earlier, slots, heads), is_kept, SIZE, WIDTH)
            y += source * tl.load(taps + (TAPS - 1 - lag), channel < SIZE, 0.0).to(tl.float32)
        y *= tl.sigmoid(y)
        if UNIT:
            y = unit(y)
        store_vector(out, place(head, token, tokens, heads), SIZE, y)

    tl.debug_barrier()  # The ring is read to the end before any of it is overwritten.
    for position in range(tl.maximum(length, new_length - slots), new_length):
        latest = load_vector(x, place(head, position - length, tokens, heads), True, SIZE, WIDTH)
        store_vector(ring, place(head, position, slots, heads), SIZE, latest)


def convolution_step(
    progress: Progress, memory: ConvolutionMemory, x: Tensor, weight: Tensor, unit_length: bool
) -> Tensor:
    batch, tokens, heads, size = x.shape
    out = x.new_empty(x.shape, dtype=torch.float32 if unit_length else x.dtype)
    with on_device(x.device):
        launch(
            convolve,
            batch * heads,
            settings.decode_settings(x).rows,
            *(progress, memory.x, x.contiguous(), weight.contiguous(), out, tokens, heads, memory.x.shape[1]),
            UNIT=unit_length,
            TAPS=weight.shape[-1],
            SIZE=size,
            WIDTH=settings.tile_width(size),
        )
    return out
