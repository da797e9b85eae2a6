"""FIRE (arXiv 2310.04418): query ``i``'s logit on key ``j`` gains a learned function of their distance.

    bias = MLP(psi(i - j) / psi(max(L, i))),        psi(x) = ln(1 + |c x|)

The MLP has one input and one layer of ReLUs, so it is a line between any two of the knots at which a unit
switches. Each pair of tokens looks its line up, and no hidden layer is ever computed for it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.attention import SoftmaxMixer
from seqmix.layers.context import MixContext
from seqmix.layers.options import positive_float, positive_int
from seqmix.layers.precision import no_autocast, upcast
from seqmix.layers.registry import register

_SHARED = ("c", "threshold_gain", "mlp_in", "mlp_bias")


@register("fire")
class FIREAttention(SoftmaxMixer):
    """Softmax attention with the bias `mlp_out @ relu(mlp_in * u + mlp_bias)` at the scaled distance `u`.

    Args:
        mlp_width: The MLP's hidden units. It has one output for each head.
        threshold: Where `L` starts: `L = abs(threshold_gain) * threshold`. `c` starts at 0.1.
        options: Those of `SoftmaxMixer`.
    """

    no_weight_decay = (*SoftmaxMixer.no_weight_decay, *_SHARED)
    op_name = None
    shard_plan = SoftmaxMixer.shard_plan | dict.fromkeys(_SHARED, "replicate") | {"mlp_out": "colwise"}

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        mlp_width: int = 32,
        threshold: float = 512.0,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.mlp_width, factory = positive_int("mlp_width", mlp_width), self.factory_kwargs()
        self.threshold = positive_float("threshold", threshold)
        self.c = nn.Parameter(torch.empty(1, **factory))
        self.threshold_gain = nn.Parameter(torch.empty(1, **factory))
        self.mlp_in = nn.Parameter(torch.empty(mlp_width, **factory))
        self.mlp_bias = nn.Parameter(torch.empty(mlp_width, **factory))
        self.mlp_out = nn.Parameter(torch.empty(num_heads, mlp_width, **factory))
        self._reset_bias()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_bias()

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        """Each head's lines, `[batch, time, heads, mlp_width + 1]`, from the left."""
        rank = self._knots().argsort(stable=True).argsort()
        is_passed = rank < torch.arange(self.mlp_width + 1, device=x.device)[:, None]
        is_active = is_passed != self.mlp_in.signbit()
        with no_autocast(x.device):
            lines = {
                name: (upcast(self.mlp_out) @ (is_active * upcast(weight)).T).expand(*x.shape[:2], -1, -1)
                for name, weight in (("slope", self.mlp_in), ("offset", self.mlp_bias))
            }
        return super().project_in(x, context) | lines

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        (k, v), past = context.past(heads["k"], heads["v"], window=self.window)
        c = upcast(self.c).abs().expand(heads["q"].shape[:2]).contiguous()
        length = torch.maximum(upcast(self.threshold_gain).abs() * self.threshold, context.positions)
        shrink = 1 / (c * length).log1p().clamp(min=1e-12)
        # `bias` may index a tensor with a gradient only once, so `shrink` gets its own through `slope`.
        slope, offset = (heads["slope"] * shrink[..., None, None]).contiguous(), heads["offset"].contiguous()
        shrink, levels = shrink.detach(), self.mlp_width.bit_length()
        knots = F.pad(self._knots().sort().values, (0, 2**levels - self.mlp_width), value=torch.inf)

        def bias(row: Tensor, token: Tensor, head: Tensor, distance: Tensor) -> Tensor:
            psi = (c[row, token] * distance).log1p()
            u, line = (psi * shrink[row, token]).detach(), 0 * distance
            for level in reversed(range(levels)):  # a binary search for the number of knots below u
                line = torch.where(knots[line + (2**level - 1)] < u, line + 2**level, line)
            return slope[row, token, head, line] * psi + offset[row, token, head, line]

        return past.attention(heads["q"], k, v, bias=bias)

    def _knots(self) -> Tensor:
        return (-upcast(self.mlp_bias) / self.mlp_in).detach().nan_to_num()

    def _reset_bias(self) -> None:
        """The MLP starts as two `nn.Linear`s would."""
        nn.init.constant_(self.c, 0.1)
        nn.init.ones_(self.threshold_gain)
        nn.init.uniform_(self.mlp_in, -1, 1)
        nn.init.uniform_(self.mlp_bias, -1, 1)
        nn.init.uniform_(self.mlp_out, -(self.mlp_width**-0.5), self.mlp_width**-0.5)
