"""Linear attention on a cache.

A step cannot be undone, since neither a gate nor ``I - k erase'`` need have an inverse. So the stored state
stops at the last committed token, and each call runs through the tokens since then again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.backends import working_dtype
from seqmix.ops.linear.api import dispatch
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, checked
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
    backend: str = "auto",
    **keywords: Any,
) -> Tensor:
    """The output of ``ops.linear_attention`` for the tokens of this call, which then join the cache."""
    inputs, options = checked(decode.checked_shapes(), LinearInputs(q, k, v, g=g, erase=erase), **keywords)
    cache = decode.recall("linear_attention", lambda: new_state(inputs, decode.max_rollback))
    return resume(decode, cache, inputs, options, backend, dispatch)


def new_state(inputs: LinearInputs, max_rollback: int) -> RecurrentState:
    k, v = inputs.k, inputs.v
    state = v.new_zeros(len(v), *v.shape[2:], k.shape[3], dtype=working_dtype(v.dtype))
    # A step writes its tokens while other programs still read the uncommitted ones.
    slots = max_rollback + MAX_DECODE_TOKENS
    tokens = (getattr(inputs, name) for name in _KEPT)
    kept = (None if x is None or max_rollback == 0 else rings.new_ring(x, slots) for x in tokens)
    return RecurrentState(state, *kept)


def resume(
    decode: DecodeMetadata,
    cache: RecurrentState,
    inputs: LinearInputs,
    options: LinearOptions,
    backend: str,
    dispatch: Callable[[LinearInputs, LinearOptions, str], tuple[Tensor, Tensor]],
) -> Tensor:
    """Continue ``cache`` by any number of tokens, with the op that ``dispatch`` runs."""
    (length, committed), (new_length, new_committed) = (seqlens.unbind(1) for seqlens in decode.seqlens)
    most = decode.most(length - committed, decode.max_rollback)
    options = options._replace(output_final_state=True)
    new = {name: x for name in _KEPT if (x := getattr(inputs, name)) is not None}
    recent = {name: rings.rejoin(getattr(cache, name), x, committed, length, most) for name, x in new.items()}
    queries = rings.take(inputs.q, committed - length, most + decode.tokens) if most else inputs.q
    initial = torch.where((committed > 0)[:, None, None, None], cache.state.mT, 0)

    def run_to(stop: Tensor) -> tuple[Tensor, Tensor]:
        kept = {name: rings.keep_first(x, stop - committed) for name, x in recent.items()}
        return dispatch(LinearInputs(queries, **kept, initial_state=initial), options, backend)

    out, state = run_to(new_length)
    if decode.max_rollback:
        _, state = run_to(new_committed)
        for name, x in new.items():
            rings.write(getattr(cache, name), x, length, new_length)
    cache.state.copy_(state.mT)
    return rings.take(out, length - committed, decode.tokens) if most else out
