"""Rings of tokens, ``[B, slots, ...]``: a row's token at position ``p`` lives in slot ``p % slots``.

Positions are ``[B]`` tensors, and no value is read on the host. Slots may hold anything, NaN included, beyond
a row's length, so what is read is cleared by selection.
"""

import torch
from torch import Tensor


def new_ring(like: Tensor, slots: int, dtype: torch.dtype | None = None) -> Tensor:
    """A ring for tokens like those of ``like [B, T, ...]``."""
    return like.new_zeros(len(like), slots, *like.shape[2:], dtype=dtype)


def take(x: Tensor, start: Tensor, count: int) -> Tensor:
    """``count`` tokens of each row from its own ``start``, going round at the ends."""
    return x[_rows(x), _run(start, count) % x.shape[1]]


def positions(stop: Tensor, count: int, slots: int) -> Tensor:
    """The latest position before ``stop`` in each of the first ``count`` slots. It may be negative."""
    slot = torch.arange(count, device=stop.device)
    return slot + (stop[:, None] - 1 - slot) // slots * slots


def keep_first(x: Tensor, counts: Tensor) -> Tensor:
    """``x`` with zeros after each row's first ``counts`` tokens."""
    return keep_first_of_each({"x": x}, counts)["x"]


def keep_first_of_each(tensors: dict[str, Tensor], counts: Tensor) -> dict[str, Tensor]:
    """``keep_first`` for tensors of one length, which share the mask."""
    tokens = next(iter(tensors.values())).shape[1]
    kept = torch.arange(tokens, device=counts.device) < counts[:, None]
    return {name: _select(kept, x, 0) for name, x in tensors.items()}


def rejoin(ring: Tensor, x: Tensor, start: Tensor, length: Tensor, most: int) -> Tensor:
    """The ring's tokens from ``start`` to ``length``, of which no row has over ``most``, followed by ``x``.

    The result has ``most + T`` tokens. Those at negative positions are 0, and spare ones repeat ``x``.
    """
    if most == 0:
        return x
    position = _run(start, most + x.shape[1])
    kept = _select(position >= 0, take(ring, start, position.shape[1]), 0)
    return _select(position < length[:, None], kept, take(x, start - length, position.shape[1]))


def write(ring: Tensor, x: Tensor, start: Tensor, stop: Tensor) -> None:
    """Put the leading tokens of ``x`` at the positions from ``start`` to ``stop``, or the last that fit."""
    count = min(x.shape[1], ring.shape[1])
    first = torch.maximum(start, stop - count)
    position = _run(first, count)
    slots = _rows(ring), position % ring.shape[1]
    ring[slots] = _select(position < stop[:, None], take(x, first - start, count).to(ring.dtype), ring[slots])


def fill(ring: Tensor, x: Tensor) -> None:
    """``write`` all of ``x`` from position 0, in a tenth of the launches."""
    tokens, slots = x.shape[1], ring.shape[1]
    ring[:, :tokens] = x if tokens <= slots else x[:, -slots:].roll(tokens % slots, 1)


def _run(start: Tensor, count: int) -> Tensor:
    return start[:, None] + torch.arange(count, device=start.device)


def _rows(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)[:, None]


def _select(chosen: Tensor, x: Tensor, other: Tensor | int) -> Tensor:
    return torch.where(chosen.view(*chosen.shape, *[1] * (x.ndim - 2)), x, other)
