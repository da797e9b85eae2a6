"""PaTH's tail: walking a query back through it to the boundary, and appending the call's tokens to it.

From the query's own token ``t = i`` down to the boundary, in float32:

    logit_t = k_t' q + gate        q <- q - beta_t (w_t' q) w_t        gate <- gate + g_t

The call's own tokens are read from its inputs, and only earlier ones from the rings. So no program reads what
another appends.
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.decode.layout import (
    boundary_of,
    kernel,
    length_of,
    load_vector,
    place,
    store_vector,
)
from seqmix.ops.kernels.path.layout import NO_PEAK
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
    memory: tl.tuple,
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
    if memory.g is not None:
        tl.store(memory.g + slot * group + query_head % group, g)
    if query_head % group == 0:
        store_vector(memory.k, slot, K, k)
        store_vector(memory.w, slot, K, w)
        tl.store(memory.beta + slot, beta)
        store_vector(memory.v, head * slots + position % slots, V, v)


@triton.jit
def _fetch_run(
    memory: tl.tuple,
    query_head: Scalar,
    start: Scalar,
    first: Scalar,
    last: Scalar,
    sizes: tl.tuple,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """k, v, w, beta and g for each token of an aligned run. Outside ``first`` to ``last`` they are 0."""
    heads, group, slots, tail_slots = sizes
    head = query_head // group
    corner, value_corner = place(head, start, tail_slots, heads), head * slots + start % slots
    run = ()
    for t in tl.static_range(STEP):
        slot, live = corner + t * heads, (first <= start + t) & (start + t <= last)
        g = 0.0
        if memory.g is not None:
            g = tl.load(memory.g + slot * group + query_head % group, live, 0.0)
        k, w = load_vector(memory.k, slot, live, K, WIDTH), load_vector(memory.w, slot, live, K, WIDTH)
        v = load_vector(memory.v, value_corner + t, live, V, WIDTH)
        run += ((k, v, w, tl.load(memory.beta + slot, live, 0.0), g),)  # type: ignore[assignment]
    return run


@triton.jit
def see_key(out: Tile, total: Scalar, peak: Scalar, logit: Scalar, v: Tile) -> tl.tuple:
    """One step of one query's online softmax."""
    new_peak = tl.maximum(peak, logit)
    fade, weight = tl.exp(peak - new_peak), tl.exp(logit - new_peak)
    return out * fade + weight * v, total * fade + weight, new_peak


@triton.jit
def _cross(token: tl.tuple, live: Scalar, softmax: tl.tuple, query: Tile, gate: Scalar) -> tl.tuple:
    """Attend to a token, and carry the query and its gate past it."""
    k, v, w, beta, g = token
    out, total, peak = softmax
    logit = tl.where(live, tl.sum(k * query) + gate, float("-inf"))
    query -= (beta * tl.sum(w * query)) * w
    return see_key(out, total, peak, logit, v), query, gate + g


@triton.jit
def store_near(
    near: tl.tuple, at: Scalar, softmax: tl.tuple, query: Tile, gate: Scalar, K: tl.constexpr, V: tl.constexpr
) -> None:
    out, total, peak = softmax
    total = tl.maximum(total, 1.0)  # Padding sees no key at all.
    store_vector(near.out, at, V, out / total)
    tl.store(near.lse + at, peak + tl.log(total))
    store_vector(near.queries, at, K, query)
    if near.gates is not None:
        tl.store(near.gates + at, gate)


@kernel
def walk(
    progress: tl.tuple,
    memory: tl.tuple,
    q: Pointer,
    inputs: tl.tuple,
    near: tl.tuple,
    scale: Scalar,
    window: Scalar,
    tokens: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    tail_slots: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """One query of one query head."""
    token, query_head = program(tokens)
    row, at = query_head // (heads * group), place(query_head, token, tokens, heads * group)
    query = scale * load_vector(q, at, True, K, WIDTH)
    own_token = _fetch_input(inputs, at, group, K, V, WIDTH)
    length = length_of(progress.before, row)
    first = tl.maximum(boundary_of(progress.before, row), length + token - window + 1)
    is_real = length + token < length_of(progress.after, row)

    # Each token waits for the one after it, so the rings are read a whole run ahead.
    sizes, last_run = (heads, group, slots, tail_slots), tl.maximum(length - 1, 0) // STEP * STEP
    upcoming = _fetch_run(memory, query_head, last_run, first, length - 1, sizes, K, V, WIDTH, STEP)
    if is_real:
        _append(memory, own_token, query_head, length + token, sizes, K, V)

    zero = tl.zeros([], tl.float32)
    softmax, gate = (tl.zeros([WIDTH], tl.float32), zero, zero + NO_PEAK), zero
    earlier = own_token
    for back in range(tl.where(is_real, tl.minimum(token + 1, window), 0)):
        current = earlier
        if back < token:
            earlier = _fetch_input(inputs, at - (back + 1) * heads * group, group, K, V, WIDTH)
        softmax, query, gate = _cross(current, True, softmax, query, gate)

    for done in range(0, tl.where(is_real, last_run + STEP - first, 0), STEP):
        run, start = upcoming, last_run - done
        upcoming = _fetch_run(memory, query_head, start - STEP, first, length - 1, sizes, K, V, WIDTH, STEP)
        for t in tl.static_range(STEP - 1, -1, -1):
            live = (first <= start + t) & (start + t < length)
            softmax, query, gate = _cross(run[t], live, softmax, query, gate)
    store_near(near, at, softmax, query, gate, K, V)
