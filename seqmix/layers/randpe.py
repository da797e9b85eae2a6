"""Randomised positions (arXiv 2305.16843): RoPE, trained at a sorted random sample of a longer range."""

from typing import Any

import torch
from torch import Tensor

from seqmix.layers.attention import RoPEAttention
from seqmix.layers.context import MixContext
from seqmix.layers.options import positive_int
from seqmix.layers.registry import register


@register("randpe")
class RandPEAttention(RoPEAttention):
    """RoPE attention that draws its positions at each training call, from torch's generator on its device.

    After `eval()`, and with a cache, it is `rope`.

    Args:
        max_positions: A document of `n` tokens gets `n` of the positions below this, in order, and any choice
            is as likely as another. One of that many tokens or more gets the usual positions.
        options: Those of `RoPEAttention`.
    """

    unpad = is_random = True

    def __init__(
        self, hidden_size: int, num_heads: int, *, max_positions: int = 8192, **options: Any
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.max_positions = positive_int("max_positions", max_positions)

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        positions = context.positions
        if self.training and not context.has_cache:
            positions = self._drawn(positions)
        q, k = (self.rotary(heads[name], context, positions=positions) for name in "qk")
        return context.attention(q, k, heads["v"], window=self.window)

    def _drawn(self, positions: Tensor) -> Tensor:
        """Each document takes the start of one permutation, and one sort puts all of them in order."""
        limit, tokens = self.max_positions, positions.shape[1]
        permutation = torch.rand(limit, device=positions.device, dtype=torch.float32).argsort()
        drawn = torch.where(positions < limit, permutation[positions.clamp(max=limit - 1)], positions)
        document = (torch.arange(tokens, device=positions.device) - positions) * (limit + tokens)
        return (document + drawn).sort().values - document
