"""Filling the GPU when there are few sequences and heads, by cutting each sequence into parts.

A part acts on the state as ``S -> A S + B``, and on its gradient as ``dS -> A' dS + B~``. One scan of all
parts at once, from the state ``[0 | I]``, gives each part's ``[B | A]``. Chaining those gives the state at
which each part starts. No history is dropped, so this is exact with any decay or none.

If no state enters or leaves a sequence, nothing reads its first part's ``A`` or its last part's ``[B | A]``.
"""

import torch
import triton.language as tl

from seqmix.ops.kernels.configs import Formats, Gpu
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import Pointer, Scalar, cells, power_of_two, product, program
from seqmix.ops.linear.kernels.scan import state_cells

_MIN_CHUNKS = 8  # of a part
_MIN_PARTS = 8  # that a sequence must be long enough for
_MAX_PARTS = 32


def part_count(gpu: Gpu, formats: Formats, length: int, sequences: int, heads: int) -> int:
    """Into how many parts each sequence is cut, or 0 for none.

    Splitting more than doubles the work and adds four launches, so it pays only when most of the GPU would
    sit idle for long. No branch here reads a size, which would tie a compiled graph to it.
    """
    channels = 32 if formats.bounded == torch.float32 else 128  # of state keep one multiprocessor busy
    room = gpu.multiprocessors * channels // (sequences * heads * formats.value_size)
    most = length // (sequences * formats.chunk * _MIN_CHUNKS)
    parts = torch.sym_min(torch.sym_min(room, _MAX_PARTS), most)
    return parts * torch.sym_min(1, room // 3) * torch.sym_min(1, most // _MIN_PARTS)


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
    LOOP_TILE: tl.constexpr,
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
        summary, after = summaries + index * (K * (V + K)), tl.zeros_like(state)
        if LOOP_TILE < K:
            tl.debug_barrier()  # The state is read back, some key channels at a time.
        for key in range(0, K, LOOP_TILE):
            if LOOP_TILE == K:
                before = state
            else:
                before = tl.trans(
                    tl.load(cells(starts + (index * K + key) * V + channel, V, LOOP_TILE, TILE))
                )
            if offsets is None:
                transition = tl.trans(tl.load(cells(summary + V + key, V + K, K, LOOP_TILE)))
            else:
                transition = tl.load(cells(summary + V + key * (V + K), V + K, LOOP_TILE, K))
            size, shrink = power_of_two(tl.max(tl.abs(transition)))
            after += size * product(before, (transition * shrink).to(BOUNDED), None, PRECISION)
        if offsets is None:
            state = after + tl.load(state_cells(summaries, index, channel, K, V + K, TILE))
        else:
            state = after + tl.load(state_cells(offsets, index, channel, K, V, TILE))
