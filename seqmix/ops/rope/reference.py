"""The rotation in plain PyTorch, which is also its torch backend."""

import torch
from torch import Tensor

from seqmix.ops.backends import working_dtype
from seqmix.ops.rope.arguments import RopeInputs, RopeOptions


def rotate(inputs: RopeInputs, options: RopeOptions) -> Tensor:
    (x, positions, frequencies, stream), gain = inputs, options.gain
    angles, dtype, pairs = positions[..., None, None] * frequencies, working_dtype(x.dtype), len(frequencies)
    factor = (gain * angles.cos()).to(dtype), (gain * angles.sin()).to(dtype)
    if stream is not None:
        real, imaginary = stream.to(dtype).chunk(2, dim=-1)
        factor = _multiply(*factor, 1 + real, imaginary)
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([*(part.to(x.dtype) for part in _multiply(a, b, *factor)), rest], dim=-1)


def _multiply(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> tuple[Tensor, Tensor]:
    """``(a + ib) (c + id)``"""
    return a * c - b * d, a * d + b * c
