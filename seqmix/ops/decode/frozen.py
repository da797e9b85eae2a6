"""What attention does with its frozen keys, in plain PyTorch. ``KernelFrozen`` has the same methods."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.decode import rings
from seqmix.ops.decode.feed import Feed
from seqmix.ops.decode.memory import FOLD, AttentionMemory, Crossing, KeyMemory, Near, PathMemory
from seqmix.ops.portable.chunks import NEVER
from seqmix.ops.portable.path import attend_causally
from seqmix.ops.portable.softmax import Attended, average, merge

# Queries go this many at a time, so that logits take memory linear in the number of keys.
_TILE = 128


class PortableFrozen:
    def __init__(self, feed: Feed, memory: KeyMemory, window: int | None) -> None:
        self.memory, self.window = memory, window
        self.length, settled = feed.progress.before.unbind(1)
        self.boundary = settled // FOLD * FOLD if isinstance(memory, PathMemory) else self.length
        self.used = feed.most(self.boundary, memory.v.shape[2])

    def attend_within(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        w: Tensor | None,
        beta: Tensor | None,
        g: Tensor | None,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        """Attention among these tokens alone, and its log-sum-exp ``[B, T, HQ]``."""
        out, lse = attend_causally(q, k, v, w, beta, g, scale, self.window)
        return out, lse.squeeze(-1)

    def attend(self, near: Near) -> Tensor:
        """The attention of the queries once they have also seen the frozen keys."""
        memory, tokens = self.memory, near.out.shape[1]
        position = rings.positions(self.boundary, self.used, memory.v.shape[2])
        first = self.length[:, None].long() + torch.arange(tokens, device=position.device) + 1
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

    def sum_gates(self) -> None:
        """Fill plain attention's ``gates`` from its ``g``, each by adding up only the gates that it spans."""
        memory = self.memory
        assert isinstance(memory, AttentionMemory) and memory.g is not None and memory.gates is not None
        # The rings may be longer than the row, and no token before the first has a gate.
        back = self.length[:, None].long() - 1 - torch.arange(self.used, device=self.length.device)
        slot = (back % memory.g.shape[2])[:, None].expand(-1, memory.g.shape[1], -1)
        g = torch.where(back[:, None] >= 0, memory.g.gather(2, slot), 0)
        memory.gates.scatter_(2, slot, F.pad(g, (1, -1)).cumsum(2))

    def carry(self, crossing: Crossing) -> None:
        """Take the frozen keys to the new boundary."""
        keys = self.memory.keys[:, :, : self.used]
        keys.copy_(keys.to(crossing.product.dtype) @ crossing.product)
        if self.memory.gates is not None and crossing.gates is not None:
            self.memory.gates[:, :, : self.used] += crossing.gates[..., None]
