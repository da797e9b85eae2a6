"""The gates. With ``z = a + dt_bias``, and sums over all tokens:

    beta = max_beta sigmoid(b)        db = d_beta max_beta sigmoid(b) sigmoid(-b)
    g = -exp(A_log) softplus(z)       da = -dg exp(A_log) sigmoid(z)
    d_dt_bias = sum da                dA_log = sum dg g, also over the head's channels

Both are matrices with a row for each token. The first ``count`` programs take ``a``, and the rest ``b``.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.gates.arguments import GateInputs, GateOptions
from seqmix.ops.gates.kernels.configs import GATES, GATES_BACKWARD, MAX_COLUMNS, SUMS
from seqmix.ops.kernels import configs
from seqmix.ops.kernels.launch import kernel, launch, pad_aligned
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile


@triton.jit
def _columns(index: Scalar, SIZE: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The columns of the tile with this number, and which tile of rows it lies in."""
    ACROSS: tl.constexpr = (SIZE + COLUMNS - 1) // COLUMNS
    return index % ACROSS * COLUMNS + tl.arange(0, COLUMNS), index // ACROSS


@triton.jit
def _cells(down: Scalar, column: Tile, length: Scalar, SIZE: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """A tile's rows, its offsets in a contiguous matrix, and which of them are in it."""
    ROWS: tl.constexpr = TILE // column.shape[0]
    row = tl.cast(down, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row * SIZE + column[None, :], (row < length) & (column[None, :] < SIZE)


@triton.jit
def _load(base: Pointer, offsets: Tile, live: Tile) -> Tile:
    return tl.load(base + offsets, live, 0.0).to(tl.float32)


@triton.jit
def _load_decay(
    A_log: Pointer, dt_bias: Pointer, column: Tile, SIZE: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    """``-exp(A_log)`` and ``dt_bias`` for each column."""
    rate = -tl.exp(_load(A_log, column // K, column < SIZE))
    return rate[None, :], _load(dt_bias, column, column < SIZE)[None, :]


@triton.jit
def _sigmoid(z: Tile) -> tl.tuple:
    """``sigmoid(z)`` and its derivative, which keep their digits in both tails."""
    small = tl.exp(-tl.abs(z))
    larger = 1 / (1 + small)
    return tl.where(z >= 0, larger, small * larger), small * larger * larger


@triton.jit
def _softplus(z: Tile) -> Tile:
    """``max(z, 0) + log(1 + e)`` for ``e = exp(-|z|)``.

    Adding 1 would round a small ``e`` away. So the log is the series of ``2 atanh(s)``, where
    ``s = e / (2 + e)`` is at most 1/3: seven terms reach float32's precision.
    """
    small = tl.exp(-tl.abs(z))
    s = small / (2 + small)
    square = s * s
    series = square * (2 / 13) + 2 / 11
    for n in tl.static_range(5):
        series = series * square + 2 / (9 - 2 * n)
    return tl.maximum(z, 0.0) + s * series


@kernel
def gates_fwd(
    b: Pointer,
    b_stride: Scalar,
    a: Pointer,
    a_stride: Scalar,
    A_log: Pointer,
    dt_bias: Pointer,
    beta: Pointer,
    g: Pointer,
    max_beta: Scalar,
    length: Scalar,
    count: Scalar,
    B_SIZE: tl.constexpr,
    B_COLUMNS: tl.constexpr,
    A_SIZE: tl.constexpr,
    A_COLUMNS: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    if tl.program_id(0) < count:
        column, down = _columns(tl.program_id(0), A_SIZE, A_COLUMNS)
        row, cells, live = _cells(down, column, length, A_SIZE, TILE)
        rate, shift = _load_decay(A_log, dt_bias, column, A_SIZE, K)
        tl.store(g + cells, rate * _softplus(_load(a, row * a_stride + column[None, :], live) + shift), live)
    else:
        _beta(b, b_stride, None, beta, max_beta, length, tl.program_id(0) - count, B_SIZE, B_COLUMNS, TILE)


@triton.jit
def _beta(
    b: Pointer,
    stride: Scalar,
    d_beta: Pointer,
    out: Pointer,
    max_beta: Scalar,
    length: Scalar,
    index: Scalar,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tile of ``beta``, or with ``d_beta`` of ``db``."""
    column, down = _columns(index, SIZE, COLUMNS)
    row, cells, live = _cells(down, column, length, SIZE, TILE)
    result, slope = _sigmoid(_load(b, row * stride + column[None, :], live))
    if d_beta is not None:
        result = _load(d_beta, cells, live) * slope
    tl.store(out + cells, max_beta * result, live)


@kernel
def gates_bwd(
    b: Pointer,
    b_stride: Scalar,
    a: Pointer,
    a_stride: Scalar,
    A_log: Pointer,
    dt_bias: Pointer,
    d_beta: Pointer,
    dg: Pointer,
    db: Pointer,
    da: Pointer,
    partial_sums: Pointer,
    max_beta: Scalar,
    length: Scalar,
    count: Scalar,
    parts: Scalar,
    B_SIZE: tl.constexpr,
    B_COLUMNS: tl.constexpr,
    A_SIZE: tl.constexpr,
    A_COLUMNS: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A program of ``a`` takes one in every ``parts`` tiles of rows, and leaves two rows of sums."""
    if tl.program_id(0) < count:
        ROWS: tl.constexpr = TILE // A_COLUMNS
        column, part = _columns(tl.program_id(0), A_SIZE, A_COLUMNS)
        rate, shift = _load_decay(A_log, dt_bias, column, A_SIZE, K)
        d_rate, d_shift = tl.zeros([ROWS, A_COLUMNS], tl.float32), tl.zeros([ROWS, A_COLUMNS], tl.float32)
        for down in tl.range(part, tl.cdiv(length, ROWS), parts, num_stages=STAGES):
            row, cells, live = _cells(down, column, length, A_SIZE, TILE)
            z = _load(a, row * a_stride + column[None, :], live) + shift
            d_softplus = _load(dg, cells, live) * rate
            dz = d_softplus * _sigmoid(z)[0]
            tl.store(da + cells, dz, live)
            d_rate += d_softplus * _softplus(z)
            d_shift += dz
        sums = partial_sums + part * (2 * A_SIZE) + column
        tl.store(sums, tl.sum(d_rate, 0), column < A_SIZE)
        tl.store(sums + A_SIZE, tl.sum(d_shift, 0), column < A_SIZE)
    else:
        _beta(b, b_stride, d_beta, db, max_beta, length, tl.program_id(0) - count, B_SIZE, B_COLUMNS, TILE)


@kernel
def gates_bwd_sums(
    partial_sums: Pointer,
    dA_log: Pointer,
    d_dt_bias: Pointer,
    parts: Scalar,
    SIZE: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Add up the parts' sums for one head."""
    column, live = tl.program_id(0) * K + tl.arange(0, COLUMNS), tl.arange(0, COLUMNS) < K
    d_rate, d_shift = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, parts, ROWS):
        part = first + tl.arange(0, ROWS)[:, None]
        cells, present = part * (2 * SIZE) + column[None, :], (part < parts) & live[None, :]
        d_rate += _load(partial_sums, cells, present)
        d_shift += _load(partial_sums, cells + SIZE, present)
    tl.store(dA_log + tl.program_id(0), tl.sum(tl.sum(d_rate, 0), 0))
    tl.store(d_dt_bias + column, tl.sum(d_shift, 0), live)


def forward(inputs: GateInputs, options: GateOptions) -> list[Tensor]:
    b, a = inputs.b, inputs.a
    beta, g = (x.new_empty(x.shape, dtype=torch.float32) for x in (b, a))
    count = math.prod(_tiles(a, GATES))
    launch(
        gates_fwd,
        count + math.prod(_tiles(b, GATES)),
        GATES,
        *(*_prepared(inputs), beta, g, options.max_beta, a.shape[0] * a.shape[1], count),
        **_constants(inputs, GATES),
    )
    return [beta, g]


def backward(inputs: GateInputs, options: GateOptions, d_beta: Tensor, dg: Tensor) -> list[Tensor]:
    """The gradients of b, a, A_log and dt_bias."""
    (b, a, A_log, dt_bias), config = inputs, GATES_BACKWARD.config
    down, across = _tiles(a, config)
    parts = min(down, max(configs.gpu_of(a.device).multiprocessors * GATES_BACKWARD.resident // across, 1))
    db, da, dA_log, d_dt_bias = (x.new_empty(x.shape) for x in inputs)
    partial_sums = a.new_empty(parts, 2, len(dt_bias), dtype=torch.float32)
    launch(
        gates_bwd,
        parts * across + math.prod(_tiles(b, config)),
        config,
        *(*_prepared(inputs), pad_aligned(d_beta), pad_aligned(dg), db, da, partial_sums),
        *(options.max_beta, a.shape[0] * a.shape[1], parts * across, parts),
        STAGES=config.stages,
        **_constants(inputs, config),
    )
    head_size = len(dt_bias) // len(A_log)
    columns = triton.next_power_of_2(head_size)
    launch(
        gates_bwd_sums,
        len(A_log),
        SUMS,
        *(partial_sums, dA_log, d_dt_bias, parts),
        SIZE=len(dt_bias),
        K=head_size,
        ROWS=max(SUMS.tile // columns, 1),
        COLUMNS=columns,
    )
    return [db, da, dA_log, d_dt_bias]


def _tile_columns(x: Tensor) -> int:
    return min(triton.next_power_of_2(x.shape[2]), MAX_COLUMNS)


def _tiles(x: Tensor, config: configs.LaunchConfig) -> tuple[int, int]:
    """How many cover the tokens, and how many the channels."""
    columns = _tile_columns(x)
    return triton.cdiv(x.shape[0] * x.shape[1], config.tile // columns), triton.cdiv(x.shape[2], columns)


def _constants(inputs: GateInputs, config: configs.LaunchConfig) -> dict[str, int]:
    b, a, A_log, _ = inputs
    sizes = {"B_SIZE": b.shape[2], "A_SIZE": a.shape[2], "K": a.shape[2] // len(A_log)}
    return sizes | {"B_COLUMNS": _tile_columns(b), "A_COLUMNS": _tile_columns(a), "TILE": config.tile}


def _prepared(inputs: GateInputs) -> tuple[Tensor | int, ...]:
    return *_rows(inputs.b), *_rows(inputs.a), pad_aligned(inputs.A_log), pad_aligned(inputs.dt_bias)


def _rows(x: Tensor) -> tuple[Tensor, int]:
    """``x`` and the stride from token to token. A slice of a wider projection stays in place."""
    (batch, length, size), (per_row, per_token, per_channel) = x.shape, x.stride()
    if not x.is_contiguous() and per_channel == 1 and (batch == 1 or per_row == length * per_token):
        return x, per_token
    return x.contiguous(), size
