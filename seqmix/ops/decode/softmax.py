"""Plain attention, continued: new tokens attend to each other and to the frozen keys, then join them.

This is path.py with the boundary at the row's length, since a key that meets no reflection needs no tail.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from seqmix import ops
from seqmix.ops import checks
from seqmix.ops.backends import no_autocast, resolve_backend, working_dtype
from seqmix.ops.decode import keys, rings
from seqmix.ops.decode.feed import STEP_TOKENS, Feed
from seqmix.ops.decode.frozen import PortableFrozen
from seqmix.ops.decode.memory import AttentionMemory, Near

if TYPE_CHECKING:
    from seqmix.ops.decode.path import Frozen


def attention(
    feed: Feed,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    scale: float | None,
    window: int | None,
    backend: str,
) -> Tensor:
    """``ops.attention`` for the tokens of this call."""
    shapes = feed.checked_shapes()
    scale, window = checks.checked_softmax(shapes, q, k, v, g, scale, window)
    chosen = resolve_backend(backend, "attention", q.device, q.dtype, max(shapes["K"], shapes["V"]))

    q, k, v = keys.aligned(q), keys.aligned(k), keys.aligned(v)
    g = g if g is None else keys.cast(g, working_dtype(q.dtype))
    memory = feed.recall(lambda: _new_memory(k, v, g), lambda memory: keys.grown(memory, feed, window))
    frozen: Frozen
    if chosen == "triton":
        from seqmix.ops.kernels.decode.passes import KernelFrozen

        frozen = KernelFrozen(feed.progress, memory, window, q.shape[2])
        if feed.tokens <= STEP_TOKENS:
            return keys.trimmed(frozen.plain_step(q, k, v, g, scale), shapes["V"])
    else:
        frozen = PortableFrozen(feed, memory, window)

    length, new_length = (marks[:, 0] for marks in feed.progress)
    if feed.most(length, 1):
        out = _attend(frozen, q, k, v, g, scale)
    else:
        # Prompts differ in length, and on a GPU SDPA may make a new plan for each.
        backend = chosen if q.is_cuda else backend
        out = ops.attention(q, k, v, g=g, scale=scale, window=window, backend=backend)
    keys.freeze(memory, k, length, new_length)
    for ring, x in ((memory.v, v), (memory.g, g)):
        if ring is not None and x is not None:
            rings.write(ring.transpose(1, 2), x, length, new_length)
    return keys.trimmed(out, shapes["V"])


def _new_memory(k: Tensor, v: Tensor, g: Tensor | None) -> AttentionMemory:
    frozen, sizes, gates, values = keys.no_keys(k, v, g)
    return AttentionMemory(frozen, sizes, gates, values, g=gates)  # Growing gives each room of its own.


def _attend(frozen: "Frozen", q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, scale: float) -> Tensor:
    wide = working_dtype(q.dtype)
    with no_autocast(q.device):
        out, lse = frozen.attend_within(q, k, v, None, None, g, scale)
        if g is not None:
            frozen.sum_gates()
        near = Near(out.to(wide), lse, scale * q.to(wide), g if g is None else g.cumsum(1))
        return frozen.attend(near).to(v.dtype)
