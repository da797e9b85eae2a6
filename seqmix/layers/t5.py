"""T5's relative bias (arXiv 1910.10683): query ``i``'s logit on key ``j`` gains ``table[bucket(i - j)]``."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from seqmix.layers.attention import SoftmaxMixer
from seqmix.layers.context import MixContext
from seqmix.layers.options import positive_int
from seqmix.layers.precision import upcast
from seqmix.layers.registry import register


@register("t5")
class T5Attention(SoftmaxMixer):
    """Softmax attention with a learned bias, which starts at 0, for each head and bucket of distances.

    Args:
        num_buckets: The first half hold one distance each, and the others widen logarithmically.
        max_distance: All distances from here on are in the last bucket.
        options: Those of `SoftmaxMixer`.
    """

    no_weight_decay = (*SoftmaxMixer.no_weight_decay, "relative_bias")
    op_name = None
    shard_plan = SoftmaxMixer.shard_plan | {"relative_bias": "colwise"}

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_buckets: int = 32,
        max_distance: int = 128,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.num_buckets = positive_int("num_buckets", num_buckets)
        self.max_distance = positive_int("max_distance", max_distance)
        if not 2 <= num_buckets <= max_distance:
            raise ValueError(f"num_buckets must be from 2 to max_distance={max_distance}, got {num_buckets}")
        self.relative_bias = nn.Parameter(torch.zeros(num_heads, num_buckets, **self.factory_kwargs()))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.relative_bias)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        """With a table for each token, a GPU's additions to its gradient seldom wait for each other."""
        table = upcast(self.relative_bias).expand(*x.shape[:2], -1, -1)
        return super().project_in(x, context) | {"table": table}

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        (k, v), past = context.past(heads["k"], heads["v"], window=self.window)
        table, buckets = heads["table"].contiguous(), self._buckets(torch.arange(k.shape[1], device=k.device))

        def bias(row: Tensor, token: Tensor, head: Tensor, distance: Tensor) -> Tensor:
            return table[row, token, head, buckets[distance]]

        return past.attention(heads["q"], k, v, bias=bias)

    def _buckets(self, distance: Tensor) -> Tensor:
        exact = self.num_buckets // 2
        steps = (self.num_buckets - exact) / math.log(self.max_distance / exact)
        # A distance that lies exactly on a bucket's edge must not be rounded below it.
        beyond = ((distance.clamp(min=exact).float() / exact).log() * steps + 1e-5).long()
        return (distance.clamp(max=exact) + beyond).clamp(max=self.num_buckets - 1)
