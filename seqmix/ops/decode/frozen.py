"""What PaTH does with its frozen keys, in plain PyTorch. The kernels have a class with the same methods."""

import torch
from torch import Tensor

from seqmix.ops.decode.feed import Feed
from seqmix.ops.decode.memory import FOLD, Crossing, Near, PathMemory
from seqmix.ops.portable.chunks import NEVER
from seqmix.ops.portable.path import attend_causally
from seqmix.ops.portable.softmax import Attended, average, merge

# Queries go this many at a time, so that logits take memory linear in the number of keys.
_TILE = 128


class PortableFrozen:
    def __init__(self, feed: Feed, memory: PathMemory, window: int | None) -> None:
        self.memory, self.window = memory, window
        self.length, settled = feed.progress.before.unbind(1)
        self.boundary = settled // FOLD * FOLD
        self.used = feed.most(self.boundary, memory.v.shape[2])

    def attend_within(
        self, q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        """PaTH attention among these tokens alone, and its log-sum-exp ``[B, T, HQ]``."""
        out, lse = attend_causally(q, k, v, w, beta, g, scale, self.window)
        return out, lse.squeeze(-1)

    def attend(self, near: Near) -> Tensor:
        """The attention of the queries once they have also seen the frozen keys."""
        memory, tokens = self.memory, near.out.shape[1]
        slot, slots = torch.arange(self.used, device=self.length.device), memory.v.shape[2]
        position = slot + (self.boundary[:, None] - 1 - slot) // slots * slots
        first = self.length[:, None].long() + torch.arange(tokens, device=slot.device) + 1
        first = (
            torch.zeros_like(first) if self.window is None else (first - min(self.window, 2**31)).clamp(min=0)
        )

        keys = memory.keys[:, :, : self.used].to(near.out.dtype)
        values = torch.where((position >= first[:, :1])[:, None, :, None], memory.v[:, :, : self.used], 0)
        values, heads, pieces = values.to(keys.dtype), keys.shape[1], []
        for start in range(0, tokens, _TILE):
            out, lse, queries, gates = (
                x if x is None else x[:, start : start + _TILE].transpose(1, 2) for x in near
            )
            assert out is not None and lse is not None and queries is not None
            # A group's queries share one product with its keys.
            logits = queries.reshape(len(keys), heads, -1, keys.shape[-1]) @ keys.mT
            logits = (logits * memory.sizes[:, :, None, : self.used]).view(*lse.shape, -1)
            if memory.gates is not None and gates is not None:
                logits += memory.gates[:, :, None, : self.used] + gates[..., None]
            hidden = position[:, None, None] < first[:, None, start : start + _TILE, None]
            logits = logits.masked_fill_(hidden, NEVER).clamp_(min=NEVER)
            far = average(logits.view(len(keys), heads, -1, self.used), values)
            far = Attended(far.out.view(out.shape), far.lse.view(*lse.shape, 1))
            pieces.append(merge(Attended(out, lse[..., None]), far).out.transpose(1, 2))
        return torch.cat(pieces, dim=1)

    def carry(self, crossing: Crossing) -> None:
        """Take the frozen keys to the new boundary."""
        keys = self.memory.keys[:, :, : self.used]
        keys.copy_(keys.to(crossing.product.dtype) @ crossing.product)
        if self.memory.gates is not None and crossing.gates is not None:
            self.memory.gates[:, :, : self.used] += crossing.gates[..., None]
