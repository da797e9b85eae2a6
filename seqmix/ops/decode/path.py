"""PaTH attention, continued from frozen keys and a raw tail.

With the boundary ``b`` between key ``j`` and query ``i``, a logit splits into a part for each:

    logit[i, j] = scale * (H_{b-1} ... H_{j+1} k_j)' (H_b ... H_i q_i) + (g_{j+1} + ... + g_i)

So the keys before the boundary stay as they are, and only the new queries cross the tail. Once ``FOLD`` more
tokens have settled the boundary moves, and the frozen keys are multiplied by the product of what it passed.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from seqmix.ops import checks
from seqmix.ops.backends import no_autocast, resolve_backend, working_dtype
from seqmix.ops.decode import keys, rings
from seqmix.ops.decode.carry import carry_back, carry_forward
from seqmix.ops.decode.feed import STEP_TOKENS, Feed
from seqmix.ops.decode.frozen import PortableFrozen
from seqmix.ops.decode.memory import FOLD, RUN, Near, PathMemory

if TYPE_CHECKING:
    from seqmix.ops.kernels.decode.passes import KernelFrozen

    Frozen = PortableFrozen | KernelFrozen

Tensors = dict[str, Tensor]


def path_attention(
    feed: Feed,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float | None,
    window: int | None,
    backend: str,
) -> Tensor:
    """``ops.path_attention`` for the tokens of this call."""
    shapes = feed.checked_shapes()
    scale, window = checks.checked_softmax(shapes, q, k, v, g, scale, window)
    shapes.check("w", w, "B T H K")
    shapes.check("beta", beta, "B T H")
    backend = resolve_backend(backend, "path_attention", q.device, q.dtype, max(shapes["K"], shapes["V"]))

    wide = working_dtype(q.dtype)
    q, v = keys.aligned(q), keys.aligned(v)
    new = {"k": keys.aligned(k), "w": keys.aligned(keys.cast(w, wide)), "beta": keys.cast(beta, wide)}
    if g is not None:
        new["g"] = keys.cast(g, wide)
    memory = feed.recall(lambda: _new_memory(feed, new, v), lambda memory: keys.grown(memory, feed, window))

    if backend != "triton":
        out = _continue(feed, memory, PortableFrozen(feed, memory, window), q, v, new, scale, backend)
    else:
        from seqmix.ops.kernels.decode.passes import Inputs, KernelFrozen

        frozen = KernelFrozen(feed.progress, memory, window, q.shape[2])
        if feed.tokens <= STEP_TOKENS:
            inputs = Inputs(new["k"], v, new["w"], new["beta"], new.get("g"))
            out = frozen.step(q, inputs, scale, feed.may_settle_past(FOLD))
        else:
            out = _continue(feed, memory, frozen, q, v, new, scale, backend)
    return keys.trimmed(out, shapes["V"])


def _new_memory(feed: Feed, new: Tensors, v: Tensor) -> PathMemory:
    """A whole tail, and no room yet for frozen keys."""
    slots = FOLD + feed.max_rollback + STEP_TOKENS
    tail = {name: rings.new_ring(x, slots + -slots % RUN) for name, x in new.items()}
    frozen = keys.no_keys(new["k"], v, new.get("g"))
    return PathMemory(tail["k"], tail["w"], tail["beta"], tail.get("g"), *frozen)


def _continue(
    feed: Feed,
    memory: PathMemory,
    frozen: "Frozen",
    q: Tensor,
    v: Tensor,
    new: Tensors,
    scale: float,
    backend: str,
) -> Tensor:
    """Any number of tokens: attend among the tail and them, then to the frozen keys, then fold."""
    (length, settled), (new_length, new_settled) = (marks.unbind(1) for marks in feed.progress)
    boundary, new_boundary = settled // FOLD * FOLD, new_settled // FOLD * FOLD
    most, values = feed.most(length - boundary, FOLD - 1 + feed.max_rollback), memory.v.transpose(1, 2)

    def since_boundary(ring: Tensor, x: Tensor) -> Tensor:
        return rings.keep_first(rings.rejoin(ring, x, boundary, length, most), new_length - boundary)

    def of_this_call(x: Tensor) -> Tensor:
        return rings.take(x, length - boundary, feed.tokens) if most else x

    recent = {name: since_boundary(getattr(memory, name), x) for name, x in new.items()}
    k, w, beta, g = recent["k"], recent["w"], recent["beta"], recent.get("g")
    queries = rings.take(q, boundary - length, most + feed.tokens) if most else q
    with no_autocast(q.device):
        out, lse = frozen.attend_within(queries, k, since_boundary(values, v), w, beta, g, scale)
        out = of_this_call(out)
        if feed.most(boundary, 1):
            carried = of_this_call(carry_back(queries, w, beta, scale, backend))
            gates = None if g is None else of_this_call(g.cumsum(1))
            out = frozen.attend(Near(out.to(w.dtype), of_this_call(lse), carried, gates))

        moved = new_boundary - boundary
        passed = (feed.most(settled - boundary, FOLD - 1) + feed.tokens) // FOLD * FOLD
        if passed and (feed.is_first or feed.most(moved, 1)):
            settling = {name: rings.keep_first(x[:, :passed], moved) for name, x in recent.items()}
            _fold(feed, memory, frozen, settling, boundary, new_boundary, backend)

    rings.write(values, v, length, new_length)
    for name, x in new.items():
        rings.write(getattr(memory, name), x, length, new_length)
    return out.to(v.dtype)


def _fold(
    feed: Feed,
    memory: PathMemory,
    frozen: "Frozen",
    tokens: Tensors,
    start: Tensor,
    stop: Tensor,
    backend: str,
) -> None:
    """Move the boundary past ``tokens``, from ``start`` to ``stop``."""
    carried, gates, crossing = carry_forward(
        tokens["k"], tokens["w"], tokens["beta"], tokens.get("g"), backend
    )
    if feed.most(start, 1):
        frozen.carry(crossing)
    keys.freeze(memory, carried, start, stop)
    if memory.gates is not None and gates is not None:
        rings.write(memory.gates.transpose(1, 2), gates, start, stop)
