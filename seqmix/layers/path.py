"""PaTH attention and PaTH-FoX.

logit[i, j] = scale * k_j' H_{j+1} ... H_i q_i + (g_{j+1} + ... + g_i),    H_t = I - beta_t w_t w_t'
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import MixContext
from seqmix.layers.convolution import ShortConvolution
from seqmix.layers.options import positive_float, positive_int
from seqmix.layers.precision import RMSNorm, narrow, widen
from seqmix.layers.registry import register
from seqmix.ops.checks import check_flag, checked_window


@register("path")
class PaTHAttention(SequenceMixer):
    """Softmax attention that encodes position by a product of data-dependent Householder matrices.

    Args:
        num_kv_heads: Heads of k, v, w and beta. It divides `num_heads`, which is the default.
        window: A token sees itself and the `window - 1` before it. None sees everything.
        qk_norm: RMS-normalise each head of q and k.
        w_rank: Rank of the projection to w. None makes it full.
        conv_size: Width of the short convolution on w.
        norm_eps: Epsilon of the RMS norms.
        options: `head_dim` and `backend`, as for `SequenceMixer`.
    """

    _op = "path_attention"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        window: int | None = None,
        qk_norm: bool = False,
        w_rank: int | None = 32,
        conv_size: int = 3,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.num_kv_heads = positive_int("num_kv_heads", num_kv_heads, default=num_heads)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads={num_heads}, got {num_kv_heads}")
        self.window = checked_window(window)
        check_flag("qk_norm", qk_norm)
        norm_eps = positive_float("norm_eps", norm_eps)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        query_size, key_size = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(hidden_size, query_size, bias=False, **factory)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.v_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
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
        self.maybe_q_norm = RMSNorm(self.head_dim, norm_eps, **factory) if qk_norm else None
        self.maybe_k_norm = RMSNorm(self.head_dim, norm_eps, **factory) if qk_norm else None
        self.o_proj = nn.Linear(query_size, hidden_size, bias=False, **factory)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x, heads = narrow(x), (-1, self.head_dim)
        q, k = self.q_proj(x).unflatten(-1, heads), self.k_proj(x).unflatten(-1, heads)
        return {
            "q": q if self.maybe_q_norm is None else self.maybe_q_norm(q, backend=self.backend),
            "k": k if self.maybe_k_norm is None else self.maybe_k_norm(k, backend=self.backend),
            "v": self.v_proj(x).unflatten(-1, heads),
            "w": self.w_proj(x).unflatten(-1, heads),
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

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        return self.o_proj(mixed.flatten(-2))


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
        like = self.o_proj.weight
        self.g_proj = _ForgetProjection(hidden_size, num_heads, device=like.device, dtype=like.dtype)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = narrow(x)
        g = F.logsigmoid(widen(self.g_proj(x)))
        if self.scale_gate:
            g = g * self.head_dim**-0.5
        return super().project_in(x, context) | {"g": g}


class _ForgetProjection(nn.Linear):
    """A linear map whose bias starts at 0."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)
