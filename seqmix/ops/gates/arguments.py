"""The gates' tensors and options, which api.py describes."""

from typing import NamedTuple

from torch import Tensor


class GateInputs(NamedTuple):
    b: Tensor
    a: Tensor
    A_log: Tensor
    dt_bias: Tensor


class GateOptions(NamedTuple):
    max_beta: float
