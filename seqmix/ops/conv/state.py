"""The short convolution on a cache."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.backends import may_fuse
from seqmix.ops.conv.api import checked_groups, short_convolution, short_convolutions
from seqmix.ops.conv.arguments import Operand
from seqmix.ops.state import MAX_DECODE_TOKENS, DecodeMetadata


class ConvState(NamedTuple):
    x: Tensor  # a ring of the latest inputs, [B, slots, H, D]


def cached_convolutions(
    decode: DecodeMetadata, operands: Sequence[Operand], *, unit_length: bool = False, backend: str = "auto"
) -> list[Tensor]:
    """``short_convolutions`` for the tokens of this call, which then join the cache."""
    results = []
    for group in checked_groups(operands, unit_length):
        gap = group[0][1].shape[-1] - 1
        slots = max(gap + decode.max_rollback, 1)
        kept = tuple([decode.recall("conv", functools.partial(_new_state, x, slots)).x for x, _, _ in group])
        if may_fuse(backend, group[0][0]):
            results += _on_kernels(decode, kept, group, unit_length, backend)
            continue
        length, most = decode.seqlens.before[:, 0], 0 if decode.is_first else gap
        for ring, (x, weight, bias) in zip(kept, group, strict=True):
            joined = rings.rejoin(ring, x, length - gap, length, most) if most else x
            y = short_convolution(joined, weight, bias=bias, unit_length=unit_length, backend=backend)
            decode.append(ring, x)
            results.append(y[:, most:])
    return results


def _new_state(x: Tensor, slots: int) -> ConvState:
    return ConvState(rings.new_ring(x, slots))


def _on_kernels(
    decode: DecodeMetadata, kept: tuple[Tensor, ...], group: list[Operand], unit_length: bool, backend: str
) -> list[Tensor]:
    from seqmix.ops.conv.kernels.decode import convolution_step

    if decode.tokens <= MAX_DECODE_TOKENS:
        dtype, count = torch.float32 if unit_length else None, decode.tokens
        outs = [torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format) for x, _, _ in group]
    else:  # Only the first few tokens see the rings, and the step does those again.
        outs = short_convolutions(group, unit_length=unit_length, backend=backend)
        count = 0 if decode.is_first else min(group[0][1].shape[-1] - 1, decode.tokens)
    convolution_step(decode.seqlens, kept, group, tuple(outs), count, unit_length)
    return outs
