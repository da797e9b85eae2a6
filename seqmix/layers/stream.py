"""Layers with a side stream: a tensor that goes from block to block beside the hidden states."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from seqmix.layers.base import SequenceMixer, Tokens
from seqmix.layers.cache import Cache
from seqmix.layers.context import MixContext
from seqmix.layers.padding import BatchMetadata


class StreamMixer(SequenceMixer):
    """A layer that also reads and updates a stream, `[batch, time, num_heads, stream_dim]`.

    A block calls `start_stream` if no earlier block has, passes the stream to `forward`, and after its MLP
    calls `update_stream`. `mix` finds the stream among its heads, as `"stream"`. A model has one stream, so
    its layers of this kind must agree on the shape. Only `mix` may look along time.
    """

    stream_dim: int

    @abstractmethod
    def start_stream(self, x: Tensor) -> Tensor:
        """Return the stream that the first layer of this kind gets with its input `x`."""

    @abstractmethod
    def mix_stream(self, stream: Tensor, mixed: Tensor) -> Tensor:
        """Return the stream that `forward` gives back, from the one it got and the result of `mix`."""

    @abstractmethod
    def update_stream(self, stream: Tensor, y: Tensor) -> Tensor:
        """Return the stream that leaves the block, given the MLP's output `y`."""

    def forward(
        self,
        x: Tensor,
        *,
        stream: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
        metadata: BatchMetadata | None = None,
    ) -> Any:
        """As for `SequenceMixer`. Given a `stream`, it returns the output and the new stream."""
        shapes = self._check_input(x)
        shapes["num_heads"], shapes["stream_dim"] = self.num_heads, self.stream_dim
        incoming = self.start_stream(x) if stream is None else stream
        shapes.check("stream", incoming, "B T num_heads stream_dim")
        y, outgoing = self._serve(
            [x, incoming.flatten(2)], shapes, cu_seqlens, attention_mask, cache, metadata
        )
        return y if stream is None else (y, self._by_head(outgoing))

    def _to_heads(self, tokens: Tokens, context: MixContext) -> dict[str, Tensor]:
        return super()._to_heads(tokens, context) | {"stream": self._own_stream(tokens)}

    def _from_heads(self, mixed: Tensor, tokens: Tokens, context: MixContext) -> Tokens:
        stream = self.mix_stream(self._own_stream(tokens), mixed)
        return [*super()._from_heads(mixed, tokens, context), stream.flatten(2)]

    def _own_stream(self, tokens: Tokens) -> Tensor:
        return self.own_heads(self._by_head(tokens[1]), 2)

    def _by_head(self, stream: Tensor) -> Tensor:
        return stream.unflatten(2, (-1, self.stream_dim))
