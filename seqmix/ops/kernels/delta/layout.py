"""How sequences are cut into chunks.

A batch is treated as one row of packed sequences, each of which starts a chunk. A sequence's chunks take
consecutive slots from ``first_slot``, a closed form that needs no running sum and leaves at most one slot
spare for each sequence.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.launch import kernel, launch
from seqmix.ops.kernels.settings import ROWS, VECTOR
from seqmix.ops.kernels.tiles import Pointer, Scalar, cells


class Sizes(NamedTuple):
    """The run-time sizes that the kernels take, in this order."""

    length: int  # of the whole batch
    heads: int  # value heads
    shared: int  # value heads for each key head


def slot_count(length: int, sequences: int, chunk: int) -> int:
    return (length + (chunk - 1) * sequences) // chunk


@triton.jit
def sequence_span(boundaries: Pointer, sequence: Scalar, length: Scalar, CHUNK: tl.constexpr) -> tl.tuple:
    """A sequence's first slot, first token and end. They lie in range whatever the boundaries hold."""
    start = tl.minimum(tl.maximum(tl.load(boundaries + sequence), 0), length).to(tl.int64)
    end = tl.minimum(tl.load(boundaries + sequence + 1), length).to(tl.int64)
    return (start + (CHUNK - 1) * sequence) // CHUNK, start, end


@triton.jit
def chunk_span(spans: Pointer, slot: Scalar, CHUNK: tl.constexpr) -> tl.tuple:
    """A slot's first token, and which of its rows hold one."""
    return tl.load(spans + 2 * slot).to(tl.int64), tl.arange(0, CHUNK) < tl.load(spans + 2 * slot + 1)


@kernel
def _list_chunks(
    boundaries: Pointer, spans: Pointer, length: Scalar, CHUNK: tl.constexpr, TILE: tl.constexpr
) -> None:
    first_slot, start, end = sequence_span(boundaries, tl.program_id(0).to(tl.int64), length, CHUNK)
    for done in range(0, tl.cdiv(end - start, CHUNK), TILE):
        chunk = done + tl.arange(0, TILE)
        token = start + chunk * CHUNK
        tl.store(spans + 2 * (first_slot + chunk), token, token < end)
        tl.store(spans + 2 * (first_slot + chunk) + 1, end - token, token < end)


def list_chunks(boundaries: Tensor, spans: Tensor, length: int, chunk: int) -> None:
    """Fill the zeroed ``spans [slots, 2]``: each chunk's first token, and how many its sequence has left."""
    launch(
        _list_chunks, len(boundaries) - 1, VECTOR, boundaries, spans, length, CHUNK=chunk, TILE=VECTOR.tile
    )


@kernel
def _clear_padding(
    x: Pointer,
    boundaries: Pointer,
    sequences: Scalar,
    length: Scalar,
    heads: Scalar,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = length.to(tl.int64) * heads
    first = tl.maximum(tl.load(boundaries + sequences), 0).to(tl.int64) * heads
    for row in range(first + tl.program_id(0) * TILE, rows, tl.num_programs(0) * TILE):
        tl.store(cells(x + row * WIDTH, WIDTH, TILE, WIDTH), 0.0, (row + tl.arange(0, TILE) < rows)[:, None])


def new_rows(like: Tensor, heads: int, cu_seqlens: Tensor | None) -> Tensor:
    """Room for a result like ``like`` with ``heads`` heads. Padding is 0, since no chunk covers it."""
    batch, length, _, width = like.shape
    x = like.new_empty(batch, length, heads, width)
    if cu_seqlens is not None:
        programs = min(triton.cdiv(length * heads, 8 * ROWS.tile), 1024)
        launch(
            _clear_padding,
            programs,
            ROWS,
            x,
            cu_seqlens,
            len(cu_seqlens) - 1,
            length,
            heads,
            WIDTH=width,
            TILE=ROWS.tile,
        )
    return x
