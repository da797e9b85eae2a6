"""The scan over a sequence's chunks, forward and backward, in the factors of chunks.py.

    U  = mixing (beta * (V - recall * (K S)))             dU = scores' dO + write * (K dS)
    O  = read * (Q S) + scores U                          F  = mixing' dU
    S <- fade S + K' (write * U)                          dS <- fade dS + Q' (read * dO) - K' (beta recall * F)

Value channels are independent, so a program owns ``TILE`` of them. It holds everything transposed, which
makes its own tiles the left operand of every product and keeps them in registers.

A sequence may be cut into ``parts`` that run side by side; see split.py.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.delta.chunks import BETA, READ, RECALL, WRITE, factor, fade_of
from seqmix.ops.kernels.delta.layout import sequence_span
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import (
    Pointer,
    Scalar,
    Tile,
    block,
    cells,
    load_rows,
    product,
    program,
    store_rows,
)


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
    boundaries: Pointer, index: Scalar, length: Scalar, heads: Scalar, parts: Scalar, CHUNK: tl.constexpr
) -> tl.tuple:
    """For state ``index`` of ``[sequences, parts, heads]``: the first slot, token count and first token."""
    first_slot, start, end = sequence_span(boundaries, index // heads // parts, length, CHUNK)
    share = tl.cdiv(tl.cdiv(end - start, CHUNK), parts)
    before = index // heads % parts * share
    start += before * CHUNK
    return first_slot + before, tl.maximum(tl.minimum(end - start, share * CHUNK), 0).to(tl.int32), start


@kernel
def scan_forward(
    q: Pointer,
    k: Pointer,
    v: Pointer,
    chunks: tl.tuple,
    boundaries: Pointer,
    initial: Pointer,
    final: Pointer,
    out: Pointer,
    states: Pointer,
    updates: Pointer,
    parts: Scalar,
    length: Scalar,
    heads: Scalar,
    shared: Scalar,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Write whichever of these are given: the ``final`` state, ``out``, each chunk's incoming state and ``U``.

    The state has ``WIDTH`` channels. With no ``initial`` state the first ``V`` start as 0, and any others,
    which get no values, as the identity.
    """
    tile, sequence_head = program(WIDTH // TILE)
    channel, head = tile * TILE, sequence_head % heads
    first_slot, tokens, start = _part(boundaries, sequence_head, length, heads, parts, CHUNK)
    if initial is None:
        state = tl.where((channel - V + tl.arange(0, TILE))[:, None] == tl.arange(0, K)[None, :], 1.0, 0.0)
    else:
        state = tl.load(state_cells(initial, sequence_head, channel, K, WIDTH, TILE))

    for chunk in tl.range(0, tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        index = (first_slot + chunk) * heads + head
        live = chunk * CHUNK + tl.arange(0, CHUNK) < tokens
        row = (start + chunk * CHUNK) * heads + head
        key_row = (start + chunk * CHUNK) * (heads // shared) + head // shared
        keys = load_rows(k, key_row, heads // shared, live, K)
        values = tl.trans(load_rows(v + channel, row, heads, live & (channel < V), V, TILE))
        mixing = tl.load(block(chunks.mixing, index, CHUNK, CHUNK))
        beta = tl.load(factor(chunks.factors, index, BETA, CHUNK))
        recall = tl.load(factor(chunks.factors, index, RECALL, CHUNK))
        write = tl.load(factor(chunks.factors, index, WRITE, CHUNK))

        surprise = values - recall[None, :] * product(state, tl.trans(keys), None, PRECISION)
        update = product(beta[None, :] * surprise, tl.trans(mixing), None, PRECISION)
        if out is not None:
            queries = load_rows(q, key_row, heads // shared, live, K)
            scores = tl.load(block(chunks.scores, index, CHUNK, CHUNK))
            read = tl.load(factor(chunks.factors, index, READ, CHUNK))
            result = read[None, :] * product(state, tl.trans(queries), None, PRECISION)
            result = product(update, tl.trans(scores), result, PRECISION).to(out.dtype.element_ty)
            store_rows(out + channel, row, heads, live, V, tl.trans(result))
        if states is not None:
            tl.store(cells(states + (index * V + channel) * K, K, TILE, K), state)
            tl.store(cells(updates + (index * V + channel) * CHUNK, CHUNK, TILE, CHUNK), update)
        state = product(
            write[None, :] * update, keys, state * fade_of(chunks.factors, index, CHUNK), PRECISION
        )

    if final is not None:
        tl.store(state_cells(final, sequence_head, channel, K, WIDTH, TILE), state)


@kernel
def scan_backward(
    q: Pointer,
    k: Pointer,
    d_out: Pointer,
    chunks: tl.tuple,
    boundaries: Pointer,
    d_final: Pointer,
    d_initial: Pointer,
    d_states: Pointer,
    solved: Pointer,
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
) -> None:
    """Write ``d_initial`` and, if ``d_states`` is given, the gradient of each chunk's outgoing state and F."""
    tile, sequence_head = program(V // TILE)
    channel, head = tile * TILE, sequence_head % heads
    first_slot, tokens, start = _part(boundaries, sequence_head, length, heads, parts, CHUNK)
    if d_final is None:
        d_state = tl.zeros([TILE, K], tl.float32)
    else:
        d_state = tl.load(state_cells(d_final, sequence_head, channel, K, V, TILE))

    count = tl.cdiv(tokens, CHUNK)
    for done in tl.range(0, count, num_stages=STAGES):
        chunk = count - 1 - done
        index = (first_slot + chunk) * heads + head
        live = chunk * CHUNK + tl.arange(0, CHUNK) < tokens
        row = (start + chunk * CHUNK) * heads + head
        key_row = (start + chunk * CHUNK) * (heads // shared) + head // shared
        queries = load_rows(q, key_row, heads // shared, live, K)
        keys = load_rows(k, key_row, heads // shared, live, K)
        upstream = tl.trans(load_rows(d_out + channel, row, heads, live, V, TILE))
        mixing = tl.load(block(chunks.mixing, index, CHUNK, CHUNK))
        scores = tl.load(block(chunks.scores, index, CHUNK, CHUNK))
        erase = -tl.load(factor(chunks.factors, index, BETA, CHUNK)) * tl.load(
            factor(chunks.factors, index, RECALL, CHUNK)
        )
        read = tl.load(factor(chunks.factors, index, READ, CHUNK))
        write = tl.load(factor(chunks.factors, index, WRITE, CHUNK))

        d_update = write[None, :] * product(d_state, tl.trans(keys), None, PRECISION)
        f = product(product(upstream, scores, d_update, PRECISION), mixing, None, PRECISION)
        if d_states is not None:
            tl.store(cells(d_states + (index * V + channel) * K, K, TILE, K), d_state)
            store_rows(solved + channel, row, heads, live, V, tl.trans(f.to(solved.dtype.element_ty)))
        d_state = product(
            read[None, :] * upstream, queries, d_state * fade_of(chunks.factors, index, CHUNK), PRECISION
        )
        d_state = product(erase[None, :] * f, keys, d_state, PRECISION)

    tl.store(state_cells(d_initial, sequence_head, channel, K, V, TILE), d_state)
