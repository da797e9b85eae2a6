"""TAPE (arXiv 2501.00712): each block updates the positions ``E``, a complex number per pair of channels.

    A = softmax attention of E q over E k        E += gain * (A E)        E += down diag(silu(x_proj(y))) up E

``E`` starts as RoPE's ``exp(i * position * theta)``. Both updates commute with that factor, so the stream
holds only the departure from it, ``E / rope - 1``. That starts at 0, and only ``mix`` needs a position.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.context import MixContext
from seqmix.layers.precision import widen
from seqmix.layers.registry import register
from seqmix.layers.rope import RoPEAttention
from seqmix.layers.stream import StreamMixer
from seqmix.ops.backends import no_autocast, working_dtype
from seqmix.ops.rotation import multiply, rotate


@register("tape")
class TAPEAttention(StreamMixer, RoPEAttention):
    """RoPE attention whose positions are a stream, updated from the context. It starts equal to `rope`.

    Each query head has positions of its own, so grouped heads save weights but no cache.

    Args:
        options: Those of `RoPEAttention`.
    """

    def __init__(self, hidden_size: int, num_heads: int, **options: Any) -> None:
        super().__init__(hidden_size, num_heads, **options)
        self.stream_dim = 2 * self._frequencies.pairs
        self.positions = _PositionWeights(hidden_size, num_heads, self._factory())

    def start_stream(self, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:2], self.num_heads, self.stream_dim, dtype=working_dtype(x.dtype))

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        """One attention over the values `[v, E]`. It gives `A v`, then `A E / rope`."""
        q, k, v = heads["q"], heads["k"], heads["v"]
        if self.num_kv_heads != self.num_heads:
            k, v = (x.repeat_interleave(self.num_heads // self.num_kv_heads, dim=2) for x in (k, v))
        real, imaginary = widen(heads["stream"]).chunk(2, dim=-1)
        real = 1 + real
        positions, theta = context._positions(q), self._frequencies.on(q.device)
        e = rotate(torch.cat([real, imaginary], dim=-1).to(v.dtype), positions, theta, 1.0, self.backend)

        q, k = multiply(q, real, imaginary), multiply(k, real, imaginary)
        mixed = super().mix({"q": q, "k": k, "v": torch.cat([v, e], dim=-1)}, context)
        out, e = mixed.split([self.head_dim, self.stream_dim], dim=-1)
        return torch.cat([out, rotate(e, -positions, theta, 1.0, self.backend)], dim=-1)

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        y = super().project_out(mixed[..., : self.head_dim], x, context)
        if not torch.is_grad_enabled():
            return y
        # Nothing reads the last stream, and DDP fails on weights with no gradient. So give them one of 0.
        return y + torch.stack([weight[:0].sum() for weight in self.positions.parameters()]).sum()

    def mix_stream(self, stream: Tensor, mixed: Tensor) -> Tensor:
        return stream + widen(self.positions.gain)[:, None] * mixed[..., self.head_dim :]

    def update_stream(self, stream: Tensor, y: Tensor) -> Tensor:
        # As one small matrix for each token, the update never holds four times the stream.
        among_heads = self.positions(y).to(stream.dtype)
        real, imaginary = stream.chunk(2, dim=-1)
        with no_autocast(stream.device):
            return stream + among_heads @ torch.cat([1 + real, imaginary], dim=-1)


class _PositionWeights(nn.Module):
    """All that TAPE adds to `rope`. `gain` and `up` start at 0."""

    def __init__(self, hidden_size: int, heads: int, factory: dict[str, Any]) -> None:
        super().__init__()
        self.x_proj = nn.Linear(hidden_size, 4 * heads, bias=False, **factory)
        self.gain = nn.Parameter(torch.empty(heads, **factory))
        self.up = nn.Parameter(torch.empty(4 * heads, heads, **factory))
        self.down = nn.Parameter(torch.empty(heads, 4 * heads, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.x_proj.reset_parameters()
        nn.init.zeros_(self.gain)
        nn.init.zeros_(self.up)
        nn.init.uniform_(self.down, -(len(self.up) ** -0.5), len(self.up) ** -0.5)

    def forward(self, y: Tensor) -> Tensor:
        """`down diag(silu(x_proj(y))) up` for each token, `[batch, time, heads, heads]`."""
        outer = self.down.T[:, :, None] * self.up[:, None, :]
        return (F.silu(self.x_proj(y)) @ outer.flatten(1)).unflatten(-1, outer.shape[1:])
