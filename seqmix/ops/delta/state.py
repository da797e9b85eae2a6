"""The delta rule on a cache, which holds what linear attention's does."""

from typing import Any

from torch import Tensor

from seqmix.ops.backends import resolve_backend_for
from seqmix.ops.delta.api import dispatch
from seqmix.ops.delta.arguments import with_beta
from seqmix.ops.linear.arguments import checked, gates_channels
from seqmix.ops.linear.state import new_state, resume
from seqmix.ops.state import MAX_DECODE_TOKENS, DecodeMetadata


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
    inputs, options = checked(decode.checked_shapes(), with_beta(q, k, v, beta, g), **keywords)
    cache = decode.recall("delta_rule", lambda: new_state(inputs, decode.max_rollback))
    if not gates_channels(inputs):
        backend = resolve_backend_for(backend, "delta_rule", k, v)
        if backend == "triton" and decode.tokens <= MAX_DECODE_TOKENS:
            from seqmix.ops.delta.kernels.decode import delta_step

            return delta_step(decode.seqlens, cache, inputs, options)
    return resume(decode, cache, inputs, options, backend, dispatch)
