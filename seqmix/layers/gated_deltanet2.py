"""Gated DeltaNet 2: KDA with its beta split into an erase gate ``b`` and a write gate ``w``.

    S_t = (I - k_t (b_t * k_t)') diag(exp(g_t)) S_{t-1} + k_t (w_t * v_t)'

It runs on `ops.linear_attention`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from seqmix.layers.context import MixContext
from seqmix.layers.delta import DeltaNet
from seqmix.layers.fusion import convolve
from seqmix.layers.modules import init_decay, low_rank_projection
from seqmix.layers.registry import register


@register("gated_deltanet2")
class GatedDeltaNet2(DeltaNet):
    """DeltaNet with gates for each channel: a decay and an erase gate on keys, and a write gate on values.

    Value heads that share a key head share its decay and its erase gate.

    Args:
        options: Those of `DeltaNet`. `allow_neg_eigval` lets the erase gate reach 2.
    """

    op_name = "linear_attention"
    decay_name = "f_proj"
    unpad = passes_states = True
    shard_plan = (
        DeltaNet.shard_plan
        | dict.fromkeys(("w_proj", "f_proj.1", "g_proj.1"), "colwise")
        | dict.fromkeys(("f_proj.0", "g_proj.0"), "replicate")
    )

    def __init__(self, hidden_size: int, num_heads: int, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, **options)
        factory = self.factory_kwargs()
        key_size, value_size = self.k_proj.out_features, self.v_proj.out_features
        self.b_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.w_proj = nn.Linear(hidden_size, value_size, bias=False, **factory)
        self.f_proj = low_rank_projection(hidden_size, self.head_v_dim, key_size, **factory)
        self.g_proj = low_rank_projection(hidden_size, self.head_v_dim, value_size, bias=True, **factory)
        self.A_log = nn.Parameter(torch.empty(num_heads, **factory))
        self.dt_bias = nn.Parameter(torch.empty(key_size, **factory))
        init_decay(self.A_log, self.dt_bias)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init_decay(self.A_log, self.dt_bias)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        heads, by_head = super().project_in(x, context), (-1, self.head_dim)
        return heads | {
            "g": heads["g"].unflatten(-1, by_head),
            "beta": heads["beta"].unflatten(-1, by_head),
            "w": self.w_proj(context.autocast(x)).sigmoid().unflatten(-1, (-1, self.head_v_dim)),
        }

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k = convolve((heads["q"], heads["k"]), (self.q_conv1d, self.k_conv1d), context, unit_length=True)
        v = heads["w"] * self.v_conv1d(heads["v"], context)
        g, erase = heads["g"], heads["beta"] * k
        if (group := self.num_v_heads // self.num_heads) > 1:
            g, erase = (x.repeat_interleave(group, dim=2) for x in (g, erase))
        return context.linear_attention(q.to(v.dtype), k.to(v.dtype), v, g=g, erase=erase)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        gate = self.g_proj(context.autocast(x)).unflatten(-1, (-1, self.head_v_dim))
        return self.o_proj(self.o_norm(mixed, gate, sigmoid=True, backend=self.backend).flatten(-2))
