"""A step of linear attention or of the delta rule, as one read and one write of the state.

    S <- diag(exp(g)) S        S <- S + k (v - S' erase)'  or  S + beta k (v - S' k)'        o = scale * S' q

The state is held transposed, so its rows are value channels and need nothing from each other.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.backends import on_device
from seqmix.ops.custom_op import present
from seqmix.ops.kernels.decode import (
    committed_of,
    kernel,
    length_of,
    load_vector,
    place,
    store_vector,
    store_vectors,
    tile_width,
    unit,
)
from seqmix.ops.kernels.launch import launch
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, program
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, gates_channels
from seqmix.ops.linear.kernels.configs import DECODE
from seqmix.ops.state import CacheSeqlens


@triton.jit
def _load_token(
    source: tl.tuple,
    at: Scalar,
    group: Scalar,
    value: Tile,
    BY_CHANNEL: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """k, some channels of v, beta, g and erase, from a call's inputs or from the cache's rings."""
    k = load_vector(source.k, at // group, True, K, WIDTH)
    beta, g, erase = 1.0, 0.0, k
    if source.beta is not None:
        beta = tl.load(source.beta + at).to(tl.float32)
    if BY_CHANNEL:
        g = load_vector(source.g, at, True, K, WIDTH)
    elif source.g is not None:
        g = tl.load(source.g + at).to(tl.float32)
    if source.erase is not None:
        erase = load_vector(source.erase, at, True, K, WIDTH)
    return k, tl.load(source.v + at * V + value, value < V, 0.0).to(tl.float32), beta, g, erase


@triton.jit
def _absorb(state: Tile, token: tl.tuple, source: tl.tuple, NORMALIZE: tl.constexpr) -> Tile:
    k, v, beta, g, erase = token
    if NORMALIZE:
        k = unit(k)
    state *= tl.exp(g)
    if source.beta is not None:
        v = beta * (v - tl.sum(state * k[None, :], 1))
    elif source.erase is not None:
        v -= tl.sum(state * erase[None, :], 1)
    return state + v[:, None] * k[None, :]


@kernel
def delta_decode(
    seqlens: tl.tuple,
    cache: tl.tuple,
    inputs: tl.tuple,
    out: Pointer,
    scale: Scalar,
    tokens: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    SINGLE: tl.constexpr,
    BY_CHANNEL: tl.constexpr,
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
    length, committed = length_of(seqlens.before, row), committed_of(seqlens.before, row)
    new_length, new_committed = length_of(seqlens.after, row), committed_of(seqlens.after, row)
    # Nothing waits for the state until a token's own loads are under way too.
    channel = tl.arange(0, WIDTH)[None, :]
    state = tl.load(
        cache.state + lines[:, None] * K + channel,
        channel < tl.where(committed > 0, 1, 0) * K,
        0.0,
        eviction_policy="evict_first",
    )

    if cache.k is not None:
        for position in range(committed, length):
            kept = _load_token(
                cache, place(head, position, slots, heads), group, value, BY_CHANNEL, K, V, WIDTH
            )
            state = _absorb(state, kept, cache, NORMALIZE)
            if position + 1 == new_committed:
                store_vectors(cache.state, lines, value < V, K, state)

    for token in range(1 if SINGLE else tokens):
        at, position = place(head, token, tokens, heads), length + token
        q = load_vector(inputs.q, at // group, True, K, WIDTH)
        k, v, beta, g, erase = _load_token(inputs, at, group, value, BY_CHANNEL, K, V, WIDTH)
        state = _absorb(state, (k, v, beta, g, erase), inputs, NORMALIZE)
        if position + 1 == new_committed:
            live = (value < V)[:, None] & (channel < K)
            tl.store(cache.state + lines[:, None] * K + channel, state, live, eviction_policy="evict_first")
        if NORMALIZE:
            q = unit(q)
        tl.store(out + at * V + value, scale * tl.sum(state * q[None, :], 1), value < V)

        if cache.k is not None:  # noqa: SIM102
            if position < new_length:
                slot = place(head, position, slots, heads)
                tl.store(cache.v + slot * V + value, v, value < V)
                if piece == 0:
                    if cache.beta is not None:
                        tl.store(cache.beta + slot, beta)
                    if BY_CHANNEL:
                        store_vector(cache.g, slot, K, g)
                    elif cache.g is not None:
                        tl.store(cache.g + slot, g)
                    if cache.erase is not None:
                        store_vector(cache.erase, slot, K, erase)
                    if head % group == 0:
                        store_vector(cache.k, slot // group, K, k)


def decode_step(seqlens: CacheSeqlens, cache: Any, inputs: LinearInputs, options: LinearOptions) -> Tensor:
    """Continue ``cache``, a ``RecurrentState``, by a few tokens."""
    inputs = inputs._replace(**{name: x.contiguous() for name, x in present(inputs).items()})
    k, v, scale = inputs.k, inputs.v, options.scale
    batch, tokens, heads, value_size = v.shape
    out, slots = v.new_empty(v.shape), 0 if cache.k is None else cache.k.shape[1]
    config, width = DECODE, tile_width(k.shape[3])
    tile = config.tile // width
    with on_device(v.device):
        launch(
            delta_decode,
            batch * heads * -(-value_size // tile),
            config,
            *(seqlens, cache, inputs, out, scale, tokens, heads, heads // k.shape[2], slots),
            SINGLE=tokens == 1,
            BY_CHANNEL=gates_channels(inputs),
            NORMALIZE=options.normalize_qk,
            K=k.shape[3],
            V=value_size,
            WIDTH=width,
            TILE=tile,
        )
    return out
