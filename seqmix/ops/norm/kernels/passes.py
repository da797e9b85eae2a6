"""The RMS norm of each head, with an optional gate. With ``n = x rsqrt(mean x^2 + eps)``:

    y = n * weight * silu(gate)        dx = (dn - n mean(dn * n)) rsqrt(mean x^2 + eps)

The gate may pass a sigmoid instead. Nothing is kept for the backward, which reads x anyway.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels import configs
from seqmix.ops.kernels.heads import head_cells, head_tiling, silu
from seqmix.ops.kernels.launch import kernel, launch, pad_aligned
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile
from seqmix.ops.norm.arguments import NormInputs, NormOptions
from seqmix.ops.norm.kernels.configs import NORM, NORM_BACKWARD


@triton.jit
def _load(base: Pointer, cells: Tile, live: Tile) -> Tile:
    return tl.load(base + cells, live, 0.0).to(tl.float32)


@triton.jit
def _load_weight(
    weight: Pointer, ZERO_CENTERED: tl.constexpr, SIZE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr
) -> Tile:
    """Once for each head. A single row would be loaded in another layout, which Triton then spreads."""
    channel = tl.broadcast_to(tl.arange(0, DIM)[None, :], HEADS, DIM)
    weights = _load(weight, channel, channel < SIZE)
    if ZERO_CENTERED:
        weights += 1
    return weights


@triton.jit
def _normalize(x: Tile, eps: Scalar, SIZE: tl.constexpr) -> tl.tuple:
    shrink = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1 / SIZE) + eps)
    return x * shrink, shrink


@triton.jit
def _activate(gate: Tile, SIGMOID: tl.constexpr) -> tl.tuple:
    """The gate's factor and its slope."""
    if SIGMOID:
        opening = tl.sigmoid(gate)
        return opening, opening * (1 - opening)
    else:
        return silu(gate)


@kernel
def rms_norm_fwd(
    x: Pointer,
    weight: Pointer,
    gate: Pointer,
    out: Pointer,
    eps: Scalar,
    heads: Scalar,
    SIGMOID: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    cells, live = head_cells(tl.program_id(0).to(tl.int64) * HEADS, heads, SIZE, HEADS, DIM)
    values, factor = _load(x, cells, live), _load_weight(weight, ZERO_CENTERED, SIZE, HEADS, DIM)
    if gate is not None:
        factor *= _activate(_load(gate, cells, live), SIGMOID)[0]
    tl.store(out + cells, _normalize(values, eps, SIZE)[0] * factor, live)


@kernel
def rms_norm_bwd(
    x: Pointer,
    weight: Pointer,
    gate: Pointer,
    d_out: Pointer,
    dx: Pointer,
    d_gate: Pointer,
    partial_sums: Pointer,
    eps: Scalar,
    heads: Scalar,
    SIGMOID: tl.constexpr,
    ZERO_CENTERED: tl.constexpr,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    weights = _load_weight(weight, ZERO_CENTERED, SIZE, HEADS, DIM)
    d_weights = tl.zeros([HEADS, DIM], tl.float32)
    for tile in tl.range(index, tl.cdiv(heads, HEADS), tl.num_programs(0), num_stages=STAGES):
        cells, live = head_cells(tl.cast(tile, tl.int64) * HEADS, heads, SIZE, HEADS, DIM)
        normal, shrink = _normalize(_load(x, cells, live), eps, SIZE)
        dy = _load(d_out, cells, live)
        if gate is not None:
            opening, slope = _activate(_load(gate, cells, live), SIGMOID)
            tl.store(d_gate + cells, dy * normal * weights * slope, live)
            dy *= opening
        d_weights += dy * normal
        d_normal = dy * weights
        along = tl.sum(d_normal * normal, 1, keep_dims=True) * (1 / SIZE)
        tl.store(dx + cells, (d_normal - normal * along) * shrink, live)
    channel = tl.arange(0, DIM)
    tl.store(partial_sums + index * SIZE + channel, tl.sum(d_weights, 0), channel < SIZE)


def forward(inputs: NormInputs, options: NormOptions) -> Tensor:
    (x, weight, gate), eps = inputs, options.eps
    config, tiling = head_tiling(NORM, len(weight))
    heads, out = x.numel() // len(weight), x.new_empty(x.shape)
    programs = triton.cdiv(heads, tiling["HEADS"])
    launch(
        rms_norm_fwd,
        programs,
        config,
        *_prepared(x, weight, gate),
        out,
        eps,
        heads,
        SIGMOID=options.sigmoid,
        ZERO_CENTERED=options.zero_centered,
        **tiling,
    )
    return out


def backward(inputs: NormInputs, options: NormOptions, d_out: Tensor) -> list[Tensor]:
    """The gradients of x, the weight and, if there is one, the gate."""
    (x, weight, gate), eps = inputs, options.eps
    config, tiling = head_tiling(NORM_BACKWARD.config, len(weight))
    heads, room = x.numel() // len(weight), configs.gpu_of(x.device).multiprocessors
    programs = min(triton.cdiv(heads, tiling["HEADS"]), room * NORM_BACKWARD.resident)
    dx, d_gate = x.new_empty(x.shape), None if gate is None else gate.new_empty(gate.shape)
    partial_sums = x.new_empty(programs, len(weight), dtype=torch.float32)
    launch(
        rms_norm_bwd,
        programs,
        config,
        *(*_prepared(x, weight, gate, d_out), dx, d_gate, partial_sums, eps, heads),
        SIGMOID=options.sigmoid,
        ZERO_CENTERED=options.zero_centered,
        STAGES=config.stages,
        **tiling,
    )
    gradients = [dx, partial_sums.sum(0).to(weight.dtype)]
    return gradients if d_gate is None else [*gradients, d_gate]


def _prepared(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else pad_aligned(x) for x in tensors]
