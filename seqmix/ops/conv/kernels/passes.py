"""The short convolution, with ``f_j = weight[:, 0, -1 - j]`` and sums over tokens of one document:

    z_t = b + sum_j f_j x_{t-j}    y_t = silu(z_t), or that at unit length in each head
    dx_t = sum_j f_j dz_{t+j}      df_j = sum_t dz_t x_{t-j}        db = sum_t dz_t

A program owns some channels over a span of tokens. It walks along them with the last inputs in registers, so
each element is read once and goes through one SiLU. Terms from another document are left out by selecting,
since multiplying by 0 would let a NaN through. The operands' tiles of channels are numbered in one run.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.conv.arguments import ConvInputs, ConvOptions, operands_of
from seqmix.ops.conv.kernels.configs import (
    CONVOLUTION,
    CONVOLUTION_BACKWARD,
    SUMS,
    UNIT_CONVOLUTION,
    UNIT_CONVOLUTION_BACKWARD,
    fitted,
)
from seqmix.ops.conv.kernels.operands import locate, pick, prepared, tile_count
from seqmix.ops.conv.reference import UNIT_EPS
from seqmix.ops.kernels import configs
from seqmix.ops.kernels.heads import head_cells, head_tiling, silu
from seqmix.ops.kernels.launch import kernel, launch, pad_aligned
from seqmix.ops.kernels.tiles import COMPILED, Pointer, Scalar, Tile, program

_UNIT_EPS = tl.constexpr(UNIT_EPS)

# Each program also reads a few tokens beyond its span, so shorter spans would be mostly overlap.
_MIN_SPAN = 32
# A launch takes the fewest waves of programs that leave no more than this share of the GPU idle.
_MAX_IDLE, _MAX_WAVES = 0.1, 4


class Varlen(NamedTuple):
    """Where a packed row is cut."""

    opens: Tensor  # [T + 1] 1 at each boundary, else 0
    end: Tensor  # [1] the first token of the padding


@triton.jit
def _span(index: Scalar, varlen: Varlen, length: Scalar, parts: Scalar) -> tl.tuple:
    """Where a span's batch row begins; then, in the row, its start and stop, and where padding begins."""
    size = tl.cdiv(length, parts)
    start = tl.minimum((index % parts).to(tl.int32) * size, length)
    end = length if varlen is None else tl.minimum(tl.load(varlen.end), length)
    return index // parts * length, start, tl.minimum(start + size, length), end


@triton.jit
def _when(condition: Scalar, live: Tile) -> Tile:
    # Triton 3.9's interpreter makes integers of a broadcast condition, and then refuses them as a mask.
    return (live & condition) != 0


@triton.jit
def _gather(addresses: Tile) -> Tile:
    """``tl.load`` in float32. Across a weight's last axis, that would lay tiles out one channel a thread."""
    DTYPE: tl.constexpr = addresses.dtype.element_ty
    if not COMPILED:
        values = tl.load(addresses)
    elif DTYPE.primitive_bitwidth == 16:
        values = tl.inline_asm_elementwise("ld.global.b16 $0, [$1];", "=h,l", [addresses], tl.int16, True, 1)
    elif DTYPE.primitive_bitwidth == 32:
        values = tl.inline_asm_elementwise("ld.global.b32 $0, [$1];", "=r,l", [addresses], tl.int32, True, 1)
    else:
        values = tl.load(addresses)
    return values.to(DTYPE, bitcast=True).to(tl.float32)


@triton.jit
def _load_filters(weight: Pointer, channels: Tile, live: Tile, WIDTH: tl.constexpr) -> tl.tuple:
    taps = weight + tl.where(live, channels, 0) * WIDTH
    filters = ()  # type: tl.tuple
    for j in tl.static_range(WIDTH):
        filters += (tl.where(live, _gather(taps + (WIDTH - 1 - j)), 0.0),)
    return filters


@triton.jit
def _advance(reach: Scalar, varlen: Varlen, t: Scalar, real: Scalar) -> Scalar:
    """How many of the tokens walked before ``t`` belong to its document."""
    if varlen is not None:
        reach = tl.where(tl.load(varlen.opens + t, real, 1) != 0, 0, reach + 1)
    return reach


@triton.jit
def _convolve(filters: tl.tuple, taps: tl.tuple, reach: Scalar, WIDTH: tl.constexpr) -> Tile:
    z = filters[0] * taps[0]
    for j in tl.static_range(1, WIDTH):
        z = tl.where(j <= reach, z + filters[j] * taps[j], z)
    return z


@triton.jit
def _inverse_length(y: Tile) -> Tile:
    return tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) + _UNIT_EPS)


@kernel
def conv_fwd(
    xs: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    varlen: Varlen,
    outs: tl.tuple,
    length: Scalar,
    count: Scalar,
    parts: Scalar,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LOOP_TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, index = program(count)
    which, tile, _ = locate(tile, sizes, HEADS * SIZE)
    x, stride, heads = pick(xs, which), pick(strides, which), pick(sizes, which) // SIZE
    channels, live = head_cells(tile * HEADS, heads, SIZE, HEADS, DIM)
    origin, start, stop, end = _span(index, varlen, length, parts)
    filters = _load_filters(pick(weights, which), channels, live, WIDTH)
    out = pick(outs, which)
    if biases is not None:
        shift = tl.load(pick(biases, which) + channels, live, 0.0).to(tl.float32)
    taps = (tl.zeros([HEADS, DIM], tl.float32),) * WIDTH  # x_t, x_{t-1}, ...
    reach = WIDTH
    for offset in tl.range(1 - WIDTH, stop - start, num_stages=STAGES, loop_unroll_factor=LOOP_TILE):
        t = start + offset
        row, real = (origin + t) * (heads * SIZE), (t >= 0) & (t < end)
        reach = _advance(reach, varlen, t, real)
        latest = tl.load(x + (origin + t) * stride + channels, _when(real, live), 0.0)
        taps = (latest.to(tl.float32),) + taps[:-1]  # noqa: RUF005
        z = _convolve(filters, taps, reach, WIDTH)
        if biases is not None:
            z = tl.where(real, z + shift, 0.0)
        y = silu(z)[0]
        if UNIT:
            y *= _inverse_length(y)
        tl.store(out + row + channels, y, _when(t >= start, live))


@kernel
def conv_bwd(
    xs: tl.tuple,
    strides: tl.tuple,
    sizes: tl.tuple,
    weights: tl.tuple,
    biases: tl.tuple,
    varlen: Varlen,
    d_outs: tl.tuple,
    dxs: tl.tuple,
    partial_sums: Pointer,
    total: Scalar,
    length: Scalar,
    count: Scalar,
    parts: Scalar,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LOOP_TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, index = program(count)
    which, tile, before = locate(tile, sizes, HEADS * SIZE)
    x, stride, heads = pick(xs, which), pick(strides, which), pick(sizes, which) // SIZE
    channels, live = head_cells(tile * HEADS, heads, SIZE, HEADS, DIM)
    origin, start, stop, end = _span(index, varlen, length, parts)
    filters = _load_filters(pick(weights, which), channels, live, WIDTH)
    d_out, dx = pick(d_outs, which), pick(dxs, which)
    zero = tl.zeros([HEADS, DIM], tl.float32)
    taps, d_taps, d_filters = (zero,) * WIDTH, (zero,) * WIDTH, (zero,) * WIDTH
    if biases is not None:
        shift, d_bias = tl.load(pick(biases, which) + channels, live, 0.0).to(tl.float32), zero
    reach = WIDTH
    for offset in tl.range(
        1 - WIDTH, stop - start + (WIDTH - 1), num_stages=STAGES, loop_unroll_factor=LOOP_TILE
    ):
        t = start + offset
        row, real = (origin + t) * (heads * SIZE), (t >= 0) & (t < end)
        reach = _advance(reach, varlen, t, real)
        latest = tl.load(x + (origin + t) * stride + channels, _when(real, live), 0.0)
        taps = (latest.to(tl.float32),) + taps[:-1]  # noqa: RUF005
        dy = tl.load(d_out + row + channels, _when(real, live), 0.0).to(tl.float32)
        z = _convolve(filters, taps, reach, WIDTH)
        if biases is not None:
            z += shift
        y, slope = silu(z)
        if UNIT:
            shrink = _inverse_length(y)
            dy = shrink * (dy - y * (shrink * shrink * tl.sum(dy * y, 1, keep_dims=True)))
        dz = dy * slope
        if biases is not None:
            d_bias = tl.where((t >= start) & (t < stop), d_bias + dz, d_bias)

        d_taps = (filters[0] * dz,) + _add_products(d_taps[:-1], filters[1:], dz, reach - 1)  # noqa: RUF005
        d_filters = _add_products(d_filters, taps, dz, tl.where((t >= start) & (t < stop), reach, -1))
        # The oldest tap has now had all its terms.
        oldest = row - (WIDTH - 1) * (heads * SIZE)
        tl.store(dx + oldest + channels, d_taps[WIDTH - 1], _when(t - (WIDTH - 1) >= start, live))
    sums = partial_sums + index * (WIDTH + (biases is not None)) * total + before + channels
    for j in tl.static_range(WIDTH):
        tl.store(sums + (WIDTH - 1 - j) * total, d_filters[j], live)
    if biases is not None:
        tl.store(sums + WIDTH * total, d_bias, live)


@kernel
def conv_bwd_sums(
    partial_sums: Pointer,
    sizes: tl.tuple,
    d_weights: tl.tuple,
    d_biases: tl.tuple,
    total: Scalar,
    count: Scalar,
    parts: Scalar,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """Add up the ``parts`` spans' gradients, for one tap of ``TILE`` channels. The bias is the last tap."""
    tile, tap = program(count)
    which, tile, before = locate(tile, sizes, TILE)
    channel = tile * TILE + tl.arange(0, TILE)
    live = channel < pick(sizes, which)
    sums = tl.zeros([LOOP_TILE, TILE], tl.float32)
    for first in range(0, parts, LOOP_TILE):
        span = first + tl.arange(0, LOOP_TILE)[:, None]
        rows = partial_sums + (span.to(tl.int64) * (WIDTH + (d_biases is not None)) + tap) * total + before
        sums += tl.load(rows + channel[None, :], (span < parts) & live[None, :], 0.0)
    gradient = tl.sum(sums, 0)
    if tap < WIDTH:
        tl.store(pick(d_weights, which) + channel * WIDTH + tap, gradient, live)
    elif d_biases is not None:
        tl.store(pick(d_biases, which) + channel, gradient, live)


@triton.jit
def _add_products(totals: tl.tuple, factors: tl.tuple, dz: Tile, last: Scalar) -> tl.tuple:
    """``totals[j] + factors[j] dz`` for each ``j`` up to ``last``; the other totals stay as they are."""
    sums = ()  # type: tl.tuple
    for j in tl.static_range(len(totals)):
        sums += (tl.where(j <= last, totals[j] + factors[j] * dz, totals[j]),)
    return sums


class ConvolutionCall:
    """One call's inputs as the kernels want them, and how they are shared out among programs."""

    def __init__(self, inputs: ConvInputs, options: ConvOptions) -> None:
        x, cu_seqlens, self.unit_length = inputs.x, inputs.cu_seqlens, options.unit_length
        self.x, self.width, self.operands = x, inputs.weight.shape[-1], prepared(operands_of(inputs))
        # Heads matter only to the unit length. Otherwise any even division of the channels will do.
        self.size = x.shape[3] if self.unit_length else math.gcd(*self.operands.sizes, 16)
        self.varlen = None
        if cu_seqlens is not None:
            opens = x.new_zeros(x.shape[1] + 1, dtype=torch.int8).index_fill_(0, cu_seqlens.long(), 1)
            self.varlen = Varlen(opens, pad_aligned(cu_seqlens[-1:].int()))

    def forward(self) -> list[Tensor]:
        outs = _new_like(self.operands.xs, torch.float32 if self.unit_length else None)
        self._launch(conv_fwd, UNIT_CONVOLUTION if self.unit_length else CONVOLUTION, outs)
        return list(outs)

    def backward(self, d_outs: list[Tensor]) -> list[Tensor]:
        """For each operand in turn, the gradients of x, the weight and any bias."""
        config = UNIT_CONVOLUTION_BACKWARD if self.unit_length else CONVOLUTION_BACKWARD
        xs, _, sizes, weights, biases = self.operands
        spans, taps, total = len(self.x) * self._parts(config), self.width + (biases is not None), sum(sizes)
        dxs, partial_sums = _new_like(xs), self.x.new_empty(spans, taps, total, dtype=torch.float32)
        self._launch(conv_bwd, config, tuple(map(pad_aligned, d_outs)), dxs, partial_sums, total)

        d_weights, d_biases = _new_like(weights), biases and _new_like(biases)
        tiles = tile_count(sizes, SUMS.tile)
        launch(
            conv_bwd_sums,
            tiles * taps,
            SUMS,
            *(partial_sums, sizes, d_weights, d_biases, total, tiles, spans),
            WIDTH=self.width,
            TILE=SUMS.tile,
            LOOP_TILE=SUMS.loop_tile,
        )
        kinds = (dxs, d_weights, d_biases) if d_biases else (dxs, d_weights)
        return [gradient for operand in zip(*kinds, strict=True) for gradient in operand]

    def _tiles(self, persistent: configs.PersistentConfig) -> int:
        heads = head_tiling(persistent.config, self.size)[1]["HEADS"]
        return tile_count(self.operands.sizes, heads * self.size)

    def _parts(self, persistent: configs.PersistentConfig) -> int:
        """The spans that each batch row is cut into, so that the programs fill the GPU in whole waves."""
        batch, length = self.x.shape[:2]
        room = configs.gpu_of(self.x.device).multiprocessors * persistent.resident
        each = batch * self._tiles(persistent)
        waves = next((n for n in range(1, _MAX_WAVES + 1) if n * room % each <= n * room * _MAX_IDLE), 1)
        return max(min(waves * room // each, length // _MIN_SPAN), 1)

    def _launch(self, function: object, persistent: configs.PersistentConfig, *arguments: object) -> None:
        config, tiling = head_tiling(persistent.config, self.size)
        config = fitted(configs.gpu_of(self.x.device), config, tiling["DIM"])
        (batch, length, *_), tiles, parts = self.x.shape, self._tiles(persistent), self._parts(persistent)
        launch(
            function,
            batch * parts * tiles,
            config,
            *(*self.operands, self.varlen, *arguments, length, tiles, parts),
            UNIT=self.unit_length,
            WIDTH=self.width,
            LOOP_TILE=config.loop_tile,
            STAGES=config.stages,
            **tiling,
        )


def _new_like(tensors: tuple[Tensor, ...], dtype: torch.dtype | None = None) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape, dtype=dtype) for x in tensors)
