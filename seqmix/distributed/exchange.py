"""The all-to-all that trades a rank's slice of the tokens for its share of the heads, and back."""

from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor


class Exchange:
    """Moves `[batch, time, heads, ...]` tensors within a group. Rank `r` holds the `r`-th equal part."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def to_heads(self, x: Tensor) -> Tensor:
        """From some tokens of every head to every token of some heads."""
        return self._trade(x, scatter=2, gather=1)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The inverse of `to_heads`."""
        return self._trade(x, scatter=1, gather=2)

    def gather(self, x: Tensor) -> Tensor:
        """Join the ranks' `[batch, time]` slices along time."""
        return self.to_heads(x[..., None].expand(-1, -1, self.size))[..., 0]

    def own_part(self, x: Tensor, dim: int) -> Tensor:
        length = x.shape[dim] // self.size
        return x.narrow(dim, self.rank * length, length)

    def _trade(self, x: Tensor, scatter: int, gather: int) -> Tensor:
        parts = x.unflatten(scatter, (self.size, x.shape[scatter] // self.size)).movedim(scatter, 0)
        return _AllToAll.apply(parts, self.group).movedim(0, gather).flatten(gather, gather + 1)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A group cannot be copied, so the copy of a model shares it."""
        return self


class _AllToAll(torch.autograd.Function):
    """Sends `parts[r]` to rank `r`. This permutation is its own inverse, and so its own gradient."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        sent = parts.contiguous().view(-1)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        return received.view(parts.shape)

    @staticmethod
    def backward(ctx: Any, d_parts: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(d_parts, ctx.group), None
