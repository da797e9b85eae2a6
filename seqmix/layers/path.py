"""PaTH attention and PaTH-FoX.

    logit[i, j] = scale * k_j' H_{j+1} ... H_i q_i + (g_{j+1} + ... + g_i),    H_t = I - beta_t w_t w_t'

Both run on `ops.path_attention`. It starts in seqmix/ops/attn/api.py, and seqmix/ops/attn/kernels/passes.py
launches the kernels of its forward and its backward.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.attention import SoftmaxMixer
from seqmix.layers.context import MixContext
from seqmix.layers.modules import ForgetProjection, ShortConvolution
from seqmix.layers.options import flag, positive_int
from seqmix.layers.precision import autocast, upcast
from seqmix.layers.registry import register


@register("path")
class PaTHAttention(SoftmaxMixer):
    """Softmax attention that encodes position by a product of data-dependent Householder matrices.

    Args:
        w_rank: Rank of the projection to w. None makes it full.
        conv_size: Width of the short convolution on w.
        recompute: True saves memory in training and False saves time; see `ops.path_attention`.
        options: Those of `SoftmaxMixer`. w and beta have `num_kv_heads` heads.
    """

    op_name = "path_attention"
    unpad = True
    norm_names = ("maybe_q_norm", "maybe_k_norm")
    shard_plan = (
        SoftmaxMixer.shard_plan
        | dict.fromkeys(("w_proj", "w_proj.1", "w_conv1d", "bt_proj"), "colwise")
        | dict.fromkeys(("w_proj.0", *norm_names), "replicate")
    )

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        w_rank: int | None = 32,
        conv_size: int = 3,
        recompute: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.recompute = None if recompute is None else flag("recompute", recompute)
        factory, key_size = self.factory_kwargs(), self.k_proj.out_features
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
        x = autocast(x)
        return super().project_in(x, context) | {
            "w": self.w_proj(x).unflatten(-1, (-1, self.head_dim)),
            "beta": 2 * upcast(self.bt_proj(x)).sigmoid(),
        }

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k, v, beta = heads["q"], heads["k"], heads["v"], heads["beta"]
        w = self.w_conv1d(heads["w"], context, unit_length=True)
        return context.path_attention(
            q, k, v, w, beta, g=heads.get("g"), window=self.window, recompute=self.recompute
        )


@register("path_fox")
class PaTHFoXAttention(PaTHAttention):
    """PaTH attention with a forget gate per query head, `g = logsigmoid(g_proj(x))`.

    Args:
        scale_gate: Multiply the gate by `head_dim ** -0.5`, as the logits are. The paper does not;
            weights trained with flash-linear-attention need it.
        options: Those of `PaTHAttention`.
    """

    shard_plan = PaTHAttention.shard_plan | {"g_proj": "colwise"}

    def __init__(self, hidden_size: int, num_heads: int, *, scale_gate: bool = False, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.scale_gate = flag("scale_gate", scale_gate)
        self.g_proj = ForgetProjection(hidden_size, num_heads, **self.factory_kwargs())

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = autocast(x)
        g = F.logsigmoid(upcast(self.g_proj(x)))
        if self.scale_gate:
            g = g * self.head_dim**-0.5
        return super().project_in(x, context) | {"g": g}
