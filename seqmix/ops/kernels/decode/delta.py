"""A step of the delta rule, as one read and one write of the state.

    S <- exp(g) S        S <- S + k (beta (v - S' k))'        o = scale * S' q

The state is held transposed, so its rows are value channels and need nothing from each other.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.decode.feed import Progress
from seqmix.ops.decode.memory import DeltaMemory
from seqmix.ops.kernels.decode import settings
from seqmix.ops.kernels.decode.layout import (
    kernel,
    length_of,
    load_vector,
    place,
    settled_of,
    store_vector,
    store_vectors,
    unit,
)
from seqmix.ops.kernels.launch import launch, on_device
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, program


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    g: Tensor | None


@triton.jit
def _load_token(
    source: tl.tuple,
    at: Scalar,
    group: Scalar,
    value: Tile,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """k, some channels of v, beta and g, from a call's inputs or from the memory's rings."""
    g = 0.0
    if source.g is not None:
        g = tl.load(source.g + at).to(tl.float32)
    v = tl.load(source.v + at * V + value, value < V, 0.0).to(tl.float32)
    return load_vector(source.k, at // group, True, K, WIDTH), v, tl.load(source.beta + at).to(tl.float32), g


@triton.jit
def _absorb(state: Tile, k: Tile, v: Tile, beta: Scalar, g: Scalar, NORMALIZE: tl.constexpr) -> Tile:
    if NORMALIZE:
        k = unit(k)
    state *= tl.exp(g)
    return state + (beta * (v - tl.sum(state * k[None, :], 1)))[:, None] * k[None, :]


@kernel
def update_state(
    progress: tl.tuple,
    memory: tl.tuple,
    inputs: tl.tuple,
    out: Pointer,
    scale: Scalar,
    tokens: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    SINGLE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """``TILE`` value channels of one of ``heads`` value heads, ``group`` of which share a key head."""
    piece, head = program((V + TILE - 1) // TILE)
    value = piece * TILE + tl.arange(0, TILE)
    lines = head * V + (value if V % TILE == 0 else tl.minimum(value, V - 1))
    row = head // heads
    length, settled = length_of(progress.before, row), settled_of(progress.before, row)
    new_length, new_settled = length_of(progress.after, row), settled_of(progress.after, row)
    # Nothing waits for the state until a token's own loads are under way too.
    channel = tl.arange(0, WIDTH)[None, :]
    state = tl.load(
        memory.state + lines[:, None] * K + channel,
        channel < tl.where(settled > 0, 1, 0) * K,
        0.0,
        eviction_policy="evict_first",
    )

    if memory.k is not None:
        for position in range(settled, length):
            k, v, beta, g = _load_token(
                memory, place(head, position, slots, heads), group, value, K, V, WIDTH
            )
            state = _absorb(state, k, v, beta, g, NORMALIZE)
            if position + 1 == new_settled:
                store_vectors(memory.state, lines, value < V, K, state)

    for token in range(1 if SINGLE else tokens):
        at, position = place(head, token, tokens, heads), length + token
        q = load_vector(inputs.q, at // group, True, K, WIDTH)
        k, v, beta, g = _load_token(inputs, at, group, value, K, V, WIDTH)
        state = _absorb(state, k, v, beta, g, NORMALIZE)
        if position + 1 == new_settled:
            live = (value < V)[:, None] & (channel < K)
            tl.store(memory.state + lines[:, None] * K + channel, state, live, eviction_policy="evict_first")
        if NORMALIZE:
            q = unit(q)
        tl.store(out + at * V + value, scale * tl.sum(state * q[None, :], 1), value < V)

        if memory.k is not None:  # noqa: SIM102
            if position < new_length:
                slot = place(head, position, slots, heads)
                tl.store(memory.v + slot * V + value, v, value < V)
                if piece == 0:
                    tl.store(memory.beta + slot, beta)
                    if memory.g is not None:
                        tl.store(memory.g + slot, g)
                    if head % group == 0:
                        store_vector(memory.k, slot // group, K, k)


def delta_step(
    progress: Progress,
    memory: DeltaMemory,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float,
    normalize_qk: bool,
) -> Tensor:
    batch, tokens, heads, value_size = v.shape
    inputs = Inputs(
        q.contiguous(), k.contiguous(), v.contiguous(), beta.contiguous(), g if g is None else g.contiguous()
    )
    out, slots = v.new_empty(v.shape), 0 if memory.k is None else memory.k.shape[1]
    setting, width = settings.decode_settings(v).delta, settings.tile_width(k.shape[3])
    tile = setting.tile // width
    with on_device(v.device):
        launch(
            update_state,
            batch * heads * -(-value_size // tile),
            setting,
            *(progress, memory, inputs, out, scale, tokens, heads, heads // k.shape[2], slots),
            SINGLE=tokens == 1,
            NORMALIZE=normalize_qk,
            K=k.shape[3],
            V=value_size,
            WIDTH=width,
            TILE=tile,
        )
    return out
