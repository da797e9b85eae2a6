"""PaTH's tail: walking a query back through it to the boundary, and appending the call's tokens to it.

From the query's own token ``t = i`` down to the boundary, in float32:

    logit_t = k_t' q + gate        q <- q - beta_t (w_t' q) w_t        gate <- gate + g_t

The call's own tokens are read from its inputs, and only earlier ones from the rings. So no program reads what
another appends.
"""

import triton
import triton.language as tl

from seqmix.ops.attn.kernels.decode.layout import boundary_of
from seqmix.ops.attn.kernels.layout import NO_MAX
from seqmix.ops.attn.kernels.softcap import capped
from seqmix.ops.kernels.decode import (
    kernel,
    length_of,
    load_vector,
    place,
    store_vector,
)
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, program


@triton.jit
def _fetch_input(
    inputs: tl.tuple, at: Scalar, group: Scalar, K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """k, v, w, beta and g of the token and query head ``at``."""
    g = 0.0
    if inputs.g is not None:
        g = tl.load(inputs.g + at)
    key = at // group
    k, w = load_vector(inputs.k, key, True, K, WIDTH), load_vector(inputs.w, key, True, K, WIDTH)
    return k, load_vector(inputs.v, key, True, V, WIDTH), w, tl.load(inputs.beta + key), g


@triton.jit
def _append(
    cache: tl.tuple,
    token: tl.tuple,
    query_head: Scalar,
    position: Scalar,
    sizes: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Each query head keeps its gate, and the first of a group keeps the rest."""
    k, v, w, beta, g = token
    heads, group, slots, tail_slots = sizes
    head = query_head // group
    slot = place(head, position, tail_slots, heads)
    if cache.g is not None:
        tl.store(cache.g + slot * group + query_head % group, g)
    if query_head % group == 0:
        store_vector(cache.k, slot, K, k)
        store_vector(cache.w, slot, K, w)
        tl.store(cache.beta + slot, beta)
        store_vector(cache.v, head * slots + position % slots, V, v)


@triton.jit
def _fetch_run(
    cache: tl.tuple,
    query_head: Scalar,
    start: Scalar,
    first: Scalar,
    last: Scalar,
    sizes: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> tl.tuple:
    """k, v, w, beta and g for each token of an aligned run. Outside ``first`` to ``last`` they are 0."""
    heads, group, slots, tail_slots = sizes
    head = query_head // group
    corner, value_corner = place(head, start, tail_slots, heads), head * slots + start % slots
    run = ()
    for t in tl.static_range(LOOP_TILE):
        slot, live = corner + t * heads, (first <= start + t) & (start + t <= last)
        g = 0.0
        if cache.g is not None:
            g = tl.load(cache.g + slot * group + query_head % group, live, 0.0)
        k, w = load_vector(cache.k, slot, live, K, WIDTH), load_vector(cache.w, slot, live, K, WIDTH)
        v = load_vector(cache.v, value_corner + t, live, V, WIDTH)
        run += ((k, v, w, tl.load(cache.beta + slot, live, 0.0), g),)  # type: ignore[assignment]
    return run


@triton.jit
def online_softmax(out: Tile, l_i: Scalar, m_i: Scalar, logit: Scalar, v: Tile) -> tl.tuple:
    """One step of one query's online softmax."""
    m_new = tl.maximum(m_i, logit)
    alpha, weight = tl.exp(m_i - m_new), tl.exp(logit - m_new)
    return out * alpha + weight * v, l_i * alpha + weight, m_new


@triton.jit
def _cross(
    token: tl.tuple, live: Scalar, softmax: tl.tuple, query: Tile, gate: Scalar, softcap: Scalar
) -> tl.tuple:
    """Attend to a token, and carry the query and its gate past it."""
    k, v, w, beta, g = token
    out, l_i, m_i = softmax
    logit = tl.where(live, capped(tl.sum(k * query), softcap) + gate, float("-inf"))
    query -= (beta * tl.sum(w * query)) * w
    return online_softmax(out, l_i, m_i, logit, v), query, gate + g


@triton.jit
def store_local(
    local: tl.tuple,
    sinks: Pointer,
    head: Scalar,
    at: Scalar,
    softmax: tl.tuple,
    query: Tile,
    gate: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Any sink of the query's ``head`` counts as one of its local keys."""
    out, l_i, m_i = softmax
    if sinks is not None:
        out, l_i, m_i = online_softmax(out, l_i, m_i, tl.load(sinks + head), 0.0)
    l_i = tl.maximum(l_i, 1.0)  # Padding sees no key at all.
    store_vector(local.out, at, V, out / l_i)
    tl.store(local.lse + at, m_i + tl.log(l_i))
    store_vector(local.queries, at, K, query)
    if local.gates is not None:
        tl.store(local.gates + at, gate)


@kernel
def path_decode_tail(
    seqlens: tl.tuple,
    cache: tl.tuple,
    inputs: tl.tuple,
    local: tl.tuple,
    scale: Scalar,
    softcap: Scalar,
    window: Scalar,
    tokens: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    tail_slots: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """One query of one query head."""
    token, query_head = program(tokens)
    row, at = query_head // (heads * group), place(query_head, token, tokens, heads * group)
    query = scale * load_vector(inputs.q, at, True, K, WIDTH)
    own_token = _fetch_input(inputs, at, group, K, V, WIDTH)
    length = length_of(seqlens.before, row)
    first = tl.maximum(boundary_of(seqlens.before, row), length + token - window + 1)
    is_real = length + token < length_of(seqlens.after, row)

    # Each token waits for the one after it, so the rings are read a whole run ahead.
    sizes, last_run = (heads, group, slots, tail_slots), tl.maximum(length - 1, 0) // LOOP_TILE * LOOP_TILE
    upcoming = _fetch_run(cache, query_head, last_run, first, length - 1, sizes, K, V, WIDTH, LOOP_TILE)
    if is_real:
        _append(cache, own_token, query_head, length + token, sizes, K, V)

    zero = tl.zeros([], tl.float32)
    softmax, gate = (tl.zeros([WIDTH], tl.float32), zero, zero + NO_MAX), zero
    earlier = own_token
    for back in range(tl.where(is_real, tl.minimum(token + 1, window), 0)):
        current = earlier
        if back < token:
            earlier = _fetch_input(inputs, at - (back + 1) * heads * group, group, K, V, WIDTH)
        softmax, query, gate = _cross(current, True, softmax, query, gate, softcap)

    for done in range(0, tl.where(is_real, last_run + LOOP_TILE - first, 0), LOOP_TILE):
        run, start = upcoming, last_run - done
        upcoming = _fetch_run(
            cache, query_head, start - LOOP_TILE, first, length - 1, sizes, K, V, WIDTH, LOOP_TILE
        )
        for t in tl.static_range(LOOP_TILE - 1, -1, -1):
            live = (first <= start + t) & (start + t < length)
            softmax, query, gate = _cross(run[t], live, softmax, query, gate, softcap)
    store_local(local, inputs.sinks, query_head % (heads * group), at, softmax, query, gate, K, V)
