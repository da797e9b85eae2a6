"""Multi-head latent attention (arXiv 2405.04434): every head's key and value come from one latent vector.

    c_j = norm(W_c x_j)        k_j = [rope(W_r x_j), W_k c_j]        v_j = W_v c_j

A cache holds only ``[rope(W_r x_j), c_j]``. Later calls attend to that directly, since
``q' W_k c = (W_k' q)' c`` and ``sum_j a_j W_v c_j = W_v sum_j a_j c_j``.
"""

from collections.abc import Mapping
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.context import MixContext
from seqmix.layers.modules import RMSNorm
from seqmix.layers.options import flag, positive_float, positive_int
from seqmix.layers.precision import autocast, upcast
from seqmix.layers.registry import register
from seqmix.layers.rotary import RotaryEmbedding


@register("mla")
class LatentAttention(SequenceMixer):
    """Softmax attention that caches one latent vector for all its heads. Weights have transformers' names.

    Args:
        kv_lora_rank: Size of the latent. The default is `2 * head_dim`.
        q_lora_rank: Rank of the projection to q, which then has a norm in its middle. None makes it full.
        rope_dim: How many of a key's `head_dim` channels, the last ones, all heads share and RoPE turns. The
            default is half, in whole pairs.
        head_v_dim: Size of a value head. The default is `head_dim`.
        rope_base: As for `RotaryEmbedding`. With None nothing turns, as in Kimi Linear.
        rope_scaling: As for `RotaryEmbedding`.
        rope_interleave: Pair neighbouring channels, as DeepSeek's weights do.
        scale: Factor on the dot products. The default is `head_dim ** -0.5`.
        bias: Give `q_a_proj`, `kv_a_proj_with_mqa` and `o_proj` a bias.
        window: A token sees itself and the `window - 1` before it. None sees everything.
        norm_eps: Epsilon of the RMS norms.
        options: `head_dim` and `backend`, as for `SequenceMixer`.
    """

    op_name = "attention"
    unpad = True
    shard_plan = (
        dict.fromkeys(("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm"), "replicate")
        | dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), "colwise")
        | {"o_proj": "rowwise"}
    )

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        kv_lora_rank: int | None = None,
        q_lora_rank: int | None = None,
        rope_dim: int | None = None,
        head_v_dim: int | None = None,
        rope_base: float | None = 10000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        rope_interleave: bool = False,
        scale: float | None = None,
        bias: bool = False,
        window: int | None = None,
        norm_eps: float = 1e-5,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        rank = self.kv_lora_rank = positive_int("kv_lora_rank", kv_lora_rank, default=2 * self.head_dim)
        self.q_lora_rank = None if q_lora_rank is None else positive_int("q_lora_rank", q_lora_rank)
        self.rope_dim = positive_int("rope_dim", rope_dim, default=max(self.head_dim // 4 * 2, 2))
        if self.rope_dim % 2 or self.rope_dim >= self.head_dim:
            raise ValueError(f"rope_dim must be even and below head_dim={self.head_dim}, got {self.rope_dim}")
        self.head_v_dim = positive_int("head_v_dim", head_v_dim, default=self.head_dim)
        self.rope_interleave = flag("rope_interleave", rope_interleave)
        self.scale = self.head_dim**-0.5 if scale is None else positive_float("scale", scale)
        self.window = None if window is None else positive_int("window", window)
        bias, norm_eps = flag("bias", bias), positive_float("norm_eps", norm_eps)
        if rope_base is None and rope_scaling is not None:
            raise ValueError(f"rope_scaling must be None when rope_base is, got {rope_scaling!r}")

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        query_size = num_heads * self.head_dim
        if self.q_lora_rank is None:
            self.q_proj = nn.Linear(hidden_size, query_size, bias=False, **factory)
        else:
            self.q_a_proj = nn.Linear(hidden_size, self.q_lora_rank, bias=bias, **factory)
            self.q_a_layernorm = RMSNorm(self.q_lora_rank, norm_eps, **factory)
            self.q_b_proj = nn.Linear(self.q_lora_rank, query_size, bias=False, **factory)
        self.kv_a_proj_with_mqa = nn.Linear(hidden_size, rank + self.rope_dim, bias=bias, **factory)
        self.kv_a_layernorm = RMSNorm(rank, norm_eps, **factory)
        self._sizes = [self.head_dim - self.rope_dim, self.head_v_dim]  # of a head's rows in `kv_b_proj`
        self.kv_b_proj = nn.Linear(rank, num_heads * sum(self._sizes), bias=False, **factory)
        self.o_proj = nn.Linear(num_heads * self.head_v_dim, hidden_size, bias=bias, **factory)
        self.rotary = None
        if rope_base is not None:
            self.rotary = RotaryEmbedding(self.rope_dim, rope_base=rope_base, rope_scaling=rope_scaling)

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = autocast(x)
        is_full = self.q_lora_rank is None
        q = self.q_proj(x) if is_full else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        own, turning = q.unflatten(-1, (-1, self.head_dim)).split([self._sizes[0], self.rope_dim], -1)
        c, shared = self.kv_a_proj_with_mqa(x)[:, :, None].split([self.kv_lora_rank, self.rope_dim], -1)
        q, latent = self._joined(turning, own), self._joined(shared, self.kv_a_layernorm(c))
        if context.has_cache:
            return {"q": q, "latent": latent}
        k, v = self._expanded(latent)
        return {"q": q, "k": k, "v": v}

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        q, k = heads["q"], heads["latent" if context.has_cache else "k"]
        if self.rotary is not None:
            q, k = self.rotary(q, context), self.rotary(k, context)
        if not context.has_cache:
            return context.attention(q, k, heads["v"], scale=self.scale, window=self.window)

        (latent,), past = context.past(k, window=self.window)
        if past.is_empty:
            return past.attention(q, *self._expanded(latent), scale=self.scale)
        to_keys, to_values = self._head_weights(q)
        turned, own = q.split([self.rope_dim, self._sizes[0]], -1)
        q, latent = torch.cat([turned, torch.einsum("bthd,hdr->bthr", own, to_keys)], -1), upcast(latent)
        mixed = past.attention(q, latent, latent[..., self.rope_dim :], scale=self.scale)
        return torch.einsum("bthr,hdr->bthd", mixed.to(q.dtype), to_values)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        return self.o_proj(mixed.flatten(-2))

    def op_head_dim(self) -> int:
        return max(self.head_dim, self.head_v_dim)

    def _joined(self, turning: Tensor, rest: Tensor) -> Tensor:
        """In `RotaryEmbedding`'s order: the channels that turn come first, as two halves."""
        if self.rope_interleave:
            turning = rearrange(turning, "... (pair half) -> ... (half pair)", half=2)
        return torch.cat([turning, rest], -1)

    def _expanded(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        shared, c = latent.split([self.rope_dim, self.kv_lora_rank], -1)
        own, v = self.kv_b_proj(c[:, :, 0]).unflatten(-1, (-1, sum(self._sizes))).split(self._sizes, -1)
        return torch.cat([shared.expand(*own.shape[:3], -1), own], -1), v

    def _head_weights(self, like: Tensor) -> tuple[Tensor, ...]:
        """`W_k` and `W_v`. With an adapter, or quantised or offloaded, `kv_b_proj` is not its `weight`."""
        if type(self.kv_b_proj) is nn.Linear and not self.kv_b_proj.weight.is_meta:
            weight = self.kv_b_proj.weight
        else:
            weight = self.kv_b_proj(torch.eye(self.kv_lora_rank, device=like.device, dtype=like.dtype)).T
        return weight.unflatten(0, (-1, sum(self._sizes))).split(self._sizes, 1)
