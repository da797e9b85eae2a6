"""The norm's tensors and options, which api.py describes."""

from typing import NamedTuple

from torch import Tensor


class NormInputs(NamedTuple):
    x: Tensor
    weight: Tensor
    gate: Tensor | None


class NormOptions(NamedTuple):
    eps: float
    sigmoid: bool = False
    zero_centered: bool = False
