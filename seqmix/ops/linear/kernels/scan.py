"""The scan over a sequence's chunks, forward and backward, in the factors of chunk_forward.py.

    U  = A_kk (size * (V - recall * (E S)))      dU = A_qk' dO + write * (K dS)
    O  = read * (Q S) + A_qk U                   F  = A_kk' dU                      dV = size * F
    S <- decay S + K' (write * U)                dS <- decay dS + Q' (read * dO) - E' (recall * dV)

In the delta rule ``E`` is ``K``. With a gate for each channel, the vectors come decayed and ``decay`` is
diagonal. With no erase term there is no ``A_kk``: ``U = V`` and ``dV = F = dU``.

Value channels are independent, so a program owns ``TILE`` of them. It holds everything transposed, which
makes its own tiles the left operand of every product and keeps them in registers.

Tensors that run along time come as ragged descriptors, which stop at the end of each sequence.
A sequence may be cut into ``parts`` that run side by side; see split.py.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import to_ragged_indices

from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    COMPILED,
    Pointer,
    Scalar,
    Tile,
    TmaDescriptor,
    downcast,
    load_tokens,
    power_of_two,
    product,
    program,
    store_tokens,
)
from seqmix.ops.linear.kernels.chunk_forward import FACTORS, READ, RECALL, SIZE, WRITE, total_decay
from seqmix.ops.linear.kernels.layout import sequence_span


class Vectors(NamedTuple):
    """q, k and any erase term; or, with a gate for each channel, what channel_forward.py makes of them."""

    total: Tensor | None  # [slots * HV, K] exp(G_last)
    q: Tensor  # [B, T, HV, K] Q * exp(G)
    k: Tensor  # [B, T, HV, K] K * exp(G_last - G)
    erase: Tensor | None = None  # [B, T, HV, K] E * exp(G)


@triton.jit
def _decay(total: TmaDescriptor, factors: Pointer, index: Scalar, CHUNK: tl.constexpr) -> Tile:
    return total_decay(factors, index, CHUNK) if total is None else total.load([index, 0])


@triton.jit
def _operand(x: Tile, SINGLE: tl.constexpr) -> Tile:
    """A tile that only products read gets a second buffer. Any other use leaves it a ``SINGLE`` one."""
    if COMPILED and SINGLE:
        tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)
    return x


@triton.jit
def _square(squares: TmaDescriptor, index: Scalar, SINGLE: tl.constexpr) -> Tile:
    return _operand(squares.load([index * squares.block_shape[0], 0]), SINGLE)


@triton.jit
def _update(state: Tile, a: Tile, b: Tile, PRECISION: tl.constexpr) -> Tile:
    """``state + a b``. A wide state leaves no registers for a second sum, so it is scaled in place."""
    if b.dtype == tl.float16 and state.shape[1] > 128:
        largest = tl.maximum(tl.max(tl.abs(a), 1) * 2.0**-14, tl.max(tl.abs(state), 1) * 2.0**-100)
        size, shrink = power_of_two(largest[:, None])
        state = tl.dot(downcast(a * shrink, tl.float16), b, state * shrink) * size
    else:
        state = product(a, b, state, PRECISION)
    return state


@triton.jit
def _store(target: TmaDescriptor, place: tl.tuple, column: Scalar, transposed: Tile) -> None:
    store_tokens(target, place, column, tl.trans(transposed.to(target.dtype)))


@triton.jit
def factor_row(factor_rows: TmaDescriptor, index: Scalar, ROW: tl.constexpr) -> Tile:
    return factor_rows.load([index * FACTORS + ROW, 0])


@triton.jit
def state_cells(
    states: Pointer, index: Scalar, channel: Scalar, K: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> Tile:
    """The addresses of ``TILE`` channels of one of several ``[K, WIDTH]`` states, transposed."""
    return (
        states
        + index * (K * WIDTH)
        + ((channel + tl.arange(0, TILE))[:, None] + tl.arange(0, K)[None, :] * WIDTH)
    )


@triton.jit
def _part(
    cu_seqlens: Pointer, index: Scalar, length: Scalar, heads: Scalar, parts: Scalar, CHUNK: tl.constexpr
) -> tl.tuple:
    """For state ``index`` of ``[sequences, parts, heads]``: the first slot, token count and first token.

    Last comes the number of the sequence's chunks before it.
    """
    first_slot, start, end = sequence_span(cu_seqlens, index // heads // parts, length, CHUNK)
    share = tl.cdiv(tl.cdiv(end - start, CHUNK), parts)
    before = index // heads % parts * share
    start += before * CHUNK
    tokens = tl.maximum(tl.minimum(end - start, share * CHUNK), 0)
    return (first_slot + before).to(tl.int32), tokens.to(tl.int32), start.to(tl.int32), before.to(tl.int32)


@kernel
def delta_fwd_scan(
    q: TmaDescriptor,
    k: TmaDescriptor,
    erase: TmaDescriptor,
    v: TmaDescriptor,
    A_kk: TmaDescriptor,
    A_qk: TmaDescriptor,
    factor_rows: TmaDescriptor,
    total: TmaDescriptor,
    factors: Pointer,
    cu_seqlens: Pointer,
    initial: Pointer,
    final: Pointer,
    out: TmaDescriptor,
    states: TmaDescriptor,
    state_sizes: Pointer,
    u_desc: TmaDescriptor,
    checkpoints: Pointer,
    parts: Scalar,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    WIDTH: tl.constexpr,
    SEGMENT: tl.constexpr,
    INNER: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
    SINGLE: tl.constexpr,
) -> None:
    """Write whichever are given of: the ``final`` state, ``out``, each chunk's incoming state, and U.

    ``checkpoints`` gets the incoming state of each ``SEGMENT`` chunks but a sequence's first.

    The state has ``WIDTH`` channels. With no ``initial`` state the first ``V`` start as 0, and any others,
    which get no values, as the identity. With ``INNER``, only the summaries between parts are needed.
    """
    tile, sequence_head = program(WIDTH // TILE)
    channel, head = tile * TILE, (sequence_head % heads).to(tl.int32)
    first_slot, tokens, start, before = _part(cu_seqlens, sequence_head, length, heads, parts, CHUNK)
    if INNER:
        part = sequence_head // heads % parts
        tokens = tl.where((part == parts - 1) | ((part == 0) & (channel >= V)), 0, tokens)
    if initial is None:
        state = tl.where((channel - V + tl.arange(0, TILE))[:, None] == tl.arange(0, K)[None, :], 1.0, 0.0)
    else:
        state = tl.load(state_cells(initial, sequence_head, channel, K, WIDTH, TILE))

    # Channels past V load from beyond the last head, where there are only zeros.
    key_column, value_column = head // shared * K, tl.where(channel < V, head * V + channel, heads * V)
    for chunk in tl.range(0, tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        index, place = (first_slot + chunk) * heads + head, to_ragged_indices(start, tokens, chunk * CHUNK)
        keys = _operand(load_tokens(k, place, key_column), SINGLE)
        u = tl.trans(load_tokens(v, place, value_column))
        if A_kk is not None:
            erasers = keys if erase is None else _operand(load_tokens(erase, place, head * K), SINGLE)
            u -= factor_row(factor_rows, index, RECALL) * product(state, tl.trans(erasers), None, PRECISION)
            u *= factor_row(factor_rows, index, SIZE)
            u = product(u, tl.trans(_square(A_kk, index, SINGLE)), None, PRECISION)
        if out is not None:
            queries = _operand(load_tokens(q, place, key_column), SINGLE)
            result = factor_row(factor_rows, index, READ) * product(state, tl.trans(queries), None, PRECISION)
            result = product(u, tl.trans(_square(A_qk, index, SINGLE)), result, PRECISION)
            _store(out, place, value_column, result)
        if states is not None:
            kept = state
            if state_sizes is not None:
                size, shrink = power_of_two(tl.max(tl.abs(state), 1))
                tl.store(state_sizes + index.to(tl.int64) * V + channel + tl.arange(0, TILE), size)
                kept = state * shrink[:, None]
            states.store([index * V + channel, 0], kept.to(states.dtype))
        if u_desc is not None:
            _store(u_desc, place, value_column, u)
        if checkpoints is not None:  # noqa: SIM102
            if (before + chunk) % SEGMENT == 0 and before + chunk > 0:
                saved = ((first_slot + chunk) // SEGMENT).to(tl.int64) * heads + head
                tl.store(state_cells(checkpoints, saved, channel, K, V, TILE), state)
        state *= _decay(total, factors, index, CHUNK)
        state = _update(state, factor_row(factor_rows, index, WRITE) * u, keys, PRECISION)

    if final is not None:
        tl.store(state_cells(final, sequence_head, channel, K, WIDTH, TILE), state)


@kernel
def delta_bwd_scan(
    q: TmaDescriptor,
    k: TmaDescriptor,
    erase: TmaDescriptor,
    d_out: TmaDescriptor,
    A_kk: TmaDescriptor,
    A_qk: TmaDescriptor,
    factor_rows: TmaDescriptor,
    total: TmaDescriptor,
    factors: Pointer,
    cu_seqlens: Pointer,
    d_final: Pointer,
    d_initial: Pointer,
    d_states: TmaDescriptor,
    f_desc: TmaDescriptor,
    parts: Scalar,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
    SINGLE: tl.constexpr,
) -> None:
    """Write whichever are given of: ``d_initial``, the gradient of each chunk's outgoing state, and dV.

    With a gate for each channel it writes F in place of dV. ``d_states`` has rows for each slot and head, or
    else planes of tokens, which take ``CHUNK`` value channels each.
    """
    tile, sequence_head = program(V // TILE)
    channel, head = tile * TILE, (sequence_head % heads).to(tl.int32)
    first_slot, tokens, start, _ = _part(cu_seqlens, sequence_head, length, heads, parts, CHUNK)
    if d_final is None:
        d_state = tl.zeros([TILE, K], tl.float32)
    else:
        d_state = tl.load(state_cells(d_final, sequence_head, channel, K, V, TILE))

    key_column, value_column = head // shared * K, head * V + channel
    count = tl.cdiv(tokens, CHUNK)
    for done in tl.range(0, count, num_stages=STAGES):
        chunk = count - 1 - done
        index, place = (first_slot + chunk) * heads + head, to_ragged_indices(start, tokens, chunk * CHUNK)
        keys = _operand(load_tokens(k, place, key_column), SINGLE)
        queries = _operand(load_tokens(q, place, key_column), SINGLE)
        do = tl.trans(_operand(load_tokens(d_out, place, value_column), SINGLE))

        if d_states is not None:
            kept = d_state.to(d_states.dtype)
            if len(d_states.block_shape) == 2:
                d_states.store([index * V + channel, 0], kept)
            else:
                corner = [place[0], place[1], channel // CHUNK, place[2], head * K]
                d_states.store(corner, kept.reshape(1, 1, TILE // CHUNK, CHUNK, K))
        du = factor_row(factor_rows, index, WRITE) * product(d_state, tl.trans(keys), None, PRECISION)
        du = product(do, _square(A_qk, index, SINGLE), du, PRECISION)
        f = du if A_kk is None else product(du, _square(A_kk, index, SINGLE), None, PRECISION)
        dv = f if A_kk is None else factor_row(factor_rows, index, SIZE) * f
        if f_desc is not None:
            _store(f_desc, place, value_column, dv if total is None else f)
        d_state *= _decay(total, factors, index, CHUNK)
        d_state = _update(d_state, factor_row(factor_rows, index, READ) * do, queries, PRECISION)
        if A_kk is not None:
            erasers = keys if erase is None else _operand(load_tokens(erase, place, head * K), SINGLE)
            d_state = _update(d_state, -factor_row(factor_rows, index, RECALL) * dv, erasers, PRECISION)

    if d_initial is not None:
        tl.store(state_cells(d_initial, sequence_head, channel, K, V, TILE), d_state)
