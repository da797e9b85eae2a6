"""Fitting queries, keys and logit gradients into float16, which rounds 8 times more finely than bfloat16.

Reflections never lengthen a vector. So one power of two, taken from the longest query or key, bounds every
level of the tree. The logit gradients are bounded likewise, by ``2 |d_out| |v| + |d_lse|``.

Each key head of each document has scales of its own. A query meets only keys of its document, so in a packed
row every scale here is a vector, with one number for each row of a tile. In a dense row it is a scalar.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.configs import VECTOR
from seqmix.ops.kernels.launch import kernel, launch
from seqmix.ops.kernels.tiles import LOG2_E, Pointer, Scalar, Tile, power_of_two

# The columns of ``max_norm``. The first four are the norms of a document's longest vectors.
Q, K, V, D_OUT = (tl.constexpr(column) for column in range(4))
GAP = tl.constexpr(4)  # for pruning: how far a query's row max may lie below ``logit_bound``
INVALID = tl.constexpr(5)  # NaN if the document held a number that had to be cleared, else 0
D_LSE = tl.constexpr(6)  # the largest gradient of an lse
COLUMNS = tl.constexpr(8)

# The tree holds queries and keys up to this long, which leaves room above for sums and below for short ones.
REACH = tl.constexpr(2.0**12)


class Scales(NamedTuple):
    """A packed row's padding counts as one more document."""

    max_norm: Tensor  # [documents, B * H, COLUMNS]
    seq_idx: Tensor | None  # [padded] each token's document, in a packed row


@kernel
def path_start_scales(max_norm: Pointer, earlier: Pointer, count: Scalar, TILE: tl.constexpr) -> None:
    cell = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    tl.store(max_norm + cell, 0.0 if earlier is None else tl.load(earlier + cell, cell < count), cell < count)


def start_scales(max_norm: Tensor, earlier: Tensor | None, seq_idx: Tensor | None) -> Scales:
    """Fill ``max_norm`` with zeros or the forward's. torch's own kernels would take the host far longer."""
    count = max_norm.numel()
    launch(
        path_start_scales, triton.cdiv(count, VECTOR.tile), VECTOR, max_norm, earlier, count, TILE=VECTOR.tile
    )
    return Scales(max_norm, seq_idx)


@triton.jit
def norms_of(scales: tl.tuple, key_head: Scalar, token: Tile, heads: Scalar) -> Pointer:
    """The row of ``max_norm`` for these tokens, or for each of them."""
    if scales.seq_idx is None:
        return scales.max_norm + key_head * COLUMNS
    else:
        return scales.max_norm + (tl.load(scales.seq_idx + token).to(tl.int64) * heads + key_head) * COLUMNS


@triton.jit
def by_row(x: Tile) -> Tile:
    """A scale that broadcasts over the rows of a tile."""
    if len(x.shape) == 0:
        return x
    else:
        return x[:, None]


@triton.jit
def raise_to(norms: Pointer, COLUMN: tl.constexpr, x: Tile) -> None:
    """Raise a column to the largest finite ``x``. A maximum does not depend on the order of the atomics."""
    x = tl.where((x > 0) & (x < float("inf")), x, 0.0)
    if len(norms.shape) == 0:
        tl.atomic_max(norms + COLUMN, tl.max(x), sem="relaxed")
    else:
        # Most tiles hold one document, and so need one atomic.
        address = norms.to(tl.int64)
        in_last = address == tl.max(address)
        x = tl.where(in_last, tl.max(tl.where(in_last, x, 0.0)), x)
        is_needed = ~in_last | (tl.arange(0, x.shape[0]) == x.shape[0] - 1)
        tl.atomic_max(norms + COLUMN, x, is_needed, sem="relaxed")


@triton.jit
def invalidate(norms: Pointer, tokens: Tile) -> None:
    """Make NaN of all results for the documents of these tokens."""
    tl.store(norms + INVALID, float("nan"), tokens)


@triton.jit
def unless_invalid(norms: Pointer, x: Tile) -> Tile:
    """``x``, which is a result or the last factor on one, or NaN."""
    if len(norms.shape) > 0:
        x += tl.load(norms + INVALID)
    return x


@triton.jit
def logit_bound(norms: Pointer, scale: Scalar) -> Tile:
    """No logit is larger in size before the gate, in base 2."""
    return tl.load(norms + Q) * (tl.abs(scale) * LOG2_E) * tl.load(norms + K)


@triton.jit
def _unit(norms: Pointer, COLUMN: tl.constexpr) -> Tile:
    """A power of two that no vector of this kind exceeds in length."""
    length = tl.load(norms + COLUMN)
    return 2 * power_of_two(tl.where(length > 0, tl.maximum(length, 2.0**-50), 1.0))[0]


@triton.jit
def tree_scales(norms: Pointer, scale: Scalar) -> tl.tuple:
    """What queries and keys are multiplied by. Queries take all of ``scale`` but a power of two."""
    remainder = scale * LOG2_E * power_of_two(tl.abs(scale) * (2 * LOG2_E))[1]
    return by_row(remainder * REACH / _unit(norms, Q)), by_row(1 / _unit(norms, K) * REACH)


@triton.jit
def logit_factor(norms: Pointer, scale: Scalar) -> Tile:
    """From a product of the tree's vectors to a logit in base 2.

    It is a power of two, so a row max cancels exactly even in a fused multiply-add, however large it is.
    """
    factor = power_of_two(tl.abs(scale) * (2 * LOG2_E))[0]
    return tl.maximum(factor * (_unit(norms, Q) / REACH) * (_unit(norms, K) / REACH), 2.0**-120)


@triton.jit
def gradient_boost(norms: Pointer) -> Tile:
    """The factor that every gradient inside the tree carries."""
    return 2.0**14 / _unit(norms, V) / _unit(norms, D_OUT)


def make_room_for_d_lse(max_norm: Tensor) -> None:
    """Raise the norm of ``d_out`` until ``gradient_boost`` allows for ``d_lse`` too."""
    v, d_out, d_lse = (max_norm[..., column.value] for column in (V, D_OUT, D_LSE))
    d_out.copy_(d_out.maximum(d_lse / v.masked_fill(v == 0, 1.0).clamp(min=2.0**-50)))


@triton.jit
def gradient_unit(norms: Pointer, scale: Scalar) -> Tile:
    """From a gradient inside the tree to the true gradient of the tree's vector."""
    return unless_invalid(norms, logit_factor(norms, scale) / LOG2_E / gradient_boost(norms))
