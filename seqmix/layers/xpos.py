"""xPos (arXiv 2212.10554): RoPE, with pair ``m`` of the logit scaled by ``zeta_m^((i - j) / scale_base)``.

    zeta_m = (2 m + 0.4 d) / (1.4 d),        with d the number of channels that turn

The power splits at any token ``p`` into ``zeta^(i - p)`` on q and ``zeta^(p - j)`` on k. With ``p = 0`` these
overflow on long rows, so each run of queries splits it at its own middle.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.layers.attention import RoPEAttention
from seqmix.layers.context import MixContext
from seqmix.layers.options import positive_float
from seqmix.layers.registry import register

# Over a run the factors span this ratio, which float16 holds. The attention kernels round q and k to it.
_RANGE = 2.0**16


@register("xpos")
class XPosAttention(RoPEAttention):
    """RoPE attention whose fast pairs fade with distance.

    Args:
        scale_base: The distance over which pair `m` fades by `zeta_m`.
        options: Those of `RoPEAttention`.
    """

    def __init__(
        self, hidden_size: int, num_heads: int, *, scale_base: float = 512.0, **options: Any
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.scale_base = positive_float("scale_base", scale_base)
        self._run_length = math.ceil(self.scale_base * math.log(_RANGE) / math.log(1.4 / 0.4))

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k = self.rotary(heads["q"], context), self.rotary(heads["k"], context)
        (k, v), past = context.past(k, heads["v"], window=self.window)
        dtype, pairs = torch.promote_types(q.dtype, torch.float32), self.rotary.pairs
        zeta = (torch.arange(pairs, dtype=dtype, device=q.device) / pairs + 0.4) / 1.4
        rates = F.pad((zeta.log() / self.scale_base).repeat(2), (0, self.head_dim - 2 * pairs))

        def faded(x: Tensor, distance: Tensor) -> Tensor:
            return (x * (distance[..., None, None] * rates).exp()).to(x.dtype)

        runs, size = [], self._run_length
        for index in range(max((q.shape[1] + size - 1) // size, 1)):
            queries, slots = (x[:, index * size : (index + 1) * size] for x in (q, past.slots))
            middle = (slots[:, :1] + slots[:, -1:]) // 2
            # Keys after the run are hidden from it, but must stay finite.
            slot = torch.arange(k.shape[1], device=k.device).minimum(slots[:, -1:])
            queries, keys = faded(queries, slots - middle), faded(k, middle - slot)
            runs.append(past.attention(queries, keys, v, start=index * size))
        return runs[0] if len(runs) == 1 else torch.cat(runs, dim=1)
