"""PaTH attention, continued from frozen keys and a raw tail.

With the boundary ``b`` between key ``j`` and query ``i``, a logit splits into a part for each:

    logit[i, j] = scale * (H_{b-1} ... H_{j+1} k_j)' (H_b ... H_i q_i) + (g_{j+1} + ... + g_i)

So the keys before the boundary stay as they are, and only the new queries cross the tail. Once ``FOLD`` more
tokens have settled the boundary moves, and the frozen keys are multiplied by the product of what it passed.
"""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops import checks
from seqmix.ops.backends import no_autocast, resolve_backend, working_dtype
from seqmix.ops.decode import rings
from seqmix.ops.decode.carry import carry_back, carry_forward
from seqmix.ops.decode.feed import STEP_TOKENS, Feed
from seqmix.ops.decode.frozen import PortableFrozen
from seqmix.ops.decode.memory import FOLD, RUN, Near, PathMemory

if TYPE_CHECKING:
    from seqmix.ops.kernels.decode.passes import KernelFrozen

    Frozen = PortableFrozen | KernelFrozen

Tensors = dict[str, Tensor]

# Heads are filled with zeros to a multiple of this, which aligns every row for the kernels.
_CHANNELS = 16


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
    per_key = {"k": (k, "B T H K"), "v": (v, "B T H V"), "w": (w, "B T H K"), "beta": (beta, "B T H")}
    shapes = feed.checked_shapes(q=(q, "B T HQ K"), **per_key, g=(g, "B T HQ"))
    checks.check_qkv(q, k, v)
    checks.check_grouping("q", shapes["HQ"], shapes["H"])
    scale, window = checks.checked_scale(scale, shapes["K"]), checks.checked_window(window)
    backend = resolve_backend(backend, "path_attention", q.device, q.dtype, max(shapes["K"], shapes["V"]))

    wide = working_dtype(q.dtype)
    q, v = _aligned(q), _aligned(v)
    new = {"k": _aligned(k), "w": _aligned(w.to(wide)), "beta": beta.to(wide)}
    if g is not None:
        new["g"] = g.to(wide)
    memory = feed.recall(lambda: _new_memory(feed, new, v), lambda memory: _grown(memory, feed, window))

    if backend != "triton":
        out = _continue(feed, PortableFrozen(feed, memory, window), q, v, new, scale, backend)
    else:
        from seqmix.ops.kernels.decode.passes import KernelFrozen

        frozen = KernelFrozen(feed.progress, memory, window, q.shape[2])
        if feed.tokens <= STEP_TOKENS:
            out = frozen.step(q, new["k"], v, new["w"], new["beta"], new.get("g"), scale)
        else:
            out = _continue(feed, frozen, q, v, new, scale, backend)
    return out if out.shape[-1] == shapes["V"] else out[..., : shapes["V"]]


def _aligned(x: Tensor) -> Tensor:
    extra = -x.shape[-1] % _CHANNELS
    return F.pad(x, (0, extra)) if extra else x


def _new_memory(feed: Feed, new: Tensors, v: Tensor) -> PathMemory:
    """A whole tail, and no room yet for frozen keys."""
    slots = FOLD + feed.max_rollback + STEP_TOKENS
    tail = {name: rings.new_ring(x, slots + -slots % RUN) for name, x in new.items()}

    def heads_first(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return rings.new_ring(x, 0, dtype).transpose(1, 2)

    return PathMemory(
        *(tail["k"], tail["w"], tail["beta"], tail.get("g")),
        # Keys are rounded again at every fold, and float16 rounds 8 times more finely than bfloat16.
        keys=heads_first(new["k"], torch.float16 if v.dtype.itemsize == 2 else None),
        sizes=heads_first(new["beta"]),
        gates=heads_first(new["g"]) if "g" in new else None,
        v=heads_first(v),
    )


def _grown(memory: PathMemory, feed: Feed, window: int | None) -> PathMemory:
    """Double the room when it runs out, up to what a window needs. Until then no ring has gone round."""
    have = memory.v.shape[2]
    slots = have if have >= feed.reach else max(feed.reach, 2 * have)
    if window is not None:
        # The kernels read whole aligned tiles, so the window may start up to a tile early.
        slots = min(slots, window + feed.max_rollback + STEP_TOKENS + FOLD)
    slots += -slots % FOLD
    if slots <= have:
        return memory

    def longer(x: Tensor) -> Tensor:
        room = x.new_zeros(*x.shape[:2], slots, *x.shape[3:])
        room[:, :, :have] = x
        return room

    gates = None if memory.gates is None else longer(memory.gates)
    return memory._replace(
        keys=longer(memory.keys), sizes=longer(memory.sizes), gates=gates, v=longer(memory.v)
    )


def _continue(
    feed: Feed, frozen: "Frozen", q: Tensor, v: Tensor, new: Tensors, scale: float, backend: str
) -> Tensor:
    """Any number of tokens: attend among the tail and them, then to the frozen keys, then fold."""
    memory = frozen.memory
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
            _fold(feed, frozen, settling, boundary, new_boundary, backend)

    rings.write(values, v, length, new_length)
    for name, x in new.items():
        rings.write(getattr(memory, name), x, length, new_length)
    return out.to(v.dtype)


def _fold(feed: Feed, frozen: "Frozen", tokens: Tensors, start: Tensor, stop: Tensor, backend: str) -> None:
    """Move the boundary past ``tokens``, from ``start`` to ``stop``."""
    memory = frozen.memory
    keys, gates, crossing = carry_forward(tokens["k"], tokens["w"], tokens["beta"], tokens.get("g"), backend)
    if feed.most(start, 1):
        frozen.carry(crossing)
    sizes = keys.abs().amax(-1).clamp(min=torch.finfo(keys.dtype).tiny)
    for ring, x in ((memory.keys, keys / sizes[..., None]), (memory.sizes, sizes), (memory.gates, gates)):
        if ring is not None and x is not None:
            rings.write(ring.transpose(1, 2), x, start, stop)
