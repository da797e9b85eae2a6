"""`context.past`: the earlier tokens of some tensors, and attention over them that holds no full matrix.

Tokens lie in order along an axis of slots. New token ``t`` has the slot ``slots[t]``, and sees slot ``j`` if

    0 <= slots[t] - j <= spans[t],        spans[t] = min(position[t], window - 1)
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqmix import ops
from seqmix.layers import flex
from seqmix.layers.history import extend, keep
from seqmix.layers.options import check_option_names
from seqmix.layers.precision import no_autocast, upcast
from seqmix.ops import rings
from seqmix.ops.state import DecodeMetadata

# Plain PyTorch holds the logits of this many queries at a time.
BLOCK = 256


@dataclass(frozen=True)
class Past:
    """Where a call's tokens lie among those that `MixContext.past` returns, and which of them each sees.

    Attributes:
        slots: Each new token's index among them, int64 `[batch or 1, time]`.
        spans: How many tokens before itself each one sees, in the same shape.
        is_empty: Whether they are this call's tokens alone, as without a cache and on a cache's first call.
    """

    slots: Tensor
    spans: Tensor
    is_empty: bool
    _window: int | None
    _cu_seqlens: Tensor | None
    _defaults: dict[str, Any]  # the context's options for attention

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        bias: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor] | None = None,
        start: int = 0,
        **options: Any,
    ) -> Tensor:
        """Return the softmax attention of new tokens over those that they see. Memory is linear in length.

        If `is_empty` it runs on `ops.attention`, or with a `bias` or a `start` on FlexAttention, given a GPU
        and over 1024 queries. Otherwise it takes 256 queries at a time in plain PyTorch.

        Args:
            q: `[batch, queries, heads, dim]`, of the new tokens from `start` on.
            k: `[batch, S, key heads, dim]`, a key for each slot.
            v: `[batch, S, key heads, value dim]`.
            bias: `bias(row, token, head, distance)` is added to the logits. It gets integer tensors that
                broadcast, with `distance` below `S`. It may use pointwise functions and index other tensors,
                but only once each if they need a gradient.
            start: The first of the new tokens that `q` holds.
            options: `scale` and `softcap`, as for `ops.attention`. They default to a `SoftmaxMixer`'s own,
                and its sinks apply too.
        """
        check_option_names("Past.attention", options, ("scale", "softcap"))
        if not 0 <= start <= self.slots.shape[1] - q.shape[1]:
            raise ValueError(
                f"q must lie in the call's {self.slots.shape[1]} tokens, got {q.shape[1]} from {start} on"
            )
        options, stop = self._defaults | options, start + q.shape[1]
        if self.is_empty:
            k, v = k[:, :stop], v[:, :stop]
            if bias is None and start == 0:
                bounds = None if self._cu_seqlens is None else self._cu_seqlens.clamp(max=stop)
                return ops.attention(q, k, v, window=self._window, cu_seqlens=bounds, **options)

        scale, sinks, softcap = (options.get(name) for name in ("scale", "sinks", "softcap"))
        scale = q.shape[3] ** -0.5 if scale is None else scale
        with no_autocast(q.device):
            if self.is_empty and flex.applies(q, v, options["backend"]):
                first = (self.slots - self.spans)[0, start:stop]
                return flex.attention(q, k, v, first, bias, scale, sinks, softcap)
            blocks = (q.shape[1] + BLOCK - 1) // BLOCK
            attend = functools.partial(self._attend, bias=bias, sinks=sinks, softcap=softcap)
            queries, keys, values = scale * upcast(q), upcast(k), upcast(v)
            if blocks <= 1:
                return attend(queries, keys, values, start).to(v.dtype)
            parts = [
                checkpoint(attend, part, keys, values, start + index * BLOCK, use_reentrant=False)
                for index, part in enumerate(queries.split(BLOCK, dim=1))
            ]
            return torch.cat(parts, dim=1).to(v.dtype)

    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        start: int,
        *,
        bias: Callable[..., Tensor] | None,
        sinks: Tensor | None,
        softcap: float | None,
    ) -> Tensor:
        stop = start + q.shape[1]
        if self.is_empty:
            k, v = k[:, :stop], v[:, :stop]
        row, token, head, slot = (torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[1]))
        distance = self.slots[:, None, start:stop, None] - slot
        is_hidden = (distance < 0) | (distance > self.spans[:, None, start:stop, None])

        logits = torch.einsum("bthgd,bshd->bhgts", q.unflatten(2, (k.shape[2], -1)), k).flatten(1, 2)
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        if bias is not None:
            where = row[:, None, None, None], start + token[:, None], head[:, None, None]
            logits = logits + bias(*where, distance.clamp(0, k.shape[1] - 1))
        logits = logits.masked_fill(is_hidden, -torch.inf)
        weights = logits.softmax(3)
        if sinks is not None:
            weights = weights * (logits.logsumexp(3, keepdim=True) - sinks[:, None, None]).sigmoid()
        return torch.einsum("bhgts,bshd->bthgd", weights.unflatten(1, (v.shape[2], -1)), v).flatten(2, 3)


def past_of(
    positions: Tensor, window: int | None, cu_seqlens: Tensor | None, defaults: dict[str, Any]
) -> Past:
    """For a call whose tokens, at `positions`, have none before them."""
    slots = torch.arange(positions.shape[1], device=positions.device)[None]
    spans = positions if window is None else positions.clamp(max=window - 1)
    return Past(slots, spans, True, window, cu_seqlens, defaults)


def cached_past(
    decode: DecodeMetadata, tensors: Sequence[Tensor], window: int | None, defaults: dict[str, Any]
) -> tuple[tuple[Tensor, ...], Past]:
    length, new_length = (seqlens[:, 0] for seqlens in decode.seqlens)
    token = torch.arange(decode.tokens, device=length.device)[None]
    positions = length[:, None] + token
    if window is None:
        joined = extend(decode, "past", tensors)
        slots, spans = positions, positions
    else:  # A ring holds the window, and what a rollback would bring back into it.
        earlier = min(window - 1, decode.reach)
        kept = keep(decode, "past", tensors, limit=window + decode.max_rollback)
        pairs = list(zip(kept, tensors, strict=True))
        joined = tuple(rings.rejoin(ring, x, length - earlier, length, earlier) for ring, x in pairs)
        for ring, x in pairs:
            rings.write(ring, x, length, new_length)
        slots, spans = earlier + token, positions.clamp(max=window - 1)
    if decode.is_first:
        return tuple(tensors), past_of(token, window, None, defaults)
    return joined, Past(slots, spans, False, window, None, defaults)
