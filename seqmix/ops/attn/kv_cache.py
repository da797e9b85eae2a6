"""What attention keeps between calls: rings (see ``ops/rings.py``) of keys and values.

A key is frozen once it has been carried to the cache's boundary. Queries then meet it as in plain attention.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.backends import working_dtype
from seqmix.ops.state import MAX_DECODE_TOKENS, DecodeMetadata

# PaTH freezes its keys this many at a time.
FOLD = 64

# The slots of its tail are a multiple of this, so that an aligned run of tokens never goes round.
RUN = 16


class PathKVCache(NamedTuple):
    """Keys frozen at ``boundary = committed // FOLD * FOLD``, and a tail of the raw inputs since.

    The first four are the tail's rings. The others are rings too, with the heads before the slots, and go
    round only under a window.
    """

    k: Tensor
    w: Tensor
    beta: Tensor
    g: Tensor | None
    keys: Tensor  # [B, H, slots, K] carried to the boundary, over their size; float16 for 16-bit input
    sizes: Tensor  # [B, H, slots] each key's largest entry when it was frozen
    gates: Tensor | None  # [B, HQ, slots] g_{j+1} + ... + g_{boundary - 1}
    v: Tensor  # [B, H, slots, V] of the tail too


class KVCache(NamedTuple):
    """``PathKVCache`` for keys that never change: each freezes at once, so the boundary is ``length``."""

    keys: Tensor
    sizes: Tensor
    gates: Tensor | None  # summed afresh from g at each call, since a rollback cannot subtract -inf
    v: Tensor
    g: Tensor | None  # [B, HQ, slots]


AnyKVCache = PathKVCache | KVCache


class LocalPartial(NamedTuple):
    """Each query's attention over the tokens from the boundary on, and what it takes past the boundary."""

    out: Tensor  # [B, T, HQ, V]
    lse: Tensor  # [B, T, HQ]
    queries: Tensor  # [B, T, HQ, K] scaled, and carried back to the boundary
    gates: Tensor | None  # [B, T, HQ] g_boundary + ... + g_i


class Crossing(NamedTuple):
    """What the tokens between the old boundary and the new one do to the keys before them."""

    product: Tensor  # [B, H, K, K] H_first ... H_last
    gates: Tensor | None  # [B, HQ] g_first + ... + g_last


State = TypeVar("State", PathKVCache, KVCache)

# Heads are filled with zeros to a multiple of this, which aligns every row for the kernels.
_CHANNELS = 16

# The fields with a slot for every key. PaTH's ``g`` belongs to its tail.
_GROWING = {
    PathKVCache: ("keys", "sizes", "gates", "v"),
    KVCache: ("keys", "sizes", "gates", "v", "g"),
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


def grown(cache: State, decode: DecodeMetadata, window: int | None) -> State:
    """Double the room when it runs out, up to what a window needs. Until then no ring has gone round."""
    have = cache.v.shape[2]
    slots = have if have >= decode.reach else max(decode.reach, 2 * have)
    if window is not None:
        # The kernels read whole aligned tiles, so the window may start up to a tile early.
        slots = min(slots, window + decode.max_rollback + MAX_DECODE_TOKENS + FOLD)
    slots += -slots % FOLD
    if slots <= have:
        return cache

    def longer(x: Tensor) -> Tensor:
        room = x.new_zeros(*x.shape[:2], slots, *x.shape[3:])
        room[:, :, :have] = x
        return room

    with torch.inference_mode(False):  # as in ``DecodeMetadata.recall``
        old = {name: getattr(cache, name) for name in _GROWING[type(cache)]}
        larger: dict[str, Any] = {name: longer(x) for name, x in old.items() if x is not None}
    return cache._replace(**larger)


def freeze(cache: AnyKVCache, keys: Tensor, write: Callable[[Tensor, Tensor], None]) -> None:
    """Store ``keys [B, T, H, K]``. ``write`` puts tokens into a ring."""
    keys = keys.to(cache.sizes.dtype)
    sizes = keys.abs().amax(-1).clamp(min=torch.finfo(keys.dtype).tiny)
    write(cache.keys.transpose(1, 2), keys / sizes[..., None])
    write(cache.sizes.transpose(1, 2), sizes)
