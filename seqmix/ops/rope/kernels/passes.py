"""RoPE's rotation of each pair of channels, ``z``. With ``r = gain * exp(i * position * frequency)``:

    y = r z (1 + stream)        dz = conj(r) dy conj(1 + stream)        d_stream = conj(r) dy conj(z)

So the backward is the same kernel on ``dy``, with the positions negated.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.launch import kernel, launch, pad_aligned
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile
from seqmix.ops.rope.arguments import RopeInputs, RopeOptions
from seqmix.ops.rope.kernels import configs

_TURN = tl.constexpr(2 * math.pi)


@triton.jit
def _load_pairs(x: Pointer, cells: Tile, live: Tile, PAIRS: tl.constexpr) -> tl.tuple:
    return tl.load(x + cells, live).to(tl.float32), tl.load(x + cells + PAIRS, live).to(tl.float32)


@triton.jit
def _store_pairs(x: Pointer, cells: Tile, live: Tile, z: tl.tuple, PAIRS: tl.constexpr) -> None:
    tl.store(x + cells, z[0], live)
    tl.store(x + cells + PAIRS, z[1], live)


@triton.jit
def _multiply(z: tl.tuple, real: Tile, imaginary: Tile) -> tl.tuple:
    return z[0] * real - z[1] * imaginary, z[0] * imaginary + z[1] * real


@kernel
def rope_rotate(
    x: Pointer,
    positions: Pointer,
    frequencies: Pointer,
    stream: Pointer,
    source: Pointer,
    out: Pointer,
    d_stream: Pointer,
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
    """Every head of a tile of tokens, which share their sines. Positions repeat after ``length``.

    ``source`` is the forward's input, given only in a backward with a stream.
    """
    token, pair = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)
    position = tl.load(positions + token % length).to(tl.float64)
    angle = position[:, None] * tl.load(frequencies + pair, pair < PAIRS, 0.0)[None, :]
    whole = tl.full([], _TURN, tl.float64)
    angle = (angle - whole * tl.floor(angle * (1 / whole) + 0.5)).to(tl.float32)
    cos, sin = gain * tl.cos(angle), gain * tl.sin(angle)

    live = (token < count)[:, None] & (pair < PAIRS)[None, :]
    for head in tl.range(heads, num_stages=STAGES):
        row = token[:, None] * heads + head
        cells, stream_cells = row * SIZE + pair[None, :], row * (2 * PAIRS) + pair[None, :]
        z = _multiply(_load_pairs(x, cells, live, PAIRS), cos, sin)
        if source is not None:
            a, b = _load_pairs(source, cells, live, PAIRS)
            _store_pairs(d_stream, stream_cells, live, _multiply(z, a, -b), PAIRS)
        if stream is not None:
            real, imaginary = _load_pairs(stream, stream_cells, live, PAIRS)
            z = _multiply(z, 1 + real, imaginary if source is None else -imaginary)
        _store_pairs(out, cells, live, z, PAIRS)


def rotate(inputs: RopeInputs, options: RopeOptions, *, source: Tensor | None = None) -> list[Tensor]:
    """The turned ``x``; and, given the ``source``, the stream's gradient."""
    (x, positions, frequencies, stream), gain = inputs, options.gain
    x, config, pairs = pad_aligned(x), configs.rotation(x.device), len(frequencies)
    stream, source = (given if given is None else pad_aligned(given) for given in (stream, source))
    batch, length, heads, size = x.shape
    out = torch.empty_like(x) if 2 * pairs == size else x.clone()
    d_stream = None if stream is None or source is None else torch.empty_like(stream)
    width = triton.next_power_of_2(pairs)
    tile = max(1, config.tile // width)
    launch(
        rope_rotate,
        triton.cdiv(batch * length, tile),
        config,
        *(x, positions.contiguous(), frequencies, stream, source, out, d_stream),
        *(gain, batch * length, positions.numel(), heads),
        SIZE=size,
        PAIRS=pairs,
        WIDTH=width,
        TILE=tile,
        STAGES=config.stages,
    )
    return [out] if d_stream is None else [out, d_stream]
