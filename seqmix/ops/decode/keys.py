"""The rings of frozen keys and of values, which PaTH and plain attention both keep."""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.backends import working_dtype
from seqmix.ops.decode import rings
from seqmix.ops.decode.feed import STEP_TOKENS, Feed
from seqmix.ops.decode.memory import FOLD, AttentionMemory, KeyMemory, PathMemory

Memory = TypeVar("Memory", PathMemory, AttentionMemory)

# Heads are filled with zeros to a multiple of this, which aligns every row for the kernels.
_CHANNELS = 16

# The fields with a slot for every key. PaTH's ``g`` belongs to its tail.
_GROWING = {
    PathMemory: ("keys", "sizes", "gates", "v"),
    AttentionMemory: ("keys", "sizes", "gates", "v", "g"),
}


def aligned(x: Tensor) -> Tensor:
    extra = -x.shape[-1] % _CHANNELS
    return F.pad(x, (0, extra)) if extra else x


def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """``to`` costs host time even when it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def trimmed(out: Tensor, size: int) -> Tensor:
    """Undo ``aligned``."""
    return out if out.shape[-1] == size else out[..., :size]


def no_keys(k: Tensor, v: Tensor, g: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """``keys``, ``sizes``, ``gates`` and ``v`` for tokens like these, with no room yet."""

    def heads_first(x: Tensor, dtype: torch.dtype) -> Tensor:
        return rings.new_ring(x, 0, dtype).transpose(1, 2)

    wide = working_dtype(v.dtype)
    # PaTH's keys are rounded again at every fold, and float16 rounds 8 times more finely than bfloat16.
    keys = heads_first(k, torch.float16 if v.dtype.itemsize == 2 else wide)
    return (
        keys,
        heads_first(k[..., 0], wide),
        g if g is None else heads_first(g, wide),
        heads_first(v, v.dtype),
    )


def grown(memory: Memory, feed: Feed, window: int | None) -> Memory:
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

    with torch.inference_mode(False):  # as in ``Feed.recall``
        old = {name: getattr(memory, name) for name in _GROWING[type(memory)]}
        larger: dict[str, Any] = {name: longer(x) for name, x in old.items() if x is not None}
    return memory._replace(**larger)


def freeze(memory: KeyMemory, keys: Tensor, start: Tensor, stop: Tensor) -> None:
    """Write the leading ``keys [B, T, H, K]`` at the positions from ``start`` to ``stop``."""
    keys = keys.to(memory.sizes.dtype)
    sizes = keys.abs().amax(-1).clamp(min=torch.finfo(keys.dtype).tiny)
    rings.write(memory.keys.transpose(1, 2), keys / sizes[..., None], start, stop)
    rings.write(memory.sizes.transpose(1, 2), sizes, start, stop)
