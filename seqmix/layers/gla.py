"""Gated linear attention (arXiv 2312.06635), on `ops.linear_attention`.

S_t = diag(exp(g_t)) S_{t-1} + k_t v_t',    o_t = scale * S_t' q_t
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import MixContext
from seqmix.layers.fusion import convolve, project
from seqmix.layers.modules import RMSNorm, ShortConvolution, low_rank_projection
from seqmix.layers.options import positive_float, positive_int
from seqmix.layers.precision import upcast
from seqmix.layers.registry import register


@register("gla")
class GatedLinearAttention(SequenceMixer):
    """Linear attention with a decay for each key channel, `g = logsigmoid(gk_proj(x)) / gate_normalizer`.

    Args:
        num_kv_heads: Heads of k, v and g. It divides `num_heads`, which is the default. Each query head
            still has a state of its own.
        head_v_dim: Size of a value head. The default is `head_dim`.
        conv_size: Width of short convolutions on q, k and v. By default there are none.
        gate_rank: Rank of `gk_proj`.
        gate_normalizer: What the log decay is divided by.
        norm_eps: Epsilon of the RMS norm on the output.
        options: `head_dim` and `backend`, as for `SequenceMixer`.
    """

    op_name = "linear_attention"
    unpad = passes_states = True
    shard_plan = (
        dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj", "gk_proj.1"), "colwise")
        | dict.fromkeys(("q_conv1d", "k_conv1d", "v_conv1d"), "colwise")
        | {"gk_proj.0": "replicate", "o_norm": "replicate", "o_proj": "rowwise"}
    )

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_v_dim: int | None = None,
        conv_size: int | None = None,
        gate_rank: int = 16,
        gate_normalizer: float = 16.0,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.num_kv_heads = positive_int("num_kv_heads", num_kv_heads, default=num_heads)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads={num_heads}, got {num_kv_heads}")
        self.head_v_dim = positive_int("head_v_dim", head_v_dim, default=self.head_dim)
        self.conv_size = None if conv_size is None else positive_int("conv_size", conv_size)
        self.gate_normalizer = positive_float("gate_normalizer", gate_normalizer)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        query_size, out_size = num_heads * self.head_dim, num_heads * self.head_v_dim
        key_size, value_size = self.num_kv_heads * self.head_dim, self.num_kv_heads * self.head_v_dim
        self.q_proj = nn.Linear(hidden_size, query_size, bias=False, **factory)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.v_proj = nn.Linear(hidden_size, value_size, bias=False, **factory)
        self.g_proj = nn.Linear(hidden_size, out_size, bias=False, **factory)
        rank = positive_int("gate_rank", gate_rank)
        self.gk_proj = low_rank_projection(hidden_size, rank, key_size, bias=True, **factory)
        if conv_size is not None:
            self.q_conv1d = ShortConvolution(query_size, conv_size, **factory)
            self.k_conv1d = ShortConvolution(key_size, conv_size, **factory)
            self.v_conv1d = ShortConvolution(value_size, conv_size, **factory)
        self.o_norm = RMSNorm(self.head_v_dim, positive_float("norm_eps", norm_eps), **factory)
        self.o_proj = nn.Linear(out_size, hidden_size, bias=False, **factory)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x, by_head = context.autocast(x), (-1, self.head_dim)
        q, k, v = project(x, (self.q_proj, self.k_proj, self.v_proj), context)
        return {
            "q": q.unflatten(-1, by_head),
            "k": k.unflatten(-1, by_head),
            "v": v.unflatten(-1, (-1, self.head_v_dim)),
            "g": (F.logsigmoid(upcast(self.gk_proj(x))) / self.gate_normalizer).unflatten(-1, by_head),
        }

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k, v, g = heads["q"], heads["k"], heads["v"], heads["g"]
        if self.conv_size is not None:
            q, k, v = convolve((q, k, v), (self.q_conv1d, self.k_conv1d, self.v_conv1d), context)
        if (group := self.num_heads // self.num_kv_heads) > 1:
            k, v, g = (x.repeat_interleave(group, dim=2) for x in (k, v, g))
        return context.linear_attention(q, k, v, g=g)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        gate = self.g_proj(context.autocast(x)).unflatten(-1, (-1, self.head_v_dim))
        return self.o_proj(self.o_norm(mixed, gate, backend=self.backend).flatten(-2))

    def op_head_dim(self) -> int:
        return max(self.head_dim, self.head_v_dim)
