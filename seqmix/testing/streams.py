"""Bringing a layer's side stream under the laws, which see one input and one output."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from seqmix.layers import SequenceMixer
from seqmix.layers.stream import StreamMixer
from seqmix.testing.subject import Subject


class StreamSubject(Subject):
    """A subject whose stream, if it has one, shows in its results."""

    def construct(self, **options: Any) -> SequenceMixer:
        layer = super().construct(**options)
        if isinstance(layer, StreamMixer):
            layer.__class__ = _with_stream_exposed(type(layer))
        return layer


@functools.cache
def _with_stream_exposed(cls: type[StreamMixer]) -> type[StreamMixer]:
    """A subclass whose stream starts from each token's input and, once updated, is added to its output."""

    def forward(self: StreamMixer, x: Tensor, **call: Any) -> Tensor:
        start = self.start_stream(x)
        shape = start.shape[2:]
        index = torch.arange(self.hidden_size * math.prod(shape), device=x.device, dtype=start.dtype)
        spread = index.sin().view(self.hidden_size, -1) / self.hidden_size
        stream = start + (x.nan_to_num().tanh().to(start.dtype) @ spread).unflatten(-1, shape)
        y, stream = cls.forward(self, x, stream=stream, **call)
        seen = self.update_stream(stream, y).flatten(2) @ spread.T
        # Padding, whose output is 0, must stay so.
        return y + torch.where(y.any(-1, keepdim=True), seen, 0).to(y.dtype)

    return type(cls.__name__, (cls,), {"forward": forward})
