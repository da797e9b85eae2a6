"""The forget gate: its share of each logit, the keys that it empties, and its gradient.

A query and a key of one node split their gate at the node's midpoint ``m``,

    G_i - G_j = (G_i - G_m) + (G_m - G_j)

Both terms are negative, so their float32 sum is as exact as the gate itself. A gate acts on the pairs that
straddle it, so its gradient is a reverse running sum:

    dg_t = sum over s >= t of (dlogit's row sum at s - its column sum at s)
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels import scaling
from seqmix.ops.attn.kernels.layout import NO_MAX, Sizes, real_tokens, token_row
from seqmix.ops.kernels.configs import VECTOR
from seqmix.ops.kernels.gates import gate_cumsum
from seqmix.ops.kernels.launch import kernel, launch
from seqmix.ops.kernels.tiles import LOG2_E, Pointer, Scalar, Tile, load_scalars, program

# Pruned keys together hold less than e^-10 of a query's weight.
_PRUNING_MARGIN = 10.0


@kernel
def path_fwd_gate_cumsum(
    g: Pointer,
    first: Pointer,
    g_cumsum: Pointer,
    length: Scalar,
    padded: Scalar,
    heads: Scalar,
    TILE: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    before = tl.zeros([], tl.float64)
    for start in range(0, padded, TILE):
        token = start + tl.arange(0, TILE)
        real = real_tokens(first, start, length, TILE)
        total = before + gate_cumsum(load_scalars(g, token_row(head, start, length, heads), heads, real))
        tl.store(g_cumsum + head * padded + token, total, token < padded)
        before = tl.sum(tl.where(token == start + TILE - 1, total, 0.0))


@kernel
def path_fwd_gate_split(
    g_cumsum: Pointer, gates: Pointer, padded: Scalar, levels: Scalar, CHUNK: tl.constexpr, TILE: tl.constexpr
) -> None:
    tile, head = program(tl.cdiv(padded, TILE))
    token = tile * TILE + tl.arange(0, TILE)
    inside = token < padded
    total = tl.load(g_cumsum + head * padded + token, inside, 0.0)
    for level in range(levels):
        midpoint = (((token // CHUNK >> level) | 1) << level) * CHUNK
        since = (total - tl.load(g_cumsum + head * padded + tl.minimum(midpoint, padded) - 1)).to(tl.float32)
        tl.store(
            gates + (head * levels + level) * padded + token,
            tl.where(token < midpoint, -since, since),
            inside,
        )


def split_gates(g: Tensor, first: Tensor, sizes: Sizes, chunk: int) -> tuple[Tensor, Tensor]:
    """``G [B * HQ, padded]`` and each token's term at each level, ``[B * HQ, levels, padded]``, in base 2."""
    batch, length, heads = g.shape
    g_cumsum = g.new_empty(batch * heads, sizes.padded, dtype=torch.float64)
    gates = g.new_empty(batch * heads, sizes.levels, sizes.padded)
    launch(
        path_fwd_gate_cumsum,
        batch * heads,
        VECTOR,
        g,
        first,
        g_cumsum,
        length,
        sizes.padded,
        heads,
        TILE=VECTOR.tile,
    )
    programs = batch * heads * triton.cdiv(sizes.padded, VECTOR.tile)
    launch(
        path_fwd_gate_split,
        programs,
        VECTOR,
        g_cumsum,
        gates,
        sizes.padded,
        sizes.levels,
        CHUNK=chunk,
        TILE=VECTOR.tile,
    )
    return g_cumsum, gates


def first_unpruned(
    g_cumsum: Tensor, first: Tensor, max_norm: Tensor, row_max: Tensor, scale: float
) -> Tensor:
    """Raise each query's first visible key past those that the gate has emptied: ``[B * HQ, padded]``.

    If no logit exceeds ``U`` before the gate and every query has one of at least ``L``, keys whose gate is
    below ``L - U - ln T - 10`` are negligible. arXiv 2504.06949 takes ``L = -U``; the ``row_max`` of the
    chunks' own logits give a higher one.
    """
    highest = max_norm[:, scaling.Q.value] * max_norm[:, scaling.K.value] * (abs(scale) * LOG2_E.value)
    lowest = torch.where(row_max > NO_MAX.value, row_max, math.inf).amin(1)
    margin = (math.log(g_cumsum.shape[1]) + _PRUNING_MARGIN) * LOG2_E.value
    depth = (highest[:, None] - lowest.view(len(max_norm), -1)).clamp_(min=0) + margin
    fallen = -g_cumsum
    return torch.searchsorted(fallen, fallen - depth.view(-1, 1), out_int32=True).clamp_(min=first)


@triton.jit
def _then(keep: Tile, total: Tile, next_keep: Tile, next_total: Tile) -> tl.tuple:
    return keep & next_keep, tl.where(next_keep, total + next_total, next_total)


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
        # No pair straddles a document's first token: the sum restarts there and carries no rounding across.
        straddled = (token >= 0) & (tl.load(first + token, token >= 0, 0) < token)
        change = tl.load(d_gates + head * padded + token, straddled, 0.0)
        unbroken, total = tl.associative_scan((straddled, change), 0, _then)
        total += tl.where(unbroken, after, 0.0)
        tl.store(dg + token_row(head, token, length, heads), total, token >= 0)
        after = tl.sum(tl.where(tl.arange(0, TILE) == TILE - 1, total, 0.0))


def gate_gradient(d_gates: Tensor, first: Tensor, g: Tensor, sizes: Sizes) -> Tensor:
    """``dg`` from ``d_gates [B * HQ, levels + 1, padded]``: row sums and negated column sums."""
    batch, length, heads = g.shape
    dg = torch.empty_like(g)
    launch(
        path_bwd_dg,
        batch * heads,
        VECTOR,
        d_gates.sum(1),
        first,
        dg,
        length,
        sizes.padded,
        heads,
        TILE=VECTOR.tile,
    )
    return dg
