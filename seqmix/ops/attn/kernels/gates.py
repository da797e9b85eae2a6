"""The forget gate: its share of each logit, the keys that it empties, and its gradient.

A query and a key of one node split their gate at the node's midpoint ``m``,

    G_i - G_j = (G_i - G_m) + (G_m - G_j),    G the running sum of g, in float64

Both terms are negative, so their float32 sum is as exact as the gate itself. A gate that no logit can
outweigh, such as ``-inf``, is a reset: it hides all earlier keys as the start of a document does, and ``G``
starts again from 0. A gate acts on the pairs that straddle it, so its gradient is a reverse running sum:

    dg_t = sum over s >= t of (ds's row sum at s - its column sum at s)
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.layout import Sizes, token_row
from seqmix.ops.kernels.configs import VECTOR
from seqmix.ops.kernels.launch import kernel, launch
from seqmix.ops.kernels.tiles import LOG2_E, Pointer, Scalar, Tile, load_scalars, program

# Pruned keys together hold less than e^-10 of a query's weight.
_PRUNING_MARGIN = 10.0
# In base 2, a logit this far below the row max has a weight of exactly 0 in float32.
_UNDERFLOW = tl.constexpr(160.0)
# Stands in for -inf across a reset, and can be taken from itself.
_NEVER = tl.constexpr(-1e36)


class Gates(NamedTuple):
    """Each query head's gates, in base 2."""

    cumsum: Tensor  # [B * HQ, padded] G
    first: Tensor  # [B * HQ, padded] each token's first visible key, resets included
    split: Tensor  # [B * HQ, levels, padded] each token's term at each level


@triton.jit
def _then(reset: Tile, total: Tile, next_reset: Tile, next_total: Tile) -> tl.tuple:
    """Join two runs of a sum that restarts. Each has the index of its last reset, or -1."""
    return tl.maximum(reset, next_reset), tl.where(next_reset < 0, total + next_total, next_total)


@triton.jit
def _cumsum(x: Tile, resets: Tile, before: Scalar) -> tl.tuple:
    """A running sum that is 0 at ``resets``: each last reset's index or -1, the sums, and the last sum."""
    index = tl.arange(0, x.shape[0])
    reset, total = tl.associative_scan((tl.where(resets, index, -1), tl.where(resets, 0.0, x)), 0, _then)
    total += tl.where(reset < 0, before, 0.0)
    return reset, total, tl.sum(tl.where(index == x.shape[0] - 1, total, 0.0))


@kernel
def path_fwd_gate_cumsum(
    g: Pointer,
    first: Pointer,
    scales: tl.tuple,
    gates: tl.tuple,
    scale: Scalar,
    length: Scalar,
    padded: Scalar,
    heads: Scalar,
    group: Scalar,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    before, last_reset = tl.zeros([], tl.float64), 0
    for start in range(0, padded, TILE):
        token = tl.minimum(start + tl.arange(0, TILE), padded - 1)
        inside = start + tl.arange(0, TILE) < padded
        visible = 0 if first is None else tl.load(first + token)
        row = token_row(head, start, length, heads * group)
        gate = load_scalars(g, row, heads * group, inside & (token < length) & (visible <= token)) * LOG2_E
        norms = scaling.norms_of(scales, head // group, token, heads)
        if scales.seq_idx is not None:
            is_usable = gate < float("inf")
            scaling.invalidate(norms, ~is_usable)
            gate = tl.where(is_usable, gate, 0.0)
        resets = (visible >= token) | (gate <= -2 * scaling.logit_bound(norms, scale) - _UNDERFLOW)
        reset, total, before = _cumsum(gate.to(tl.float64), resets, before)
        reset = tl.where(reset < 0, last_reset, start + reset)
        tl.store(gates.cumsum + head * padded + token, total, inside)
        tl.store(gates.first + head * padded + token, tl.maximum(reset, visible), inside)
        last_reset = tl.max(reset)


@kernel
def path_fwd_gate_split(
    gates: tl.tuple, padded: Scalar, levels: Scalar, CHUNK: tl.constexpr, TILE: tl.constexpr
) -> None:
    tile, head = program(tl.cdiv(padded, TILE))
    token = tile * TILE + tl.arange(0, TILE)
    inside, cumsum, first = token < padded, gates.cumsum + head * padded, gates.first + head * padded
    total, visible = tl.load(cumsum + token, inside, 0.0), tl.load(first + token, inside, 0)
    for level in range(levels):
        last_key = tl.minimum((((token // CHUNK >> level) | 1) << level) * CHUNK, padded) - 1
        since = (total - tl.load(cumsum + last_key)).to(tl.float32)
        as_key = tl.where(tl.load(first + last_key) <= token, -since, _NEVER)
        term = tl.where(token <= last_key, as_key, tl.where(visible <= last_key, since, _NEVER))
        tl.store(gates.split + (head * levels + level) * padded + token, term, inside)


def split_gates(
    g: Tensor, first: Tensor | None, scales: scaling.Scales, scale: float, sizes: Sizes, chunk: int
) -> Gates:
    rows, (length, padded, levels, heads, group) = len(g) * g.shape[2], sizes
    gates = Gates(
        g.new_empty(rows, padded, dtype=torch.float64),
        g.new_empty(rows, padded, dtype=torch.int32),
        g.new_empty(rows, levels, padded),
    )
    arguments = g, first, scales, gates, scale, length, padded, heads, group
    launch(path_fwd_gate_cumsum, rows, VECTOR, *arguments, TILE=VECTOR.tile)
    programs = rows * triton.cdiv(padded, VECTOR.tile)
    launch(path_fwd_gate_split, programs, VECTOR, gates, padded, levels, CHUNK=chunk, TILE=VECTOR.tile)
    return gates


@kernel
def path_fwd_prune(
    gates: tl.tuple,
    scales: tl.tuple,
    first_key: Pointer,
    margin: Scalar,
    count: Scalar,
    padded: Scalar,
    heads: Scalar,
    group: Scalar,
    TILE: tl.constexpr,
) -> None:
    """A binary search of ``count`` steps for each query."""
    tile, head = program(tl.cdiv(padded, TILE))
    token = tl.minimum(tile * TILE + tl.arange(0, TILE), padded - 1)
    cumsum = gates.cumsum + head * padded
    depth = tl.load(scaling.norms_of(scales, head // group, token, heads) + scaling.GAP) + margin
    highest = tl.load(cumsum + token) + depth
    low, high = tl.load(gates.first + head * padded + token), token
    for _ in range(count):
        middle = (low + high) // 2
        is_kept = (tl.load(cumsum + middle) <= highest) | (low >= high)
        low, high = tl.where(is_kept, low, middle + 1), tl.where(is_kept, middle, high)
    tl.store(first_key + head * padded + token, low)


def first_unpruned(gates: Gates, scales: scaling.Scales, sizes: Sizes) -> Tensor:
    """Raise each query's first visible key past those that the gate has emptied: ``[B * HQ, padded]``.

    If no logit exceeds ``U`` before the gate and every query has one of at least ``L``, keys whose gate is
    below ``L - U - ln T - 10`` are negligible. arXiv 2504.06949 takes ``L = -U``; the row max of the chunks'
    own logits gives a higher one, and ``scaling.GAP`` holds ``U - L``.
    """
    first_key, padded = torch.empty_like(gates.first), sizes.padded
    margin = (math.log(padded) + _PRUNING_MARGIN) * LOG2_E.value
    arguments = gates, scales, first_key, margin, padded.bit_length(), padded, sizes.heads, sizes.group
    programs = len(first_key) * triton.cdiv(padded, VECTOR.tile)
    launch(path_fwd_prune, programs, VECTOR, *arguments, TILE=VECTOR.tile)
    return first_key


@kernel
def path_bwd_dg(
    d_gates: Pointer,
    first: Pointer,
    dg: Pointer,
    length: Scalar,
    padded: Scalar,
    heads: Scalar,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    after = tl.zeros([], tl.float32)
    for done in range(0, length, TILE):
        token = length - 1 - done - tl.arange(0, TILE)
        # No pair straddles a reset: the sum restarts there and carries no rounding across.
        resets = tl.load(first + head * padded + token, token >= 0, 0) >= token
        _, total, after = _cumsum(tl.load(d_gates + head * padded + token, ~resets, 0.0), resets, after)
        tl.store(dg + token_row(head, token, length, heads), total, token >= 0)


def gate_gradient(d_gates: Tensor, gates: Gates, g: Tensor, sizes: Sizes) -> Tensor:
    """``dg`` from ``d_gates [B * HQ, levels + 1, padded]``: row sums and negated column sums."""
    dg = torch.empty_like(g)
    arguments = d_gates.sum(1), gates.first, dg, sizes.length, sizes.padded, g.shape[2]
    launch(path_bwd_dg, len(d_gates), VECTOR, *arguments, TILE=VECTOR.tile)
    return dg
