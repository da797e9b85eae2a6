"""RoPE's rotation: ``z <- gain * exp(i * position * frequency) * z`` for each pair of channels."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels import settings
from seqmix.ops.kernels.launch import kernel, launch, widen
from seqmix.ops.kernels.tiles import Pointer, Scalar

_TURN = tl.constexpr(2 * math.pi)


@kernel
def turn(
    x: Pointer,
    positions: Pointer,
    frequencies: Pointer,
    out: Pointer,
    gain: Scalar,
    count: Scalar,
    length: Scalar,
    heads: Scalar,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Every head of a tile of tokens, which share their sines. Positions repeat after ``length``."""
    token, pair = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)
    position = tl.load(positions + token % length).to(tl.float64)
    angle = position[:, None] * tl.load(frequencies + pair, pair < PAIRS, 0.0)[None, :]
    whole = tl.full([], _TURN, tl.float64)
    angle = (angle - whole * tl.floor(angle * (1 / whole) + 0.5)).to(tl.float32)
    cos, sin = gain * tl.cos(angle), gain * tl.sin(angle)

    live = (token < count)[:, None] & (pair < PAIRS)[None, :]
    for head in tl.range(heads, num_stages=STAGES):
        cells = (token[:, None] * heads + head) * SIZE + pair[None, :]
        a, b = tl.load(x + cells, live).to(tl.float32), tl.load(x + cells + PAIRS, live).to(tl.float32)
        tl.store(out + cells, a * cos - b * sin, live)
        tl.store(out + cells + PAIRS, a * sin + b * cos, live)


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, gain: float) -> Tensor:
    x, setting, pairs = widen(x), settings.ROTATION, len(frequencies)
    batch, length, heads, size = x.shape
    out = torch.empty_like(x) if 2 * pairs == size else x.clone()
    width = triton.next_power_of_2(pairs)
    tile = max(1, setting.tile // width)
    launch(
        turn,
        triton.cdiv(batch * length, tile),
        setting,
        *(x, positions.contiguous(), frequencies, out, gain, batch * length, positions.numel(), heads),
        SIZE=size,
        PAIRS=pairs,
        WIDTH=width,
        TILE=tile,
        STAGES=setting.stages,
    )
    return out
