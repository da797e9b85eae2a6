"""What a step of plain attention does besides split_kv.py: append the call's tokens, and sum the gates."""

import triton.language as tl

from seqmix.ops.attn.kernels.decode.tail import online_softmax, store_local
from seqmix.ops.attn.kernels.layout import NO_MAX
from seqmix.ops.attn.kernels.softcap import capped
from seqmix.ops.kernels.decode import kernel, length_of, load_vector, place, store_vector
from seqmix.ops.kernels.tiles import Scalar, power_of_two, program


@kernel
def attn_decode_append(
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
    K: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One token of one query head: attend to the call's tokens up to it, and freeze it."""
    token, query_head = program(tokens)
    head, at = query_head // group, place(query_head, token, tokens, heads * group)
    query = scale * load_vector(inputs.q, at, True, K, WIDTH)
    position = length_of(seqlens.before, head // heads) + token
    is_real = position < length_of(seqlens.after, head // heads)

    out, l_i, m_i, gate = tl.zeros([WIDTH], tl.float32), 0.0, tl.full([], NO_MAX, tl.float32), 0.0
    for back in range(tl.where(is_real, tl.minimum(token + 1, window), 0)):
        other = place(head, token - back, tokens, heads)
        logit = capped(tl.sum(load_vector(inputs.k, other, True, K, WIDTH) * query), softcap) + gate
        out, l_i, m_i = online_softmax(out, l_i, m_i, logit, load_vector(inputs.v, other, True, V, WIDTH))
        if inputs.g is not None:
            gate += tl.load(inputs.g + other * group + query_head % group)
    store_local(local, inputs.sinks, query_head % (heads * group), at, (out, l_i, m_i), query, gate, K, V)

    if is_real:
        if inputs.g is not None:
            tl.store(cache.g + query_head * slots + position % slots, tl.load(inputs.g + at))
        if query_head % group == 0:
            slot, k = head * slots + position % slots, load_vector(inputs.k, at // group, True, K, WIDTH)
            size, shrink = power_of_two(tl.max(tl.abs(k)))
            store_vector(cache.keys, slot, K, k * shrink)
            tl.store(cache.sizes + slot, size)
            store_vector(cache.v, slot, V, load_vector(inputs.v, at // group, True, V, WIDTH))


@kernel
def attn_decode_gates(
    seqlens: tl.tuple,
    cache: tl.tuple,
    window: Scalar,
    heads: Scalar,
    group: Scalar,
    slots: Scalar,
    LOOP_TILE: tl.constexpr,
) -> None:
    """``g_{j+1} + ... + g_{length - 1}`` for each visible key of one query head, from the newest back."""
    query_head = tl.program_id(0).to(tl.int64)
    length = length_of(seqlens.before, query_head // (heads * group))
    visible, later = tl.minimum(length, window), tl.zeros([], tl.float32)
    for done in range(0, visible, LOOP_TILE):
        back = done + tl.arange(0, LOOP_TILE)
        live, position = back < visible, length - 1 - back
        g = tl.load(cache.g + query_head * slots + (position + 1) % slots, live & (back > 0), 0.0)
        tl.store(cache.gates + query_head * slots + position % slots, later + tl.cumsum(g, 0), live)
        later += tl.sum(g)
