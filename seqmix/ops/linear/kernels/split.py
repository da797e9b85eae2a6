"""Filling the GPU when there are few sequences and heads, by cutting each sequence into parts.

A part acts on the state as ``S -> A S + B``, and on its gradient as ``dS -> A' dS + B~``. One scan of all
parts at once, from the state ``[0 | I]``, gives each part's ``[B | A]``. Chaining those gives the state at
which each part starts. No history is dropped, so this is exact with any decay or none.
"""

import torch
import triton.language as tl

from seqmix.ops.kernels.configs import Formats, Gpu
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import Pointer, Scalar, cells, power_of_two, product, program
from seqmix.ops.linear.kernels.scan import state_cells

_CHANNELS = 128  # of state keep one multiprocessor busy
_MIN_CHUNKS = 8
_MAX_PARTS = 32


def part_count(gpu: Gpu, formats: Formats, length: int, sequences: int, heads: int) -> int:
    """Into how many parts each sequence is cut, or 0 for none.

    Splitting more than doubles the work, so it pays only when most of the GPU would sit idle. No branch here
    reads a size, which would tie a compiled graph to it.
    """
    if formats.key_size * formats.bounded.itemsize > 256:  # A part's A would not fit on the chip.
        return 0
    room = gpu.multiprocessors * _CHANNELS // (sequences * heads * formats.value_size)
    parts = torch.sym_min(
        torch.sym_min(room, _MAX_PARTS), length // (sequences * formats.chunk * _MIN_CHUNKS)
    )
    return parts * torch.sym_min(1, room // 3) * torch.sym_min(1, parts // 2)


@kernel
def delta_scan_chain(
    summaries: Pointer,
    offsets: Pointer,
    initial: Pointer,
    starts: Pointer,
    parts: Scalar,
    heads: Scalar,
    BOUNDED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The state at each start; or, with each part's ``B~`` as ``offsets``, its gradient at each end."""
    tile, sequence_head = program(V // TILE)
    channel = tile * TILE
    if initial is None:
        state = tl.zeros([TILE, K], tl.float32)
    else:
        state = tl.load(state_cells(initial, sequence_head, channel, K, V, TILE))
    for done in range(parts):
        part = done if offsets is None else parts - 1 - done
        index = (sequence_head // heads * parts + part) * heads + sequence_head % heads
        tl.store(state_cells(starts, index, channel, K, V, TILE), state)
        transition = tl.load(cells(summaries + index * (K * (V + K)) + V, V + K, K, K))
        size, shrink = power_of_two(tl.max(tl.abs(transition)))
        transition = (transition * shrink).to(BOUNDED)
        if offsets is None:
            state = size * product(state, tl.trans(transition), None, PRECISION)
            state += tl.load(state_cells(summaries, index, channel, K, V + K, TILE))
        else:
            state = size * product(state, transition, None, PRECISION)
            state += tl.load(state_cells(offsets, index, channel, K, V, TILE))
