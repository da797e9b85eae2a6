"""Attention with rotary position embedding (arXiv 2104.09864). With pairs of channels as complex numbers:

logit[i, j] = scale * Re sum_m conj(k_jm) exp(i (i - j) theta_m) q_im
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from seqmix.layers.context import MixContext
from seqmix.layers.frequencies import Frequencies
from seqmix.layers.registry import register
from seqmix.layers.softmax import SoftmaxMixer
from seqmix.ops.rope.api import rotate


@register("rope")
class RoPEAttention(SoftmaxMixer):
    """Softmax attention whose q and k turn with their position. As in Llama, a pair is `m` and `m + pairs`.

    Args:
        rope_base: Pair `m` turns by `rope_base ** (-m / pairs)` radians a token.
        rope_fraction: The share of each head that turns: its leading channels, rounded down to whole pairs.
        rope_scaling: None, or a dict in transformers' keys whose `"rope_type"` is `"yarn"`, `"llama3"` or
            `"linear"`.
        options: Those of `NoPEAttention`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        rope_base: float = 10000.0,
        rope_fraction: float = 1.0,
        rope_scaling: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self._frequencies = Frequencies(self.head_dim, rope_base, rope_fraction, rope_scaling)

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k = heads["q"], heads["k"]
        turn = context._positions(q), self._theta(q, context), self._frequencies.gain, self.backend
        return super().mix(heads | {"q": rotate(q, *turn), "k": rotate(k, *turn)}, context)

    def _derived_settings(self) -> dict[str, Any]:
        return {"the frequencies": vars(self._frequencies)}

    def _theta(self, q: Tensor, context: MixContext) -> Tensor:
        return context._constant((self._frequencies, q.device), lambda: self._frequencies.on(q.device))
