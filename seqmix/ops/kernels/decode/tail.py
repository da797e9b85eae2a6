"""PaTH's tail: appending tokens to it, and walking a query back through it to the boundary.

From the query's own token ``t = i`` down to the boundary, in float32:

    logit_t = k_t' q + gate        q <- q - beta_t (w_t' q) w_t        gate <- gate + g_t
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.decode.layout import (
    NOTHING,
    boundary_of,
    kernel,
    length_of,
    load_vector,
    place,
    store_vector,
)
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, program


@kernel
def append(
    progress: tl.tuple,
    memory: tl.tuple,
    inputs: tl.tuple,
    tokens: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    tail_slots: Scalar,
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One token of one key head."""
    token, head = program(tokens)
    at = place(head, token, tokens, heads)
    k, w = load_vector(inputs.k, at, True, K, WIDTH), load_vector(inputs.w, at, True, K, WIDTH)
    v, beta = load_vector(inputs.v, at, True, V, WIDTH), tl.load(inputs.beta + at)
    position = length_of(progress.before, head // heads) + token
    if position < length_of(progress.after, head // heads):
        slot = place(head, position, tail_slots, heads)
        if inputs.g is not None:
            for member in range(group):
                tl.store(memory.g + slot * group + member, tl.load(inputs.g + at * group + member))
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
    own = length_of(progress.before, row) + token
    first = tl.maximum(boundary_of(progress.before, row), own - window + 1)
    is_real = own < length_of(progress.after, row)

    out, total, peak, gate = tl.zeros([WIDTH], tl.float32), 0.0, tl.full([], NOTHING, tl.float32), 0.0
    sizes, last_run = (heads, group, slots, tail_slots), own // STEP * STEP
    upcoming = _fetch_run(memory, query_head, last_run, first, own, sizes, K, V, WIDTH, STEP)
    for done in range(0, tl.where(is_real, last_run + STEP - first, 0), STEP):
        # Each token waits for the one after it, so memory is read a whole run ahead.
        run, start = upcoming, last_run - done
        upcoming = _fetch_run(memory, query_head, start - STEP, first, own, sizes, K, V, WIDTH, STEP)
        for t in tl.static_range(STEP - 1, -1, -1):
            k, v, w, beta, g = run[t]
            live = (first <= start + t) & (start + t <= own)
            logit = tl.where(live, tl.sum(k * query) + gate, float("-inf"))
            query -= (beta * tl.sum(w * query)) * w
            gate += g
            out, total, peak = see_key(out, total, peak, logit, v)
    store_near(near, at, (out, total, peak), query, gate, K, V)
