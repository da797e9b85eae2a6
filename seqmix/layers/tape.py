"""TAPE (arXiv 2501.00712): each block updates the positions ``E``, a complex number per pair of channels.

    A = softmax attention of E q over E k        E += gain * (A E)        E += down diag(silu(x_proj(y))) up E

``E`` starts as RoPE's ``exp(i * position * theta)``. Both updates commute with that factor, so the stream
holds only the departure from it, ``E / rope - 1``. That starts at 0, and only ``mix`` needs a position.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.attention import RoPEAttention
from seqmix.layers.context import MixContext
from seqmix.layers.precision import no_autocast, upcast
from seqmix.layers.registry import register
from seqmix.layers.stream import StreamMixer


@register("tape")
class TAPEAttention(StreamMixer, RoPEAttention):
    """RoPE attention whose positions are a stream, updated from the context. It starts equal to `rope`.

    Each query head has positions of its own, so grouped heads save weights but no cache.

    Args:
        options: Those of `RoPEAttention`.
    """

    unpad = True
    no_weight_decay = ("position_gain",)
    shard_plan = (
        RoPEAttention.shard_plan
        | {"position_gain": "colwise"}
        | dict.fromkeys(("position_mixer", "position_mixer.x_proj"), "replicate")
    )

    def __init__(self, hidden_size: int, num_heads: int, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.stream_dim = 2 * self.rotary.pairs
        self.position_gain = nn.Parameter(torch.zeros(num_heads, **self.factory_kwargs()))
        self.position_mixer = _HeadMixer(hidden_size, num_heads, self.factory_kwargs())

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.position_gain)

    def start_stream(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        return x.new_zeros(*x.shape[:2], self.num_heads, self.stream_dim, dtype=dtype)

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        """One attention over the values `[v, E]`. It gives `A v`, then `A E / rope`."""
        q, k, v = heads["q"], heads["k"], heads["v"]
        if self.num_kv_heads != self.num_heads:
            k, v = (x.repeat_interleave(self.num_heads // self.num_kv_heads, dim=2) for x in (k, v))
        stream, pairs = heads["stream"], self.rotary.pairs
        q, k = (self.rotary(x, context, stream=stream) for x in (q, k))
        one = F.pad(v.new_ones(pairs), (0, pairs)).expand_as(stream)
        values = torch.cat([v, self.rotary(one, context, gain=1.0, stream=stream)], dim=-1)

        mixed = context.attention(q, k, values, window=self.window)
        out, e = mixed.split([self.head_v_dim, self.stream_dim], dim=-1)
        return torch.cat([out, self.rotary(e, context, positions=-context.positions, gain=1.0)], dim=-1)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        y = super().project_out(mixed[..., : self.head_v_dim], x, context)
        if not torch.is_grad_enabled():
            return y
        # Nothing reads the last stream, and DDP fails on weights with no gradient. So give them one of 0.
        weights = self.position_gain, *self.position_mixer.parameters()
        return y + sum(weight[:0].sum() for weight in weights if not weight.is_meta)  # meta: offloaded

    def mix_stream(self, stream: Tensor, mixed: Tensor) -> Tensor:
        return stream + upcast(self.position_gain)[:, None] * mixed[..., self.head_v_dim :]

    def update_stream(self, stream: Tensor, y: Tensor) -> Tensor:
        # As one small matrix for each token, the update never holds four times the stream.
        among_heads = self.position_mixer(y).to(stream.dtype)
        real, imaginary = stream.chunk(2, dim=-1)
        with no_autocast(stream.device):
            return stream + among_heads @ torch.cat([1 + real, imaginary], dim=-1)

    def op_head_dim(self) -> int:
        return max(self.head_dim, self.head_v_dim + self.stream_dim)


class _HeadMixer(nn.Module):
    """The update after the MLP. `up` starts at 0."""

    def __init__(self, hidden_size: int, heads: int, factory: dict[str, Any]) -> None:
        super().__init__()
        self.x_proj = nn.Linear(hidden_size, 4 * heads, bias=False, **factory)
        self.up = nn.Parameter(torch.empty(4 * heads, heads, **factory))
        self.down = nn.Parameter(torch.empty(heads, 4 * heads, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.x_proj.reset_parameters()
        nn.init.zeros_(self.up)
        nn.init.uniform_(self.down, -(len(self.up) ** -0.5), len(self.up) ** -0.5)

    def forward(self, y: Tensor) -> Tensor:
        """`down diag(silu(x_proj(y))) up` for each token, `[batch, time, heads, heads]`."""
        outer = self.down.T[:, :, None] * self.up[:, None, :]
        return (F.silu(self.x_proj(y)) @ outer.flatten(1)).unflatten(-1, outer.shape[1:])
