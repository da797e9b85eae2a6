"""What every kind of softmax attention has: q, k, v and output projections, grouped heads and a window."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import MixContext
from seqmix.layers.options import positive_float, positive_int
from seqmix.layers.precision import RMSNorm, narrow, widen
from seqmix.ops.checks import check_flag, checked_window


class SoftmaxMixer(SequenceMixer):
    """Softmax attention, gated if `project_in` gives a `"g"`. `NoPEAttention` describes the options."""

    _op = "attention"

    # Each type calls its norms what flash-linear-attention's layer does, so that weights load by name.
    _norm_names: ClassVar[tuple[str, str]] = ("q_norm", "k_norm")

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        window: int | None = None,
        qk_norm: bool = False,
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
        self._qk_norm, norm_eps = qk_norm, positive_float("norm_eps", norm_eps)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        query_size, key_size = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(hidden_size, query_size, bias=False, **factory)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.v_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.o_proj = nn.Linear(query_size, hidden_size, bias=False, **factory)
        for name in self._norm_names:
            setattr(self, name, RMSNorm(self.head_dim, norm_eps, **factory) if qk_norm else None)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x, heads = narrow(x), (-1, self.head_dim)
        q, k = self.q_proj(x).unflatten(-1, heads), self.k_proj(x).unflatten(-1, heads)
        if self._qk_norm:
            q_norm, k_norm = (getattr(self, name) for name in self._norm_names)
            q, k = q_norm(q, backend=self.backend), k_norm(k, backend=self.backend)
        return {"q": q, "k": k, "v": self.v_proj(x).unflatten(-1, heads)}

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k, v, g = heads["q"], heads["k"], heads["v"], heads.get("g")
        return context.attention(q, k, v, g=g, window=self.window, backend=self.backend)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        return self.o_proj(mixed.flatten(-2))


class ForgetProjection(nn.Linear):
    """A linear map whose bias starts at 0."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)


def log_forget(logits: Tensor) -> Tensor:
    return F.logsigmoid(widen(logits))
