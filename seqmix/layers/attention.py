"""Softmax attention and its plain kinds. With `s` the scale, query `i`'s logit on key `j` is:

    nope                        s k_j' q_i
    rope  (arXiv 2104.09864)    s Re sum_m conj(k_jm) exp(i (i - j) theta_m) q_im, on pairs of channels
    alibi (arXiv 2108.12409)    s k_j' q_i - slope (i - j)
    fox   (arXiv 2503.02130)    s k_j' q_i + (g_{j+1} + ... + g_i)

All four run on `ops.attention`, in seqmix/ops/attn.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import MixContext
from seqmix.layers.modules import ForgetProjection, RMSNorm
from seqmix.layers.options import flag, positive_float, positive_int
from seqmix.layers.precision import autocast, upcast
from seqmix.layers.registry import register
from seqmix.layers.rotary import RotaryEmbedding


class SoftmaxMixer(SequenceMixer):
    """The base of the softmax types: q, k, v and output projections, grouped heads and a window.

    `project_in` gives `"q"`, `"k"` and `"v"`. If a subclass adds `"g"`, `mix` takes it as a log forget gate.

    Args:
        num_kv_heads: Heads of k and v. It divides `num_heads`, which is the default.
        window: A token sees itself and the `window - 1` before it. None sees everything.
        qk_norm: RMS-normalise each head of q and k.
        norm_eps: Epsilon of the RMS norms.
        options: `head_dim` and `backend`, as for `SequenceMixer`.
    """

    op_name = "attention"
    unpad = True
    shard_plan = (
        dict.fromkeys(("q_proj", "k_proj", "v_proj"), "colwise")
        | dict.fromkeys(("q_norm", "k_norm"), "replicate")
        | {"o_proj": "rowwise"}
    )

    #: The names of the norms of q and k. They follow flash-linear-attention, so that weights load by name.
    norm_names: ClassVar[tuple[str, str]] = ("q_norm", "k_norm")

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
        self.window = None if window is None else positive_int("window", window)
        self.qk_norm, norm_eps = flag("qk_norm", qk_norm), positive_float("norm_eps", norm_eps)

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        query_size, key_size = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(hidden_size, query_size, bias=False, **factory)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.v_proj = nn.Linear(hidden_size, key_size, bias=False, **factory)
        self.o_proj = nn.Linear(query_size, hidden_size, bias=False, **factory)
        for name in self.norm_names:
            setattr(self, name, RMSNorm(self.head_dim, norm_eps, **factory) if qk_norm else None)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x, heads = autocast(x), (-1, self.head_dim)
        q, k = self.q_proj(x).unflatten(-1, heads), self.k_proj(x).unflatten(-1, heads)
        if self.qk_norm:
            q_norm, k_norm = (getattr(self, name) for name in self.norm_names)
            q, k = q_norm(q, backend=self.backend), k_norm(k, backend=self.backend)
        return {"q": q, "k": k, "v": self.v_proj(x).unflatten(-1, heads)}

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        return context.attention(heads["q"], heads["k"], heads["v"], g=heads.get("g"), window=self.window)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        return self.o_proj(mixed.flatten(-2))


@register("nope")
class NoPEAttention(SoftmaxMixer):
    """Softmax attention that learns positions from the causal mask alone, with `SoftmaxMixer`'s options."""


@register("rope")
class RoPEAttention(SoftmaxMixer):
    """Softmax attention whose q and k turn with their position.

    Args:
        rope_base: As for `RotaryEmbedding`.
        rope_fraction: As for `RotaryEmbedding`.
        rope_scaling: As for `RotaryEmbedding`.
        options: Those of `SoftmaxMixer`.
    """

    unpad = True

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
        self.rotary = RotaryEmbedding(
            self.head_dim, rope_base=rope_base, rope_fraction=rope_fraction, rope_scaling=rope_scaling
        )

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k = self.rotary(heads["q"], context), self.rotary(heads["k"], context)
        return super().mix(heads | {"q": q, "k": k}, context)


@register("alibi")
class ALiBiAttention(SoftmaxMixer):
    """Softmax attention whose logits fall with distance, at a fixed slope for each query head.

    With `n` heads, a power of two, the slopes are `2 ** (-8 h / n)` for `h` from 1 to `n`. Further heads
    take the slopes in between, steepest first. The options are `SoftmaxMixer`'s.
    """

    shard_plan = SoftmaxMixer.shard_plan

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        dtype = torch.promote_types(x.dtype, torch.float32)
        g = context.constant(("alibi", self.num_heads, dtype), lambda: -self._slopes(x.device, dtype))
        return super().project_in(x, context) | {"g": self.own_heads(g, 0).expand(*x.shape[:2], -1)}

    def _slopes(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        n = 1 << (self.num_heads.bit_length() - 1)
        h = torch.arange(1, self.num_heads + 1, dtype=dtype, device=device)
        return torch.exp2(torch.where(h <= n, h, h - (n + 0.5)) * (-8 / n))


@register("fox")
class FoXAttention(SoftmaxMixer):
    """Softmax attention with a forget gate per query head, `g = logsigmoid(f_proj(x))`.

    Args:
        output_gate: Multiply the attention's output by `sigmoid(g_proj(x))`.
        options: Those of `SoftmaxMixer`.
    """

    shard_plan = SoftmaxMixer.shard_plan | {"f_proj": "colwise", "g_proj": "colwise"}

    def __init__(
        self, hidden_size: int, num_heads: int, *, output_gate: bool = False, **options: Any
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        factory, size = self.factory_kwargs(), self.o_proj.in_features
        self.f_proj = ForgetProjection(hidden_size, num_heads, **factory)
        is_gated = flag("output_gate", output_gate)
        self.g_proj = nn.Linear(hidden_size, size, bias=False, **factory) if is_gated else None

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = autocast(x)
        return super().project_in(x, context) | {"g": F.logsigmoid(upcast(self.f_proj(x)))}

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        if self.g_proj is not None:
            mixed = mixed * self.g_proj(x).sigmoid().view_as(mixed)
        return super().project_out(mixed, x, context)
