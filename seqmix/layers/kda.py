"""Kimi Delta Attention (arXiv 2510.26692): Gated DeltaNet with a decay for each key channel.

    S_t = (I - beta_t k_t k_t') diag(exp(g_t)) S_{t-1} + beta_t k_t v_t'

It runs on `ops.delta_rule`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from seqmix.layers.context import MixContext
from seqmix.layers.delta import DeltaNet
from seqmix.layers.modules import init_decay, low_rank_projection
from seqmix.layers.options import flag, positive_float
from seqmix.layers.precision import upcast
from seqmix.layers.registry import register


@register("kda")
class KimiDeltaAttention(DeltaNet):
    """DeltaNet with a decay for each key channel of each value head, and a sigmoid gate on the output.

    The decay is `g = -exp(A_log) softplus(f_proj(x) + dt_bias)`, with one `A_log` for each head.

    Args:
        max_decay: Bound the decay instead, as `g = -max_decay sigmoid(exp(A_log) (f_proj(x) + dt_bias))`.
        low_rank: Whether `f_proj` and `g_proj` pass through `head_v_dim` channels.
        gate_bias: Give `g_proj`, the output gate's projection, a bias.
        options: Those of `DeltaNet`.
    """

    shard_plan = (
        DeltaNet.shard_plan
        | dict.fromkeys(("f_proj", "f_proj.1", "g_proj.1"), "colwise")
        | dict.fromkeys(("f_proj.0", "g_proj.0"), "replicate")
    )

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        max_decay: float | None = None,
        low_rank: bool = True,
        gate_bias: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.max_decay = None if max_decay is None else positive_float("max_decay", max_decay)
        self.decay_name = "f_proj" if max_decay is None else None
        factory, is_low_rank = self.factory_kwargs(), flag("low_rank", low_rank)

        def projection(size: int, bias: bool) -> nn.Module:
            if is_low_rank:
                return low_rank_projection(hidden_size, self.head_v_dim, size, bias=bias, **factory)
            return nn.Linear(hidden_size, size, bias=bias, **factory)

        self.f_proj = projection(self.num_v_heads * self.head_dim, False)
        self.g_proj = projection(self.o_proj.in_features, flag("gate_bias", gate_bias))
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads * self.head_dim, **factory))
        self._reset_gate()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_gate()

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        heads = super().project_in(x, context)
        if self.max_decay is not None:
            rate = upcast(self.A_log).exp().repeat_interleave(self.head_dim)
            f = upcast(self.f_proj(context.autocast(x))) + self.dt_bias
            heads["g"] = -self.max_decay * (rate * f).sigmoid()
        return heads | {"g": heads["g"].unflatten(-1, (-1, self.head_dim))}

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        gate = self.g_proj(context.autocast(x)).unflatten(-1, (-1, self.head_v_dim))
        return self.o_proj(self.o_norm(mixed, gate, sigmoid=True, backend=self.backend).flatten(-2))

    def _reset_gate(self) -> None:
        init_decay(self.A_log, self.dt_bias)
        if self.max_decay is not None:  # A larger rate would start the sigmoid where it is flat.
            nn.init.zeros_(self.A_log)
