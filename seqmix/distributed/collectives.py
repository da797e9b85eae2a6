"""What the ranks of tensor parallelism say to each other. The two sums are Megatron's `f` and `g`."""

from typing import Any, Self

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class TensorGroup:
    """The ranks that share out the heads."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.ranks = group, group.rank(), group.size()

    def share(self, x: Tensor) -> Tensor:
        """Hand `x`, which every rank has, to each one's own heads. Its gradient is the sum of theirs."""
        return _SumGradient.apply(x, self.group) if x.requires_grad and torch.is_grad_enabled() else x

    def sum(self, x: Tensor) -> Tensor:
        """Add up what the ranks' heads give."""
        return _Sum.apply(x, self.group)

    def join_heads(self, x: Tensor) -> Tensor:
        """Put the ranks' `[batch, time, heads, dim]` side by side."""
        heads = x.shape[2]
        return self.sum(F.pad(x, (0, 0, self.rank * heads, (self.ranks - 1 - self.rank) * heads)))

    def from_first(self, x: Tensor) -> Tensor:
        """The first rank's `x`."""
        return self.sum(x * (self.rank == 0))

    def check_same_ids(self, ids: Tensor) -> None:
        """Summing the heads of different texts would give garbage in silence. A GPU does not wait here."""
        place = torch.arange(1, ids.numel() + 1, device=ids.device)
        checksum = ((ids.flatten() + 1) * place).sum(0, keepdim=True)
        extremes = torch.cat([checksum, -checksum])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self.group)
        message = "under tensor parallelism every rank of the mesh must pass the same input_ids"
        if ids.is_cuda or torch.compiler.is_compiling():
            torch._assert_async(extremes.sum() == 0, message)
        elif extremes.sum() != 0:
            raise ValueError(message)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A group cannot be copied, so the copy of a model shares it."""
        return self


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor, None]:
        return _SumGradient.apply(d_total, ctx.group), None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, d_x: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(d_x, ctx.group), None
