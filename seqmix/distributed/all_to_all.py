"""The all-to-all of context parallelism: it trades tokens for heads (Ulysses), or passes states on."""

from typing import Any, Self

import torch
import torch.distributed as dist
from einops import rearrange
from torch import Tensor


class AllToAll:
    """The layers' `TokenSplit`, on a process group. Rank `r` holds the `r`-th equal part."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.ranks = group, group.rank(), group.size()

    def to_heads(self, heads: dict[str, Tensor]) -> dict[str, Tensor]:
        for name, x in heads.items():
            if x.shape[2] % self.ranks:
                raise ValueError(
                    f"context parallelism over {self.ranks} ranks needs head counts that are multiples of "
                    f"{self.ranks}, but project_in has heads of {name}={x.shape[2]}"
                )
        return {name: self._to_heads(x) for name, x in heads.items()}

    def to_tokens(self, x: Tensor) -> Tensor:
        parts = rearrange(x, "b (rank t) h ... -> rank b t h ...", rank=self.ranks)
        return rearrange(_AllToAll.apply(parts, self.group), "rank b t h ... -> b t (rank h) ...")

    def gather(self, x: Tensor) -> Tensor:
        return self._to_heads(x[..., None].expand(-1, -1, self.ranks))[..., 0]

    def from_each(self, x: Tensor) -> Tensor:
        return _AllToAll.apply(x.expand(self.ranks, *x.shape), self.group)

    def own_part(self, x: Tensor, dim: int) -> Tensor:
        length = x.shape[dim] // self.ranks
        return x.narrow(dim, self.rank * length, length)

    def check_equal_slices(self, x: Tensor) -> None:
        """An all-to-all of unequal parts would hang or read garbage. On a GPU this does not wait."""
        own = torch.stack([x.new_full((1,), size, dtype=torch.int64) for size in x.shape[:2]])
        shapes = self.gather(own)
        message = "under context parallelism every rank must pass the same [batch, time]"
        if x.is_cuda or torch.compiler.is_compiling():
            torch._assert_async((shapes == own).all(), message)
        elif (shapes != own).any():
            raise ValueError(f"{message}, got {shapes.T.tolist()}; pad the sequences at their end")

    def _to_heads(self, x: Tensor) -> Tensor:
        parts = rearrange(x, "b t (rank h) ... -> rank b t h ...", rank=self.ranks)
        return rearrange(_AllToAll.apply(parts, self.group), "rank b t h ... -> b (rank t) h ...")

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
