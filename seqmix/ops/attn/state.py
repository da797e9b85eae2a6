"""Attention on a cache. PaTH continues from frozen keys and a raw tail.

With the boundary ``b`` between key ``j`` and query ``i``, a logit splits into a part for each:

    logit[i, j] = scale * (H_{b-1} ... H_{j+1} k_j)' (H_b ... H_i q_i) + (g_{j+1} + ... + g_i)

So the keys before the boundary stay as they are, and only the new queries cross the tail. Once ``FOLD`` more
tokens are committed it moves, and the frozen keys are multiplied by the product of what it passed.

Plain attention's keys meet no reflection, so it has no tail and its boundary is the row's length.

A call of a few tokens runs on the decode kernels. Any other is the ordinary op on the tail and the new
tokens, merged with attention over the frozen keys.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.attn import kv_cache
from seqmix.ops.attn.api import dispatch, results
from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions, checked
from seqmix.ops.attn.carry import carry_back, carry_forward
from seqmix.ops.attn.decode import TorchDecoder
from seqmix.ops.attn.kv_cache import FOLD, RUN, AnyKVCache, KVCache, LocalPartial, PathKVCache
from seqmix.ops.backends import no_autocast, resolve_backend_for, working_dtype
from seqmix.ops.state import MAX_DECODE_TOKENS, DecodeMetadata

if TYPE_CHECKING:
    from seqmix.ops.attn.kernels.decode.passes import TritonDecoder

    Decoder = TorchDecoder | TritonDecoder

Tensors = dict[str, Tensor]


def cached_attention(
    decode: DecodeMetadata,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None = None,
    backend: str = "auto",
    **keywords: Any,
) -> Any:
    """``ops.attention`` for the tokens of this call, which then join the cache."""
    inputs, options = checked("attention", decode.checked_shapes(), AttentionInputs(q, k, v, g=g), **keywords)
    chosen, inputs = resolve_backend_for(backend, "attention", k, v), _as_cached(inputs)
    cache = decode.recall(
        "attention", lambda: _new_cache(inputs), lambda old: kv_cache.grown(old, decode, options.window)
    )
    lse: Tensor | None
    decoder = _decoder(chosen, decode, cache, options, query_heads=q.shape[2])
    if not isinstance(decoder, TorchDecoder) and decode.tokens <= MAX_DECODE_TOKENS:
        out, lse = decoder.plain_step(inputs)
        return results(kv_cache.trimmed(out, v.shape[3]), lse, options)

    if decode.most(decode.seqlens.before[:, 0], 1):
        out, lse = _attend(decoder, inputs, options)
    else:
        # Prompts differ in length, and on a GPU SDPA may make a new plan for each.
        out, lse = dispatch("attention", inputs, options, chosen if q.is_cuda else backend)
    kv_cache.freeze(cache, inputs.k, decode.append)
    for ring, x in ((cache.v, inputs.v), (cache.g, inputs.g)):
        if ring is not None and x is not None:
            decode.append(ring.transpose(1, 2), x)
    return results(kv_cache.trimmed(out, v.shape[3]), lse, options)


def cached_path_attention(
    decode: DecodeMetadata,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    *,
    g: Tensor | None = None,
    backend: str = "auto",
    **keywords: Any,
) -> Any:
    """``ops.path_attention`` for the tokens of this call, which then join the cache."""
    inputs = AttentionInputs(q, k, v, w, beta, g)
    inputs, options = checked("path_attention", decode.checked_shapes(), inputs, **keywords)
    backend, inputs = resolve_backend_for(backend, "path_attention", k, v), _as_cached(inputs)
    cache = decode.recall(
        "path_attention",
        lambda: _new_path_cache(decode, inputs),
        lambda old: kv_cache.grown(old, decode, options.window),
    )
    decoder = _decoder(backend, decode, cache, options, query_heads=q.shape[2])
    if not isinstance(decoder, TorchDecoder) and decode.tokens <= MAX_DECODE_TOKENS:
        out, lse = decoder.path_step(inputs, may_fold=decode.may_commit_past(FOLD))
    else:
        out, lse = _continue(decode, cache, decoder, inputs, options, backend)
    return results(kv_cache.trimmed(out, v.shape[3]), lse, options)


def _as_cached(inputs: AttentionInputs) -> AttentionInputs:
    """The tensors in the cache's head sizes and dtypes."""
    wide = working_dtype(inputs.q.dtype)
    w, beta, g, _, sinks = (x if x is None else kv_cache.cast(x, wide) for x in inputs[3:])
    q, k, v = map(kv_cache.aligned, (inputs.q, inputs.k, inputs.v))
    return AttentionInputs(q, k, v, w if w is None else kv_cache.aligned(w), beta, g, sinks=sinks)


def _decoder(
    backend: str, decode: DecodeMetadata, cache: AnyKVCache, options: AttentionOptions, query_heads: int
) -> "Decoder":
    if backend != "triton":
        return TorchDecoder(decode, cache, options)
    from seqmix.ops.attn.kernels.decode.passes import TritonDecoder

    return TritonDecoder(decode.seqlens, cache, options, query_heads)


def _new_cache(inputs: AttentionInputs) -> KVCache:
    keys, sizes, gates, values = kv_cache.no_keys(inputs.k, inputs.v, inputs.g)
    return KVCache(keys, sizes, gates, values, g=gates)  # Growing gives each room of its own.


def _attend(decoder: "Decoder", inputs: AttentionInputs, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """Plain attention of any number of tokens: among them, then to the frozen keys."""
    q, g, wide = inputs.q, inputs.g, working_dtype(inputs.q.dtype)
    with no_autocast(q.device):
        out, lse = decoder.attend_within(inputs)
        if g is not None:
            decoder.sum_gates()
        local = LocalPartial(out.to(wide), lse, options.scale * q.to(wide), g if g is None else g.cumsum(1))
        out, lse = decoder.attend(local)
    return out.to(q.dtype), lse


def _tail_tensors(inputs: AttentionInputs) -> Tensors:
    """What PaTH's tail keeps of each token, besides its value."""
    return {name: x for name in ("k", "w", "beta", "g") if (x := getattr(inputs, name)) is not None}


def _new_path_cache(decode: DecodeMetadata, inputs: AttentionInputs) -> PathKVCache:
    """A whole tail, and no room yet for frozen keys."""
    slots = FOLD + decode.max_rollback + MAX_DECODE_TOKENS
    tail = {name: rings.new_ring(x, slots + -slots % RUN) for name, x in _tail_tensors(inputs).items()}
    frozen = kv_cache.no_keys(inputs.k, inputs.v, inputs.g)
    return PathKVCache(tail["k"], tail["w"], tail["beta"], tail.get("g"), *frozen)


def _continue(
    decode: DecodeMetadata,
    cache: PathKVCache,
    decoder: "Decoder",
    inputs: AttentionInputs,
    options: AttentionOptions,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Any number of tokens: attend among the tail and them, then to the frozen keys, then fold."""
    q, v, new = inputs.q, inputs.v, _tail_tensors(inputs)
    (length, committed), (new_length, new_committed) = (seqlens.unbind(1) for seqlens in decode.seqlens)
    boundary, new_boundary = committed // FOLD * FOLD, new_committed // FOLD * FOLD
    most, values = decode.most(length - boundary, FOLD - 1 + decode.max_rollback), cache.v.transpose(1, 2)

    def since_boundary(ring: Tensor, x: Tensor) -> Tensor:
        return rings.keep_first(rings.rejoin(ring, x, boundary, length, most), new_length - boundary)

    def of_this_call(x: Tensor) -> Tensor:
        return rings.take(x, length - boundary, decode.tokens) if most else x

    recent = {name: since_boundary(getattr(cache, name), x) for name, x in new.items()}
    k, w, beta, g = recent["k"], recent["w"], recent["beta"], recent.get("g")
    queries = rings.take(q, boundary - length, most + decode.tokens) if most else q
    with no_autocast(q.device):
        within = AttentionInputs(queries, k, since_boundary(values, v), w, beta, g, sinks=inputs.sinks)
        out, lse = map(of_this_call, decoder.attend_within(within))
        if decode.most(boundary, 1):
            carried = of_this_call(carry_back(queries, w, beta, options.scale, backend))
            gates = None if g is None else of_this_call(g.cumsum(1))
            out, lse = decoder.attend(LocalPartial(out.to(w.dtype), lse, carried, gates))

        moved = new_boundary - boundary
        passed = (decode.most(committed - boundary, FOLD - 1) + decode.tokens) // FOLD * FOLD
        if passed and (decode.is_first or decode.most(moved, 1)):
            committing = rings.keep_first_of_each({name: x[:, :passed] for name, x in recent.items()}, moved)
            _fold(decode, cache, decoder, committing, boundary, new_boundary, backend)

    decode.append(values, v)
    for name, x in new.items():
        decode.append(getattr(cache, name), x)
    return out.to(v.dtype), lse


def _fold(
    decode: DecodeMetadata,
    cache: PathKVCache,
    decoder: "Decoder",
    tokens: Tensors,
    start: Tensor,
    stop: Tensor,
    backend: str,
) -> None:
    """Move the boundary past ``tokens``, from ``start`` to ``stop``."""
    carried, gates, crossing = carry_forward(
        tokens["k"], tokens["w"], tokens["beta"], tokens.get("g"), backend
    )
    if decode.most(start, 1):
        decoder.carry(crossing)
    kv_cache.freeze(cache, carried, partial(rings.write, start=start, stop=stop))
    if cache.gates is not None and gates is not None:
        rings.write(cache.gates.transpose(1, 2), gates, start, stop)
