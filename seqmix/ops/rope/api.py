"""RoPE's rotation of each head. Channels ``m`` and ``m + pairs`` are one complex number ``z_m``:

    z_m <- gain * exp(i * position * frequencies[m]) * (1 + stream_m) * z_m

The stream is TAPE's. Angles are taken in float64: in float32 they are off by 0.01 at position 100,000.
"""

from torch import Tensor

from seqmix.ops.backends import may_fuse
from seqmix.ops.rope import op, reference
from seqmix.ops.rope.arguments import RopeInputs, RopeOptions


def rotate(
    x: Tensor, positions: Tensor, frequencies: Tensor, gain: float, backend: str, stream: Tensor | None = None
) -> Tensor:
    """Rotate ``x [B, T, H, D]`` by ``positions [B or 1, T]``. Channels beyond the pairs stay as they are.

    ``stream`` is ``[B, T, H, 2 * pairs]``.
    """
    run = op.forward if may_fuse(backend, x) else reference.rotate
    return run(RopeInputs(x, positions, frequencies, stream), RopeOptions(gain))
