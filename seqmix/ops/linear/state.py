"""Linear attention and the delta rule on a cache.

A step cannot be undone, since neither a gate nor ``I - k erase'`` need have an inverse. So the stored state
stops at the last committed token, and each call runs through the tokens since then again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.backends import resolve_backend_for, working_dtype
from seqmix.ops.linear.api import dispatch
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, checked, op_name, required_beta
from seqmix.ops.state import MAX_DECODE_TOKENS, DecodeMetadata


class RecurrentState(NamedTuple):
    """The state after the committed tokens, and rings of the inputs since. Only rollback needs those."""

    state: Tensor  # [B, HV, V, K] transposed, so that a step sums along memory; unread while committed is 0
    k: Tensor | None
    v: Tensor | None
    beta: Tensor | None
    g: Tensor | None
    erase: Tensor | None


_KEPT = RecurrentState._fields[1:]


def cached_linear_attention(
    decode: DecodeMetadata,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None = None,
    erase: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """The output of ``ops.linear_attention`` for the tokens of this call, which then join the cache."""
    return _step(decode, LinearInputs(q, k, v, g=g, erase=erase), **keywords)


def cached_delta_rule(
    decode: DecodeMetadata,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    beta: Tensor,
    g: Tensor | None = None,
    **keywords: Any,
) -> Tensor:
    """The same for ``ops.delta_rule``."""
    return _step(decode, LinearInputs(q, k, v, required_beta(beta), g), **keywords)


def _step(decode: DecodeMetadata, inputs: LinearInputs, backend: str = "auto", **keywords: Any) -> Tensor:
    layouts = [(x.shape, x.dtype, x.device) if isinstance(x, Tensor) else x for x in inputs]
    call, (last_call, options) = (layouts, decode.tokens, keywords), decode.last_checked
    if call != last_call:
        _, options = checked(decode.checked_shapes(), inputs, **keywords)
        decode.last_checked = call, options
    name = op_name(inputs)
    backend = resolve_backend_for(backend, name, inputs.k, inputs.v)
    cache = decode.recall(name, lambda: _new_state(inputs, decode.max_rollback))
    if backend == "triton" and decode.tokens <= MAX_DECODE_TOKENS:
        from seqmix.ops.linear.kernels.decode import decode_step

        return decode_step(decode.seqlens, cache, inputs, options)
    return _continue(decode, cache, inputs, options, backend)


def _new_state(inputs: LinearInputs, max_rollback: int) -> RecurrentState:
    k, v = inputs.k, inputs.v
    state = v.new_zeros(len(v), *v.shape[2:], k.shape[3], dtype=working_dtype(v.dtype))
    # A step writes its tokens while other programs still read the uncommitted ones.
    slots = max_rollback + MAX_DECODE_TOKENS
    tokens = (getattr(inputs, name) for name in _KEPT)
    kept = (None if x is None or max_rollback == 0 else rings.new_ring(x, slots) for x in tokens)
    return RecurrentState(state, *kept)


def _continue(
    decode: DecodeMetadata, cache: RecurrentState, inputs: LinearInputs, options: LinearOptions, backend: str
) -> Tensor:
    options = options._replace(output_final_state=True)
    if decode.is_whole_prompt and not decode.max_rollback:
        out, state = dispatch(inputs, options, backend)
        cache.state.copy_(state.mT)
        return out

    (length, committed), (new_length, new_committed) = (seqlens.unbind(1) for seqlens in decode.seqlens)
    most = decode.most(length - committed, decode.max_rollback) if decode.max_rollback else 0
    new = {name: x for name in _KEPT if (x := getattr(inputs, name)) is not None}
    recent = {name: rings.rejoin(getattr(cache, name), x, committed, length, most) for name, x in new.items()}
    queries = rings.take(inputs.q, committed - length, most + decode.tokens) if most else inputs.q
    initial = None if decode.is_first else torch.where(committed.view(-1, 1, 1, 1) > 0, cache.state.mT, 0)

    def run_to(stop: Tensor | None) -> tuple[Tensor, Tensor]:
        kept = recent if stop is None else rings.keep_first_of_each(recent, stop - committed)
        return dispatch(LinearInputs(queries, **kept, initial_state=initial), options, backend)

    out, state = run_to(new_length if most or decode.has_padding else None)
    if decode.max_rollback:
        _, state = run_to(new_committed)
        for name, x in new.items():
            decode.append(getattr(cache, name), x)
    cache.state.copy_(state.mT)
    return rings.take(out, length - committed, decode.tokens) if most else out
