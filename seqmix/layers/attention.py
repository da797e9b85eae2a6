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
from seqmix.layers.options import flag, flag_or, positive_float, positive_int
from seqmix.layers.precision import autocast, upcast
from seqmix.layers.registry import register
from seqmix.layers.rotary import RotaryEmbedding
from seqmix.ops.checks import checked_softcap


class SoftmaxMixer(SequenceMixer):
    """The base of the softmax types: q, k, v and output projections, grouped heads and a window.

    `project_in` gives `"q"`, `"k"` and `"v"`. If a subclass adds `"g"`, `mix` takes it as a log forget gate.
    `scale`, `sinks`, `softcap` and `prune` are the defaults of `context.attention` and
    `context.path_attention`, so they reach a subclass's own `mix` too.

    Args:
        num_kv_heads: Heads of k and v. It divides `num_heads`, which is the default.
        head_v_dim: Size of a value head. The default is `head_dim`.
        window: A token sees itself and the `window - 1` before it. None sees everything.
        scale: Factor on the dot products. The default is `head_dim ** -0.5`.
        bias: True gives the projections to q, k, v, the output gate and the output a bias. `"qkv"` leaves the
            last one out.
        qk_norm: RMS-normalise q and k: with True each head, and with `"full"` all the heads together.
        zero_centered_norm: Those norms multiply by `1 + weight`, which starts at 0.
        norm_eps: Epsilon of the RMS norms.
        output_gate: Multiply the attention's output by the sigmoid of a projection of the layer's input.
        sinks: Learn a logit for each head, which takes weight and has no value. It starts at 0.
        softcap: As for `ops.attention`.
        prune: As for `ops.attention`.
        options: `head_dim` and `backend`, as for `SequenceMixer`.
    """

    op_name: ClassVar[str | None] = "attention"
    unpad = True
    shard_plan = (
        dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_gate_proj", "sinks"), "colwise")
        | dict.fromkeys(("q_norm", "k_norm"), "replicate")
        | {"o_proj": "rowwise"}
    )

    #: The names of the norms of q and k. They follow flash-linear-attention, so that weights load by name.
    norm_names: ClassVar[tuple[str, str]] = ("q_norm", "k_norm")

    #: The name of the output gate's projection.
    gate_name: ClassVar[str] = "o_gate_proj"

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_v_dim: int | None = None,
        window: int | None = None,
        scale: float | None = None,
        bias: bool | str = False,
        qk_norm: bool | str = False,
        zero_centered_norm: bool = False,
        norm_eps: float = 1e-5,
        output_gate: bool = False,
        sinks: bool = False,
        softcap: float | None = None,
        prune: bool | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.num_kv_heads = positive_int("num_kv_heads", num_kv_heads, default=num_heads)
        if num_heads % self.num_kv_heads:
            raise ValueError(f"num_kv_heads must divide num_heads={num_heads}, got {num_kv_heads}")
        self.head_v_dim = positive_int("head_v_dim", head_v_dim, default=self.head_dim)
        self.window = None if window is None else positive_int("window", window)
        self.qk_norm, norm_eps = flag_or("qk_norm", qk_norm, "full"), positive_float("norm_eps", norm_eps)
        if flag("zero_centered_norm", zero_centered_norm) and not qk_norm:
            raise ValueError("zero_centered_norm=True needs qk_norm")
        # Private, since a subclass may well have a `scale` or a `bias` of its own.
        self._scale = None if scale is None else positive_float("scale", scale)
        self._bias, self._sinks = flag_or("bias", bias, "qkv"), flag("sinks", sinks)
        self._softcap, self._prune = checked_softcap(softcap), None if prune is None else flag("prune", prune)
        #: As they were given, for a layer of another type that takes this one's place.
        self._shared_options: dict[str, Any] = {
            **{"head_dim": options.get("head_dim"), "num_kv_heads": num_kv_heads, "head_v_dim": head_v_dim},
            **{"qk_norm": qk_norm, "zero_centered_norm": zero_centered_norm, "norm_eps": norm_eps},
            **{"window": window, "scale": scale, "bias": bias, "sinks": sinks, "softcap": softcap},
        }

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        query_size, key_size = num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self.q_proj = nn.Linear(hidden_size, query_size, bias=bool(bias), **factory)
        self.k_proj = nn.Linear(hidden_size, key_size, bias=bool(bias), **factory)
        self.v_proj = nn.Linear(hidden_size, self.num_kv_heads * self.head_v_dim, bias=bool(bias), **factory)
        self.o_proj = nn.Linear(num_heads * self.head_v_dim, hidden_size, bias=bias is True, **factory)
        for name, whole in zip(self.norm_names, (query_size, key_size), strict=True):
            size = whole if qk_norm == "full" else self.head_dim
            norm = RMSNorm(size, norm_eps, zero_centered=zero_centered_norm, **factory) if qk_norm else None
            setattr(self, name, norm)
        if qk_norm == "full":
            vars(self)["shard_plan"] = self.shard_plan | dict.fromkeys(self.norm_names, "colwise")
        if sinks:
            self.sinks = nn.Parameter(torch.zeros(num_heads, **factory))
        self._set_output_gate(output_gate)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self._sinks:
            nn.init.zeros_(self.sinks)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = autocast(x)
        q, k = self.q_proj(x), self.k_proj(x)
        if self.qk_norm == "full":
            q, k = self._normed(q, self.norm_names[0]), self._normed(k, self.norm_names[1])
        q, k = q.unflatten(-1, (-1, self.head_dim)), k.unflatten(-1, (-1, self.head_dim))
        if self.qk_norm is True:
            q_norm, k_norm = (getattr(self, name) for name in self.norm_names)
            q, k = q_norm(q, backend=self.backend), k_norm(k, backend=self.backend)
        return {"q": q, "k": k, "v": self.v_proj(x).unflatten(-1, (-1, self.head_v_dim))}

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        return context.attention(heads["q"], heads["k"], heads["v"], g=heads.get("g"), window=self.window)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        mixed = mixed.flatten(-2)
        return self.o_proj(mixed * getattr(self, self.gate_name)(x).sigmoid() if self._output_gate else mixed)

    def attention_defaults(self) -> dict[str, Any]:
        sinks = self.sinks if self._sinks else None
        options = {"scale": self._scale, "sinks": sinks, "softcap": self._softcap, "prune": self._prune}
        return {name: value for name, value in options.items() if value is not None}

    def op_head_dim(self) -> int:
        return max(self.head_dim, self.head_v_dim)

    def _set_output_gate(self, output_gate: bool) -> None:
        self._output_gate = self._shared_options["output_gate"] = flag("output_gate", output_gate)
        if output_gate:
            sizes = self.hidden_size, self.o_proj.in_features
            setattr(self, self.gate_name, nn.Linear(*sizes, bias=bool(self._bias), **self.factory_kwargs()))

    def _normed(self, x: Tensor, name: str) -> Tensor:
        """The norm across all heads, of which `x` may be a share."""
        norm = getattr(self, name)
        if x.shape[-1:] == norm.normalized_shape:
            return norm(x, backend=self.backend)
        squares = self.sum_of_shares(upcast(x).square().sum(-1, keepdim=True))
        return (x * (squares / norm.normalized_shape[0] + norm.eps).rsqrt() * norm.gain()).to(x.dtype)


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
        output_gate: As for `SoftmaxMixer`. Its projection is `g_proj`, as in flash-linear-attention.
        options: Those of `SoftmaxMixer`.
    """

    gate_name = "g_proj"
    shard_plan = SoftmaxMixer.shard_plan | {"f_proj": "colwise", "g_proj": "colwise"}

    def __init__(
        self, hidden_size: int, num_heads: int, *, output_gate: bool = False, **options: Any
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.f_proj = ForgetProjection(hidden_size, num_heads, **self.factory_kwargs())
        self.g_proj: nn.Linear | None = None
        self._set_output_gate(output_gate)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = autocast(x)
        return super().project_in(x, context) | {"g": F.logsigmoid(upcast(self.f_proj(x)))}
