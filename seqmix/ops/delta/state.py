"""The delta rule on a cache.

A step cannot be undone, since ``I - beta k k'`` has no inverse at ``beta = 1``. So the stored state stops at
the last committed token, and each call runs through the tokens since then again.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.backends import resolve_backend_for, working_dtype
from seqmix.ops.delta.api import dispatch
from seqmix.ops.delta.arguments import DeltaInputs, DeltaOptions, checked
from seqmix.ops.state import MAX_DECODE_TOKENS, DecodeMetadata


class RecurrentState(NamedTuple):
    """The state after the committed tokens, and rings of the inputs since. Only rollback needs those."""

    state: Tensor  # [B, HV, V, K] transposed, so that a step sums along memory; unread while committed is 0
    k: Tensor | None
    v: Tensor | None
    beta: Tensor | None
    g: Tensor | None


def cached_delta_rule(
    decode: DecodeMetadata,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    beta: Tensor,
    g: Tensor | None = None,
    backend: str = "auto",
    **keywords: Any,
) -> Tensor:
    """The output of ``ops.delta_rule`` for the tokens of this call, which then join the cache."""
    inputs, options = checked(decode.checked_shapes(), DeltaInputs(q, k, v, beta, g), **keywords)
    backend = resolve_backend_for(backend, "delta_rule", k, v)
    cache = decode.recall("delta_rule", lambda: _new_state(inputs, decode.max_rollback))
    if backend == "triton" and decode.tokens <= MAX_DECODE_TOKENS:
        from seqmix.ops.delta.kernels.decode import delta_step

        return delta_step(decode.seqlens, cache, inputs, options)
    return _continue(decode, cache, inputs, options, backend)


def _new_state(inputs: DeltaInputs, max_rollback: int) -> RecurrentState:
    k, v, beta, g = inputs.k, inputs.v, inputs.beta, inputs.g
    state = v.new_zeros(len(v), *v.shape[2:], k.shape[3], dtype=working_dtype(v.dtype))
    # A step writes its tokens while other programs still read the uncommitted ones.
    slots = max_rollback + MAX_DECODE_TOKENS
    kept = (None if x is None or max_rollback == 0 else rings.new_ring(x, slots) for x in (k, v, beta, g))
    return RecurrentState(state, *kept)


def _continue(
    decode: DecodeMetadata, cache: RecurrentState, inputs: DeltaInputs, options: DeltaOptions, backend: str
) -> Tensor:
    (length, committed), (new_length, new_committed) = (seqlens.unbind(1) for seqlens in decode.seqlens)
    most = decode.most(length - committed, decode.max_rollback)
    options = options._replace(output_final_state=True)
    new = {name: x for name in ("k", "v", "beta", "g") if (x := getattr(inputs, name)) is not None}
    recent = {name: rings.rejoin(getattr(cache, name), x, committed, length, most) for name, x in new.items()}
    queries = rings.take(inputs.q, committed - length, most + decode.tokens) if most else inputs.q
    initial = torch.where((committed > 0)[:, None, None, None], cache.state.mT, 0)

    def run_to(stop: Tensor) -> tuple[Tensor, Tensor]:
        kept = {name: rings.keep_first(x, stop - committed) for name, x in recent.items()}
        return dispatch(DeltaInputs(queries, **kept, initial_state=initial), options, backend)

    out, state = run_to(new_length)
    if decode.max_rollback:
        _, state = run_to(new_committed)
        for name, x in new.items():
            rings.write(getattr(cache, name), x, length, new_length)
    cache.state.copy_(state.mT)
    return rings.take(out, length - committed, decode.tokens) if most else out
