"""The convolution's tensors and options, which api.py describes."""

from typing import NamedTuple

from torch import Tensor


class ConvInputs(NamedTuple):
    x: Tensor
    weight: Tensor
    cu_seqlens: Tensor | None
    bias: Tensor | None = None


class ConvOptions(NamedTuple):
    unit_length: bool
