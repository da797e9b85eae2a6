"""RoPE's rotation of each head. Channels ``m`` and ``m + pairs`` are one complex number ``z_m``:

    z_m <- gain * exp(i * position * frequencies[m]) * (1 + stream_m) * z_m

The stream is TAPE's. Angles are taken in float64: in float32 they are off by 0.01 at position 100,000.
"""

import torch
from torch import Tensor

from seqmix.ops.backends import may_fuse, working_dtype
from seqmix.ops.fused import rotation as fused


def rotate(
    x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, backend: str, stream: Tensor | None = None
) -> Tensor:
    """Rotate ``x [B, T, H, D]`` by ``positions [B or 1, T]``. Channels beyond the pairs stay as they are.

    ``stream`` is ``[B, T, H, 2 * pairs]``.
    """
    if may_fuse(backend, x):
        return fused.rotate(x, positions, frequencies, gain, stream)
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
