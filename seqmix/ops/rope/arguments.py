"""The rotation's tensors and options, which api.py describes."""

from typing import NamedTuple

from torch import Tensor


class RopeInputs(NamedTuple):
    x: Tensor
    positions: Tensor
    frequencies: Tensor
    stream: Tensor | None


class RopeOptions(NamedTuple):
    gain: float
