"""The gradients of chunk_backward.py with the state on chip, for a segment: a run of one sequence's chunks.

The forward saved ``U``, and the state at which each segment starts. From there ``S <- decay S + K' (write *
U)`` repeats it exactly, in one product, so no chunk's ``S`` goes to memory. ``dS`` does, in the room of the
chunk's own ``dQ`` and ``dK``, which then overwrite it.

Given ``U``, key channels are independent, so a program owns ``TILE`` of them. It holds its tiles transposed,
which makes them the left operand of every product. Two programs fit on a multiprocessor, and each computes
while the other waits for its tiles. A walk in reverse, with ``dS`` on chip, would need all key channels in
one program, and is slower. ``lost`` is what rounding ``dL`` takes from the terms of ``dg``.
"""

import triton
import triton.language as tl
from triton.tools.ragged_tma import to_ragged_indices

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    COMPILED,
    Pointer,
    Scalar,
    Tile,
    TmaDescriptor,
    block,
    downcast,
    load_tokens,
    program,
)
from seqmix.ops.linear.kernels.chunk_forward import (
    ERASER,
    LEAST_KEY,
    LEAST_WRITE,
    QUERY,
    READ,
    RECALL,
    TOTAL,
    total_decay,
)
from seqmix.ops.linear.kernels.finish import LOST, OF_STATE, READS, SUMS, WRITTEN
from seqmix.ops.linear.kernels.layout import segment_span
from seqmix.ops.linear.kernels.levels import keep_columns, laid_like
from seqmix.ops.linear.kernels.scan import factor_row


@triton.jit
def _wide(x: Tile, like: Tile) -> Tile:
    """``x`` in float32, afresh, and in the registers' layout of the float32 ``like``.

    The compiler would keep one copy, in twice the registers, for all uses.
    """
    if COMPILED:
        widen: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        x = tl.inline_asm_elementwise(widen, "=r,=r,r,r,r", [x, like], tl.float32, False, 2)
    return x


@triton.jit
def _lower(x: Tile, DIAGONAL: tl.constexpr, DTYPE: tl.constexpr) -> Tile:
    """``x`` below the diagonal, or also on it, in ``DTYPE``. The masks of tiles.py would spill."""
    x, token = downcast(x, DTYPE), tl.arange(0, x.shape[0])[:, None]
    return keep_columns(x, tl.zeros_like(token), token + DIAGONAL, x)


@triton.jit
def _store(
    dqk: TmaDescriptor, place: tl.tuple, WHICH: tl.constexpr, column: Scalar, transposed: Tile
) -> None:
    x = tl.trans(transposed)
    dqk.store([place[0], place[1], WHICH, place[2], column], x.reshape(1, 1, 1, x.shape[0], x.shape[1]))


@kernel
def delta_bwd_segment(
    q: TmaDescriptor,
    k: TmaDescriptor,
    u_desc: TmaDescriptor,
    d_out: TmaDescriptor,
    dv_desc: TmaDescriptor,
    d_states: TmaDescriptor,
    dqk: TmaDescriptor,
    factor_rows: TmaDescriptor,
    factors: Pointer,
    cu_seqlens: Pointer,
    initial: Pointer,
    checkpoints: Pointer,
    sums: Pointer,
    sequences: Scalar,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    GATED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    SEGMENT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """``TILE`` key channels of one segment of one value head. ``delta_bwd_gates`` finishes its ``sums``."""
    DTYPE: tl.constexpr = dqk.dtype
    TILES: tl.constexpr = K // TILE
    tile, segment_head = program(TILES)
    head = (segment_head % heads).to(tl.int32)
    sequence, before, first_slot, start, tokens = segment_span(
        cu_seqlens, segment_head // heads, sequences, length, CHUNK, SEGMENT
    )
    if tokens <= 0:
        return
    if before > 0:
        saved = ((first_slot // SEGMENT).to(tl.int64) * heads + head) * TILES + tile
        state = tl.load(block(checkpoints, saved, TILE, V))
    elif initial is None:
        state = tl.zeros([TILE, V], tl.float32)
    else:
        state = tl.load(block(initial, (sequence * heads + head) * TILES + tile, TILE, V))

    column, key_column = head * K + tile * TILE, head // shared * K + tile * TILE
    count = tl.minimum(tl.cdiv(tokens, CHUNK), SEGMENT)
    for chunk in tl.range(count, num_stages=STAGES, disable_licm=True):
        index, place = (first_slot + chunk) * heads + head, to_ragged_indices(start, tokens, chunk * CHUNK)
        own_sums = sums + (index.to(tl.int64) * TILES + tile) * (SUMS * CHUNK) + tl.arange(0, CHUNK)

        between = 0.0
        if GATED:
            total = factor_row(factor_rows, index, TOTAL)
            between = tl.trans(total) - total
        decay = tl.exp2(between) * factor_row(factor_rows, index, LEAST_KEY)
        u = load_tokens(u_desc, place, head * V).to(DTYPE)
        do = load_tokens(d_out, place, head * V).to(DTYPE)
        dA = tl.dot(do, tl.trans(u)) * decay
        dA = _lower(dA * tl.trans(factor_row(factor_rows, index, QUERY)), 1, DTYPE)
        if dv_desc is not None:
            dv = load_tokens(dv_desc, place, head * V)
            exact = tl.dot(dv, tl.trans(u)) * decay * -tl.trans(factor_row(factor_rows, index, ERASER))
            dL = _lower(exact, 0, DTYPE)
        keys = tl.trans(load_tokens(k, place, key_column).to(DTYPE))
        if GATED and dv_desc is not None:
            lost = _lower((exact - _wide(dL, exact)) * tl.dot(tl.trans(keys), keys), 0, DTYPE)
            tl.store(own_sums + LOST * CHUNK, tl.sum(_wide(lost, exact), 1))

        # A tile that only products read would get a second buffer, and then one program would fill the chip.
        rounded = laid_like(laid_like(downcast(state, DTYPE), u), do)
        if dv_desc is not None:
            rounded = laid_like(rounded, dv)
        d_q = tl.dot(rounded, tl.trans(do)) * factor_row(factor_rows, index, READ)
        if dv_desc is not None:
            d_e = tl.dot(rounded, tl.trans(dv)) * -factor_row(factor_rows, index, RECALL)
        d_q = tl.dot(keys, tl.trans(dA), d_q)
        queries = tl.trans(load_tokens(q, place, key_column).to(DTYPE))
        reads, d_q = d_q * _wide(queries, d_q), downcast(d_q, DTYPE)
        if dv_desc is not None:
            d_e = tl.dot(keys, tl.trans(dL), d_e)
            reads += d_e * _wide(keys, d_e)
            if GATED:
                reads -= _wide(lost, reads)
            d_e = downcast(d_e, DTYPE)
        if GATED:
            tl.store(own_sums + READS * CHUNK, tl.sum(reads, 0))
            state *= total_decay(factors, index, CHUNK)

        if len(d_states.block_shape) == 2:  # as `delta_bwd_scan` stores it
            d_state = d_states.load([index * V, tile * TILE])
        else:
            d_state = d_states.load([place[0], place[1], 0, place[2], column]).reshape(V, TILE)
        d_state = laid_like(tl.trans(d_state), state)
        _store(dqk, place, 0, column, d_q)  # over dS
        of_state = tl.sum(state * d_state, 1)
        write = factor_row(factor_rows, index, LEAST_WRITE)
        d_k = tl.dot(d_state, tl.trans(u)) * write
        wide = _wide(keys, d_k)
        if GATED:
            tl.store(own_sums + OF_STATE * CHUNK, of_state + tl.sum(d_k * wide, 1))
        state = tl.dot(downcast(wide * write, DTYPE), u, state)
        d_k = tl.dot(queries, dA, d_k)
        if dv_desc is not None:
            d_k = tl.dot(keys, dL, d_k)
        _store(dqk, place, 1, column, downcast(d_k, DTYPE) if dv_desc is None else downcast(d_k, DTYPE) + d_e)
        tl.store(own_sums + WRITTEN * CHUNK, tl.sum(d_k * _wide(keys, d_k), 0))
