"""The delta rule, continued from its state.

A step cannot be undone, since ``I - beta k k'`` has no inverse at ``beta = 1``. So the stored state stops at
the last settled token, and each call runs through the tokens since then again.
"""

import torch
from torch import Tensor

from seqmix import ops
from seqmix.ops import checks
from seqmix.ops.backends import resolve_backend, working_dtype
from seqmix.ops.decode import rings
from seqmix.ops.decode.feed import STEP_TOKENS, Feed
from seqmix.ops.decode.memory import DeltaMemory

Tensors = dict[str, Tensor]


def delta_rule(
    feed: Feed,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float | None,
    normalize_qk: bool,
    backend: str,
) -> Tensor:
    """The output of ``ops.delta_rule`` for the tokens of this call."""
    shapes = feed.checked_shapes(
        q=(q, "B T H K"), k=(k, "B T H K"), v=(v, "B T HV V"), beta=(beta, "B T HV"), g=(g, "B T HV")
    )
    checks.check_qkv(q, k, v)
    checks.check_grouping("v", shapes["HV"], shapes["H"])
    checks.check_flag("normalize_qk", normalize_qk)
    scale = checks.checked_scale(scale, shapes["K"])
    backend = resolve_backend(backend, "delta_rule", q.device, q.dtype, max(shapes["K"], shapes["V"]))

    memory = feed.recall(lambda: _new_memory(k, v, beta, g, feed.max_rollback))
    if backend == "triton" and feed.tokens <= STEP_TOKENS:
        from seqmix.ops.kernels.decode.delta import delta_step

        return delta_step(feed.progress, memory, q, k, v, beta, g, scale, normalize_qk)
    new = {"k": k, "v": v, "beta": beta} | ({} if g is None else {"g": g})
    return _continue(feed, memory, q, new, scale, normalize_qk, backend)


def _new_memory(k: Tensor, v: Tensor, beta: Tensor, g: Tensor | None, max_rollback: int) -> DeltaMemory:
    state = v.new_zeros(len(v), *v.shape[2:], k.shape[3], dtype=working_dtype(v.dtype))
    # A step writes its tokens while other programs still read the unsettled ones.
    slots = max_rollback + STEP_TOKENS
    kept = (None if x is None or max_rollback == 0 else rings.new_ring(x, slots) for x in (k, v, beta, g))
    return DeltaMemory(state, *kept)


def _continue(
    feed: Feed, memory: DeltaMemory, q: Tensor, new: Tensors, scale: float, normalize_qk: bool, backend: str
) -> Tensor:
    (length, settled), (new_length, new_settled) = (marks.unbind(1) for marks in feed.progress)
    most = feed.most(length - settled, feed.max_rollback)
    recent = {name: rings.rejoin(getattr(memory, name), x, settled, length, most) for name, x in new.items()}
    queries = rings.take(q, settled - length, most + feed.tokens) if most else q
    initial = torch.where((settled > 0)[:, None, None, None], memory.state.mT, 0)

    def run_to(stop: Tensor) -> tuple[Tensor, Tensor]:
        kept = {name: rings.keep_first(x, stop - settled) for name, x in recent.items()}
        out, state = ops.delta_rule(
            queries,
            **kept,
            scale=scale,
            initial_state=initial,
            output_final_state=True,
            normalize_qk=normalize_qk,
            backend=backend,
        )
        assert state is not None
        return out, state

    out, state = run_to(new_length)
    if feed.max_rollback:
        _, state = run_to(new_settled)
        for name, x in new.items():
            rings.write(getattr(memory, name), x, length, new_length)
    memory.state.copy_(state.mT)
    return rings.take(out, length - settled, feed.tokens) if most else out
