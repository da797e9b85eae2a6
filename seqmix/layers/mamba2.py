"""Mamba2 (arXiv 2405.21060) as linear attention, on `ops.linear_attention`. Its C, B and x are q, k and v.

S_t = exp(-exp(A_log) dt_t) S_{t-1} + dt_t k_t v_t',    o_t = S_t' q_t + D v_t
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import MixContext
from seqmix.layers.fusion import convolve, project
from seqmix.layers.modules import ShortConvolution, init_decay
from seqmix.layers.options import flag, positive_float, positive_int
from seqmix.layers.precision import upcast
from seqmix.layers.registry import register


@register("mamba2")
class Mamba2(SequenceMixer):
    """A selective state-space layer with one decay for each value head.

    Its sizes have the delta types' names: `num_heads` is the paper's number of groups, and `head_dim` its
    state size.

    Args:
        num_v_heads: The paper's heads. It is a multiple of `num_heads`, which is the default.
        head_v_dim: The size of each. The default is `head_dim`.
        conv_size: Width of the short convolutions on q, k and v.
        conv_bias: Whether they have a bias.
        norm_eps: Epsilon of the RMS norm, which follows the output gate and spans each group.
        options: `head_dim` and `backend`, as for `SequenceMixer`.
    """

    no_weight_decay = ("A_log", "dt_bias", "D")
    op_name = "linear_attention"
    unpad = passes_states = True
    shard_plan = (
        dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj", "dt_proj", "o_norm"), "colwise")
        | dict.fromkeys(("q_conv1d", "k_conv1d", "v_conv1d", "A_log", "dt_bias", "D"), "colwise")
        | {"o_proj": "rowwise"}
    )

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_v_heads: int | None = None,
        head_v_dim: int | None = None,
        conv_size: int = 4,
        conv_bias: bool = True,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.num_v_heads = positive_int("num_v_heads", num_v_heads, default=num_heads)
        if self.num_v_heads % num_heads:
            raise ValueError(f"num_v_heads must be a multiple of num_heads={num_heads}, got {num_v_heads}")
        self.head_v_dim = positive_int("head_v_dim", head_v_dim, default=self.head_dim)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        key_size, value_size = num_heads * self.head_dim, self.num_v_heads * self.head_v_dim
        self.q_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.v_proj = nn.Linear(hidden_size, value_size, bias=False, **factory)
        self.g_proj = nn.Linear(hidden_size, value_size, bias=False, **factory)
        self.dt_proj = nn.Linear(hidden_size, self.num_v_heads, bias=False, **factory)
        self.q_conv1d = ShortConvolution(key_size, conv_size, bias=flag("conv_bias", conv_bias), **factory)
        self.k_conv1d = ShortConvolution(key_size, conv_size, bias=conv_bias, **factory)
        self.v_conv1d = ShortConvolution(value_size, conv_size, bias=conv_bias, **factory)
        self.o_norm = _GroupNorm(value_size, positive_float("norm_eps", norm_eps), **factory)
        self.o_proj = nn.Linear(value_size, hidden_size, bias=False, **factory)
        self.A_log = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        self.dt_bias = nn.Parameter(torch.empty(self.num_v_heads, **factory))
        self.D = nn.Parameter(torch.ones(self.num_v_heads, **factory))
        init_decay(self.A_log, self.dt_bias)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        init_decay(self.A_log, self.dt_bias)
        nn.init.ones_(self.D)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        q, k, v, dt = project(x, (self.q_proj, self.k_proj, self.v_proj, self.dt_proj), context)
        dt = F.softplus(upcast(dt) + self.dt_bias)
        return {
            "q": q.unflatten(-1, (-1, self.head_dim)),
            "k": k.unflatten(-1, (-1, self.head_dim)),
            "v": v.unflatten(-1, (-1, self.head_v_dim)),
            "g": -upcast(self.A_log).exp() * dt,
            "dt": dt,
        }

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        """The scan's output, and beside it v for the skip connection."""
        modules = self.q_conv1d, self.k_conv1d, self.v_conv1d
        q, k, v = convolve((heads["q"], heads["k"], heads["v"]), modules, context)
        written = (heads["dt"][..., None] * v).to(v.dtype)
        return torch.cat([context.linear_attention(q, k, written, g=heads["g"], scale=1.0), v], dim=-1)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        out, v = mixed.chunk(2, dim=-1)
        gate = F.silu(self.g_proj(context.autocast(x)))
        gated = torch.addcmul(out, self.D.to(v.dtype)[:, None], v).flatten(-2) * gate
        group_size = self.num_v_heads // self.num_heads * self.head_v_dim
        return self.o_proj(self.o_norm(gated.unflatten(-1, (-1, group_size))))

    def op_head_dim(self) -> int:
        return max(self.head_dim, self.head_v_dim)


class _GroupNorm(nn.RMSNorm):
    """From `[..., groups, size]` to `[..., groups * size]`, with a weight for each channel of each group."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], eps=self.eps).to(x.dtype).flatten(-2) * self.weight.to(x.dtype)
