"""The short convolution, with ``f_j = weight[:, 0, -1 - j]`` and sums over tokens of one document:

    z_t = b + sum_j f_j x_{t-j}    y_t = silu(z_t), or that at unit length in each head
    dx_t = sum_j f_j dz_{t+j}      df_j = sum_t dz_t x_{t-j}        db = sum_t dz_t

A program owns some channels over a span of tokens. It walks along them with the last inputs in registers, so
each element is read once and goes through one SiLU. Terms from another document are left out by selecting,
since multiplying by 0 would let a NaN through.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.conv.arguments import ConvInputs, ConvOptions
from seqmix.ops.conv.kernels.configs import (
    CONVOLUTION,
    CONVOLUTION_BACKWARD,
    UNIT_CONVOLUTION,
    UNIT_CONVOLUTION_BACKWARD,
    fitted,
)
from seqmix.ops.conv.reference import UNIT_EPS
from seqmix.ops.kernels import configs
from seqmix.ops.kernels.heads import head_cells, head_tiling, silu
from seqmix.ops.kernels.launch import kernel, launch, pad_aligned
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, program

_UNIT_EPS = tl.constexpr(UNIT_EPS)

# Each program also reads a few tokens beyond its span, so shorter spans would be mostly overlap.
_MIN_SPAN = 32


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
def _load_filters(weight: Pointer, stride: Scalar, live: Tile, WIDTH: tl.constexpr) -> tl.tuple:
    filters = ()  # type: tl.tuple
    for j in tl.static_range(WIDTH):
        filters += (tl.load(weight + (WIDTH - 1 - j) * stride, live, 0.0).to(tl.float32),)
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
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    varlen: Varlen,
    out: Pointer,
    length: Scalar,
    heads: Scalar,
    parts: Scalar,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LOOP_TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, index = program(tl.cdiv(heads, HEADS))
    channels, live = head_cells(tile * HEADS, heads, SIZE, HEADS, DIM)
    origin, start, stop, end = _span(index, varlen, length, parts)
    filters = _load_filters(weight + channels, heads * SIZE, live, WIDTH)
    if bias is not None:
        shift = tl.load(bias + channels, live, 0.0).to(tl.float32)
    taps = (tl.zeros([HEADS, DIM], tl.float32),) * WIDTH  # x_t, x_{t-1}, ...
    reach = WIDTH
    for offset in tl.range(1 - WIDTH, stop - start, num_stages=STAGES, loop_unroll_factor=LOOP_TILE):
        t = start + offset
        row, real = (origin + t) * (heads * SIZE), (t >= 0) & (t < end)
        reach = _advance(reach, varlen, t, real)
        taps = (tl.load(x + row + channels, _when(real, live), 0.0).to(tl.float32),) + taps[:-1]  # noqa: RUF005
        z = _convolve(filters, taps, reach, WIDTH)
        if bias is not None:
            z = tl.where(real, z + shift, 0.0)
        y, _ = silu(z)
        if UNIT:
            y *= _inverse_length(y)
        tl.store(out + row + channels, y, _when(t >= start, live))


@kernel
def conv_bwd(
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    varlen: Varlen,
    d_out: Pointer,
    dx: Pointer,
    partial_sums: Pointer,
    bias_sums: Pointer,
    length: Scalar,
    heads: Scalar,
    parts: Scalar,
    UNIT: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LOOP_TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    tile, index = program(tl.cdiv(heads, HEADS))
    channels, live = head_cells(tile * HEADS, heads, SIZE, HEADS, DIM)
    origin, start, stop, end = _span(index, varlen, length, parts)
    filters = _load_filters(weight + channels, heads * SIZE, live, WIDTH)
    zero = tl.zeros([HEADS, DIM], tl.float32)
    taps, d_taps, d_filters = (zero,) * WIDTH, (zero,) * WIDTH, (zero,) * WIDTH
    if bias is not None:
        shift, d_bias = tl.load(bias + channels, live, 0.0).to(tl.float32), zero
    reach = WIDTH
    for offset in tl.range(
        1 - WIDTH, stop - start + (WIDTH - 1), num_stages=STAGES, loop_unroll_factor=LOOP_TILE
    ):
        t = start + offset
        row, real = (origin + t) * (heads * SIZE), (t >= 0) & (t < end)
        reach = _advance(reach, varlen, t, real)
        taps = (tl.load(x + row + channels, _when(real, live), 0.0).to(tl.float32),) + taps[:-1]  # noqa: RUF005
        dy = tl.load(d_out + row + channels, _when(real, live), 0.0).to(tl.float32)
        z = _convolve(filters, taps, reach, WIDTH)
        if bias is not None:
            z += shift
        y, slope = silu(z)
        if UNIT:
            shrink = _inverse_length(y)
            dy = shrink * (dy - y * (shrink * shrink * tl.sum(dy * y, 1, keep_dims=True)))
        dz = dy * slope
        if bias is not None:
            d_bias = tl.where((t >= start) & (t < stop), d_bias + dz, d_bias)

        d_taps = (filters[0] * dz,) + _add_products(d_taps[:-1], filters[1:], dz, reach - 1)  # noqa: RUF005
        d_filters = _add_products(d_filters, taps, dz, tl.where((t >= start) & (t < stop), reach, -1))
        # The oldest tap has now had all its terms.
        oldest = row - (WIDTH - 1) * (heads * SIZE)
        tl.store(dx + oldest + channels, d_taps[WIDTH - 1], _when(t - (WIDTH - 1) >= start, live))
    if bias is not None:
        tl.store(bias_sums + index * (heads * SIZE) + channels, d_bias, live)
    for j in tl.static_range(WIDTH):
        tl.store(
            partial_sums + (index * WIDTH + WIDTH - 1 - j) * (heads * SIZE) + channels, d_filters[j], live
        )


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
        (x, weight, cu_seqlens, bias), unit_length = inputs, options.unit_length
        self.x, self.weight, self.unit_length = pad_aligned(x), weight, unit_length
        self.bias = None if bias is None else pad_aligned(bias)
        # Loaded across its last axis, the weight would make Triton lay every tile out one channel a thread.
        self.filters = pad_aligned(weight[:, 0].T)
        # Heads matter only to the unit length. Otherwise any even division of the channels will do.
        self.size = x.shape[3] if unit_length else math.gcd(len(weight), 16)
        self.varlen = None
        if cu_seqlens is not None:
            opens = x.new_zeros(x.shape[1] + 1, dtype=torch.int8).index_fill_(0, cu_seqlens.long(), 1)
            self.varlen = Varlen(opens, pad_aligned(cu_seqlens[-1:].int()))

    def forward(self) -> Tensor:
        out = torch.empty_like(self.x, dtype=torch.float32 if self.unit_length else None)
        config = UNIT_CONVOLUTION if self.unit_length else CONVOLUTION
        self._launch(conv_fwd, config, out)
        return out

    def backward(self, d_out: Tensor) -> list[Tensor]:
        """The gradients of x, the weight and any bias."""
        config = UNIT_CONVOLUTION_BACKWARD if self.unit_length else CONVOLUTION_BACKWARD
        channels, _, width = self.weight.shape
        spans = len(self.x) * self._parts(config)
        dx, partial_sums = (
            torch.empty_like(self.x),
            self.x.new_empty(spans, width, channels, dtype=torch.float32),
        )
        bias_sums = None if self.bias is None else partial_sums.new_empty(spans, channels)
        self._launch(conv_bwd, config, pad_aligned(d_out), dx, partial_sums, bias_sums)
        gradients = [dx, self.weight.new_empty(self.weight.shape).copy_(partial_sums.sum(0).T[:, None])]
        if self.bias is not None and bias_sums is not None:
            gradients.append(bias_sums.sum(0).to(self.bias.dtype))
        return gradients

    def _tiles(self, persistent: configs.PersistentConfig) -> int:
        return triton.cdiv(
            len(self.weight) // self.size, head_tiling(persistent.config, self.size)[1]["HEADS"]
        )

    def _parts(self, persistent: configs.PersistentConfig) -> int:
        """The spans that each batch row is cut into, so that all programs are on the GPU at once."""
        batch, length = self.x.shape[:2]
        room = configs.gpu_of(self.x.device).multiprocessors * persistent.resident
        return max(min(room // (batch * self._tiles(persistent)), length // _MIN_SPAN), 1)

    def _launch(
        self, function: object, persistent: configs.PersistentConfig, *tensors: Tensor | None
    ) -> None:
        config, tiling = head_tiling(persistent.config, self.size)
        config = fitted(configs.gpu_of(self.x.device), config, tiling["DIM"])
        (batch, length, *_), parts = self.x.shape, self._parts(persistent)
        launch(
            function,
            batch * parts * self._tiles(persistent),
            config,
            *(self.x, self.filters, self.bias, self.varlen, *tensors),
            *(length, len(self.weight) // self.size, parts),
            UNIT=self.unit_length,
            WIDTH=self.weight.shape[-1],
            LOOP_TILE=config.loop_tile,
            STAGES=config.stages,
            **tiling,
        )
