"""RoPE's rotation of each head. Channels ``m`` and ``m + pairs`` are one complex number ``z_m``:

    z_m <- gain * exp(i * position * frequencies[m]) * z_m

Angles are taken in float64: in float32 they are off by 0.01 at position 100,000.
"""

import torch
from torch import Tensor

from seqmix.ops.backends import may_fuse, working_dtype
from seqmix.ops.fused import rotation as fused


def rotate(x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, backend: str) -> Tensor:
    """Rotate ``x [B, T, H, D]`` by ``positions [B or 1, T]``. Channels beyond the pairs stay as they are."""
    if may_fuse(backend, x):
        return fused.rotate(x, positions, frequencies, gain)
    angles, dtype = positions[..., None, None] * frequencies, working_dtype(x.dtype)
    return multiply(x, (gain * angles.cos()).to(dtype), (gain * angles.sin()).to(dtype))


def multiply(x: Tensor, real: Tensor, imaginary: Tensor) -> Tensor:
    """Multiply the pairs of ``x`` by complex numbers, ``[..., pairs]``. The result has the dtype of ``x``."""
    pairs = real.shape[-1]
    a, b, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    turned = a * real - b * imaginary, a * imaginary + b * real
    return torch.cat([*(part.to(x.dtype) for part in turned), rest], dim=-1)
