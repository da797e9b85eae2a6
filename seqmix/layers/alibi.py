"""ALiBi (arXiv 2108.12409): FoX with a constant gate for each head.

logit[i, j] = scale * k_j' q_i - slope * (i - j)
"""

import torch
from torch import Tensor

from seqmix.layers.context import MixContext
from seqmix.layers.registry import register
from seqmix.layers.softmax import SoftmaxMixer
from seqmix.ops.backends import working_dtype


@register("alibi")
class ALiBiAttention(SoftmaxMixer):
    """Softmax attention whose logits fall with distance, at a fixed slope for each query head.

    With `n` heads, a power of two, the slopes are `2 ** (-8 h / n)` for `h` from 1 to `n`. Further heads
    take the slopes in between, steepest first. The options are those of `NoPEAttention`.
    """

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        key = "alibi", self.num_heads, working_dtype(x.dtype), x.device
        g = context._constant(key, lambda: -self._slopes(x))
        return super().project_in(x, context) | {"g": g.expand(*x.shape[:2], -1)}

    def _slopes(self, x: Tensor) -> Tensor:
        n = 1 << (self.num_heads.bit_length() - 1)
        h = torch.arange(1, self.num_heads + 1, dtype=working_dtype(x.dtype), device=x.device)
        return torch.exp2(torch.where(h <= n, h, h - (n + 0.5)) * (-8 / n))
