"""PaTH attention and PaTH-FoX.

logit[i, j] = scale * k_j' H_{j+1} ... H_i q_i + (g_{j+1} + ... + g_i),    H_t = I - beta_t w_t w_t'
"""

from typing import Any

from torch import Tensor, nn

from seqmix.layers.context import MixContext
from seqmix.layers.convolution import ShortConvolution
from seqmix.layers.options import positive_int
from seqmix.layers.precision import narrow, widen
from seqmix.layers.registry import register
from seqmix.layers.softmax import ForgetProjection, SoftmaxMixer, log_forget
from seqmix.ops.checks import check_flag


@register("path")
class PaTHAttention(SoftmaxMixer):
    """Softmax attention that encodes position by a product of data-dependent Householder matrices.

    Args:
        w_rank: Rank of the projection to w. None makes it full.
        conv_size: Width of the short convolution on w.
        options: Those of `NoPEAttention`. w and beta have `num_kv_heads` heads.
    """

    _op = "path_attention"
    _norm_names = ("maybe_q_norm", "maybe_k_norm")

    def __init__(
        self, hidden_size: int, num_heads: int, *, w_rank: int | None = 32, conv_size: int = 3, **options: Any
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        factory, key_size = self._factory(), self.k_proj.out_features
        self.w_proj: nn.Module
        if w_rank is None:
            self.w_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        else:
            self.w_proj = nn.Sequential(
                nn.Linear(hidden_size, positive_int("w_rank", w_rank), bias=False, **factory),
                nn.Linear(w_rank, key_size, bias=False, **factory),
            )
        self.w_conv1d = ShortConvolution(key_size, conv_size, **factory)
        self.bt_proj = nn.Linear(hidden_size, self.num_kv_heads, **factory)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = narrow(x)
        return super().project_in(x, context) | {
            "w": self.w_proj(x).unflatten(-1, (-1, self.head_dim)),
            "beta": 2 * widen(self.bt_proj(x)).sigmoid(),
        }

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        w = self.w_conv1d(heads["w"], context, self.backend, unit_length=True)
        return context.path_attention(
            heads["q"],
            heads["k"],
            heads["v"],
            w,
            heads["beta"],
            g=heads.get("g"),
            window=self.window,
            backend=self.backend,
        )


@register("path_fox")
class PaTHFoXAttention(PaTHAttention):
    """PaTH attention with a forget gate per query head, `g = logsigmoid(g_proj(x))`.

    Args:
        scale_gate: Multiply the gate by `head_dim ** -0.5`, as the logits are. The paper does not;
            weights trained with flash-linear-attention need it.
        options: Those of `PaTHAttention`.
    """

    def __init__(self, hidden_size: int, num_heads: int, *, scale_gate: bool = False, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, **options)
        check_flag("scale_gate", scale_gate)
        self.scale_gate = scale_gate
        self.g_proj = ForgetProjection(hidden_size, num_heads, **self._factory())

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = narrow(x)
        g = log_forget(self.g_proj(x))
        if self.scale_gate:
            g = g * self.head_dim**-0.5
        return super().project_in(x, context) | {"g": g}
