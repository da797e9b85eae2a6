"""The convolution's tensors and options, which api.py describes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

# x, its weight and its bias.
Operand = tuple[Tensor, Tensor, Tensor | None]

# What one launch takes: a layer's q, k and v.
MAX_OPERANDS = 3


class ConvInputs(NamedTuple):
    """Up to three operands, each in fields of its own, since autograd does not look inside a list."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    x1: Tensor | None
    weight1: Tensor | None
    bias1: Tensor | None
    x2: Tensor | None
    weight2: Tensor | None
    bias2: Tensor | None
    cu_seqlens: Tensor | None


class ConvOptions(NamedTuple):
    unit_length: bool


def inputs_of(operands: Sequence[Operand], cu_seqlens: Tensor | None) -> ConvInputs:
    fields: list[Any] = [tensor for operand in operands for tensor in operand]
    fields += [None] * (3 * MAX_OPERANDS - len(fields)) + [cu_seqlens]
    return ConvInputs(*fields)


def operands_of(inputs: ConvInputs) -> list[Operand]:
    fields: tuple[Any, ...] = inputs
    return [fields[first : first + 3] for first in range(0, 3 * MAX_OPERANDS, 3) if fields[first] is not None]
