"""A step of the short convolution.

y_t = silu(weight[-1] x_t + weight[-2] x_{t-1} + ...),    earlier inputs coming from a ring
"""

import torch
import triton.language as tl
from torch import Tensor

from seqmix.ops.backends import on_device
from seqmix.ops.conv.kernels.configs import DECODE
from seqmix.ops.kernels.decode import kernel, length_of, load_vector, place, store_vector, tile_width, unit
from seqmix.ops.kernels.launch import launch
from seqmix.ops.kernels.tiles import Pointer, Scalar
from seqmix.ops.state import CacheSeqlens


@kernel
def conv_decode(
    seqlens: tl.tuple,
    ring: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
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
    length, new_length = length_of(seqlens.before, head // heads), length_of(seqlens.after, head // heads)
    channel = tl.arange(0, WIDTH)
    taps = weight + (head % heads * SIZE + channel) * TAPS
    for token in range(tokens):
        y = tl.zeros([WIDTH], tl.float32)
        if bias is not None:
            y += tl.load(bias + head % heads * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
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
    seqlens: CacheSeqlens, ring: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, unit_length: bool
) -> Tensor:
    batch, tokens, heads, size = x.shape
    out = x.new_empty(x.shape, dtype=torch.float32 if unit_length else x.dtype)
    bias = None if bias is None else bias.contiguous()
    with on_device(x.device):
        launch(
            conv_decode,
            batch * heads,
            DECODE,
            *(seqlens, ring, x.contiguous(), weight.contiguous(), bias, out, tokens, heads, ring.shape[1]),
            UNIT=unit_length,
            TAPS=weight.shape[-1],
            SIZE=size,
            WIDTH=tile_width(size),
        )
    return out
