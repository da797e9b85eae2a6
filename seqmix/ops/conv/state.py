"""The short convolution on a cache."""

from typing import NamedTuple

from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.backends import may_fuse
from seqmix.ops.conv.api import short_convolution
from seqmix.ops.state import MAX_DECODE_TOKENS, DecodeMetadata


class ConvState(NamedTuple):
    x: Tensor  # a ring of the latest inputs, [B, slots, H, D]


def cached_convolution(
    decode: DecodeMetadata,
    x: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    unit_length: bool = False,
    backend: str = "auto",
) -> Tensor:
    """``short_convolution`` for the tokens of this call, ``x [B, T, H, D]``, which then join the cache."""
    gap = weight.shape[-1] - 1
    ring = decode.recall("conv", lambda: ConvState(rings.new_ring(x, max(gap + decode.max_rollback, 1)))).x
    if decode.tokens <= MAX_DECODE_TOKENS and may_fuse(backend, x):
        from seqmix.ops.conv.kernels.decode import convolution_step

        return convolution_step(decode.seqlens, ring, x, weight, bias, unit_length)

    length, most = decode.seqlens.before[:, 0], 0 if decode.is_first else gap
    joined = rings.rejoin(ring, x, length - gap, length, most) if most else x
    y = short_convolution(joined, weight, bias=bias, unit_length=unit_length, backend=backend)
    decode.append(ring, x)
    return y[:, most:]
