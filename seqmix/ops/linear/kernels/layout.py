"""How sequences are cut into chunks.

Every sequence starts a chunk, and its chunks take consecutive slots. In a dense batch each row takes the same
number, so nothing is listed and ``cu_seqlens`` and ``chunk_indices`` are None.

In a packed row a sequence's first slot is a closed form of its first token, which needs no running sum and
leaves at most one slot spare for each sequence. The padding takes slots like one more sequence, and the chunk
kernels write its zeros.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.kernels.configs import VECTOR
from seqmix.ops.kernels.launch import kernel, launch
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, store_rows


class Sizes(NamedTuple):
    """The run-time sizes that the kernels take, in this order."""

    length: int  # of one row
    heads: int  # value heads
    shared: int  # value heads for each key head


def slot_count(batch: int, length: int, cu_seqlens: Tensor | None, chunk: int) -> int:
    if cu_seqlens is None:
        return batch * ((length + chunk - 1) // chunk)
    return (length + (chunk - 1) * cu_seqlens.shape[0]) // chunk


@triton.jit
def _boundary(cu_seqlens: Pointer, sequence: Scalar, length: Scalar) -> Scalar:
    """A sequence's first token. It lies in range whatever the boundaries hold."""
    token = tl.minimum(tl.maximum(tl.load(cu_seqlens + sequence), 0), length)
    return tl.where(sequence == 0, 0, token).to(tl.int64)


@triton.jit
def _first_slot(start: Scalar, sequence: Scalar, CHUNK: tl.constexpr) -> Scalar:
    return (start + (CHUNK - 1) * sequence) // CHUNK


@triton.jit
def sequence_span(cu_seqlens: Pointer, sequence: Scalar, length: Scalar, CHUNK: tl.constexpr) -> tl.tuple:
    """A sequence's first slot, first token and end."""
    if cu_seqlens is None:
        first_slot, start, end = sequence * tl.cdiv(length, CHUNK), sequence * length, (sequence + 1) * length
    else:
        start, end = _boundary(cu_seqlens, sequence, length), _boundary(cu_seqlens, sequence + 1, length)
        first_slot = _first_slot(start, sequence, CHUNK)
    return first_slot, start, end


@triton.jit
def chunk_span(chunk_indices: Pointer, slot: Scalar, length: Scalar, CHUNK: tl.constexpr) -> tl.tuple:
    """A slot's first token, and how many its sequence has from there on: negated in the padding."""
    if chunk_indices is None:
        each = tl.cdiv(length, CHUNK)
        sequence, before = slot.to(tl.int32) // each, slot.to(tl.int32) % each * CHUNK
        start, tokens = sequence.to(tl.int64) * length + before, length - before
    else:
        start, tokens = tl.load(chunk_indices + 2 * slot).to(tl.int64), tl.load(chunk_indices + 2 * slot + 1)
    return start, tokens


@triton.jit
def segment_span(
    cu_seqlens: Pointer,
    index: Scalar,
    sequences: Scalar,
    length: Scalar,
    CHUNK: tl.constexpr,
    SEGMENT: tl.constexpr,
) -> tl.tuple:
    """Segments are laid out as if they were long chunks.

    This gives one's sequence, the segments before it there, its first slot and first token, and how many
    tokens the sequence has from there on. A spare segment has none.
    """
    SPAN: tl.constexpr = SEGMENT * CHUNK
    if cu_seqlens is None:
        sequence = index // tl.cdiv(length, SPAN)
    else:
        sequence, stop = tl.zeros_like(index), sequences.to(tl.int64)
        while stop - sequence > 1:
            middle = (sequence + stop) // 2
            is_reached = _first_slot(_boundary(cu_seqlens, middle, length), middle, SPAN) <= index
            sequence, stop = tl.where(is_reached, middle, sequence), tl.where(is_reached, stop, middle)
    before = index - sequence_span(cu_seqlens, sequence, length, SPAN)[0]
    first_slot, start, end = sequence_span(cu_seqlens, sequence, length, CHUNK)
    first_slot, start = first_slot + before * SEGMENT, start + before * SPAN
    return sequence, before, first_slot.to(tl.int32), start.to(tl.int32), (end - start).to(tl.int32)


@triton.jit
def clear_rows(base: Pointer, row: Scalar, row_stride: Scalar, rows: Tile, WIDTH: tl.constexpr) -> None:
    store_rows(base, row, row_stride, rows, WIDTH, tl.zeros([rows.shape[0], WIDTH], base.dtype.element_ty))


@kernel
def delta_fwd_chunk_indices(
    cu_seqlens: Pointer,
    chunk_indices: Pointer,
    sequences: Scalar,
    length: Scalar,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    padding = sequence == sequences
    start = _boundary(cu_seqlens, sequence, length)
    end = tl.where(padding, length, _boundary(cu_seqlens, tl.minimum(sequence + 1, sequences), length))
    first_slot, next_slot = _first_slot(start, sequence, CHUNK), _first_slot(end, sequence + 1, CHUNK)
    for done in range(first_slot, next_slot, TILE):
        slot = done + tl.arange(0, TILE)
        token = tl.minimum(start + (slot - first_slot) * CHUNK, end)
        tl.store(chunk_indices + 2 * slot, token, slot < next_slot)
        tl.store(chunk_indices + 2 * slot + 1, tl.where(padding, token - end, end - token), slot < next_slot)


def prepare_chunk_indices(cu_seqlens: Tensor, chunk_indices: Tensor, length: int, chunk: int) -> None:
    """Fill ``chunk_indices [slots, 2]`` with what ``chunk_span`` returns. A spare slot has 0 tokens."""
    sequences = cu_seqlens.shape[0] - 1
    launch(
        delta_fwd_chunk_indices,
        sequences + 1,
        VECTOR,
        *(cu_seqlens, chunk_indices, sequences, length),
        CHUNK=chunk,
        TILE=VECTOR.tile,
    )
