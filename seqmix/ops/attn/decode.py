"""What attention does with its frozen keys, in plain PyTorch. ``TritonDecoder`` has the same methods."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.attn.chunked import attend_causally
from seqmix.ops.attn.kv_cache import FOLD, AnyKVCache, Crossing, KVCache, LocalPartial, PathKVCache
from seqmix.ops.attn.softmax import Attended, average, capped, merge
from seqmix.ops.chunks import NEVER
from seqmix.ops.state import DecodeMetadata

# Queries go this many at a time, so that logits take memory linear in the number of keys.
_TILE = 128


class TorchDecoder:
    def __init__(self, decode: DecodeMetadata, cache: AnyKVCache, options: AttentionOptions) -> None:
        self.cache, self.options, self.window = cache, options, options.window
        self.length, committed = decode.seqlens.before.unbind(1)
        self.boundary = committed // FOLD * FOLD if isinstance(cache, PathKVCache) else self.length
        self.used = decode.most(self.boundary, cache.v.shape[2])

    def attend_within(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        """Attention among these tokens alone, and its log-sum-exp ``[B, T, HQ]``."""
        out, lse = attend_causally(inputs, self.options)
        return out, lse.squeeze(-1)

    def attend(self, local: LocalPartial) -> tuple[Tensor, Tensor]:
        """The queries' output and lse once they have also seen the frozen keys."""
        cache, tokens = self.cache, local.out.shape[1]
        position = rings.positions(self.boundary, self.used, cache.v.shape[2])
        first = self.length[:, None].long() + torch.arange(tokens, device=position.device) + 1
        first = (
            torch.zeros_like(first) if self.window is None else (first - min(self.window, 2**31)).clamp(min=0)
        )

        keys = cache.keys[:, :, : self.used].to(local.out.dtype)
        values = torch.where((position >= first[:, :1])[:, None, :, None], cache.v[:, :, : self.used], 0)
        values, heads, pieces = values.to(keys.dtype), keys.shape[1], []
        for start in range(0, tokens, _TILE):
            out, lse, queries, gates = (
                x if x is None else x[:, start : start + _TILE].transpose(1, 2) for x in local
            )
            assert out is not None and lse is not None and queries is not None
            # A group's queries share one product with its keys.
            logits = queries.reshape(len(keys), heads, -1, keys.shape[-1]) @ keys.mT
            logits = capped(logits * cache.sizes[:, :, None, : self.used], self.options.softcap).view(
                *lse.shape, -1
            )
            if cache.gates is not None and gates is not None:
                logits += cache.gates[:, :, None, : self.used] + gates[..., None]
            hidden = position[:, None, None] < first[:, None, start : start + _TILE, None]
            logits = logits.masked_fill_(hidden, NEVER).clamp_(min=NEVER)
            cached = average(logits.view(len(keys), heads, -1, self.used), values)
            cached = Attended(cached.out.view(out.shape), cached.lse.view(*lse.shape, 1))
            pieces.append(merge(Attended(out, lse[..., None]), cached))
        out, lse = (torch.cat([x.transpose(1, 2) for x in part], dim=1) for part in zip(*pieces, strict=True))
        return out, lse.squeeze(-1)

    def sum_gates(self) -> None:
        """Fill plain attention's ``gates`` from its ``g``, each by adding up only the gates that it spans."""
        cache = self.cache
        assert isinstance(cache, KVCache) and cache.g is not None and cache.gates is not None
        # The rings may be longer than the row, and no token before the first has a gate.
        back = self.length[:, None].long() - 1 - torch.arange(self.used, device=self.length.device)
        slot = (back % cache.g.shape[2])[:, None].expand(-1, cache.g.shape[1], -1)
        g = torch.where(back[:, None] >= 0, cache.g.gather(2, slot), 0)
        cache.gates.scatter_(2, slot, F.pad(g, (1, -1)).cumsum(2))

    def carry(self, crossing: Crossing) -> None:
        """Take the frozen keys to the new boundary."""
        keys = self.cache.keys[:, :, : self.used]
        keys.copy_(keys.to(crossing.product.dtype) @ crossing.product)
        if self.cache.gates is not None and crossing.gates is not None:
            self.cache.gates[:, :, : self.used] += crossing.gates[..., None]
