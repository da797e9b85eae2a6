"""Formats and launch configs of PaTH's and plain attention's kernels."""

import functools
from typing import NamedTuple

import torch

from seqmix.ops.attn.kernels.products import WHOLE
from seqmix.ops.kernels.configs import (
    ALL_REGISTERS,
    MEDIUM_MEMORY,
    Formats,
    Gpu,
    LaunchConfig,
    formats_for,
)


class PathConfigs(NamedTuple):
    ut_transform: LaunchConfig
    fwd_chunk: LaunchConfig
    bwd_chunk: LaunchConfig
    plain: LaunchConfig  # for both passes over the chunks of plain attention
    fwd_join: LaunchConfig
    bwd_join: LaunchConfig
    carry: LaunchConfig
    fwd: LaunchConfig
    bwd_dq: LaunchConfig
    bwd_dkv: LaunchConfig


def attention_formats(gpu: Gpu, dtype: torch.dtype, key_size: int, value_size: int) -> Formats:
    """With wide heads, the kernels fit the shared and tensor memory only with shorter chunks."""
    width = max(key_size, value_size)
    if dtype == torch.float32:
        chunk = 32 if width <= (128 if gpu.shared_memory >= MEDIUM_MEMORY else 64) else 16
    else:
        chunk = 64 if width <= 128 or gpu.is_hopper else 32
    return formats_for(gpu, dtype, key_size, value_size)._replace(chunk=chunk)


def loads_dp_by_descriptor(gpu: Gpu, formats: Formats) -> bool:
    """Whether ``path_bwd_chunk`` takes ``dP``, its largest tile, from a descriptor or from a pointer.

    Without TMA, Triton 3.7 and later keep a descriptor's float32 tile in shared memory twice.
    """
    return formats.key_size <= WHOLE.value and (gpu.capability >= 90 or formats.bounded != torch.float32)


@functools.cache
def path_configs(gpu: Gpu, formats: Formats) -> PathConfigs:
    """A join's tile is its share of a product's rows."""
    size = formats.key_size
    wide = max(size, formats.value_size) > 64
    if formats.bounded == torch.float32:
        # A join's loop tile must divide the chunk.
        return PathConfigs(*[LaunchConfig(8 if wide else 4, 1, 32, formats.chunk, ALL_REGISTERS)] * 10)
    if max(size, formats.value_size) > 128:
        # These are chosen by their spills, not by their speed.
        # 4 warps hold the sums for TAPE's wide values, but not for wide keys too.
        warps, stages = (4 if size <= 128 else 8, 2) if gpu.is_hopper else (8, 1)
        # With 16 rows to a warp, a slice of a tile's columns is already in the right threads.
        join = LaunchConfig(8, stages, 128 if gpu.is_hopper and size > 64 else 64, 32, ALL_REGISTERS)
        leaf, loop = (LaunchConfig(warps, depth, registers=ALL_REGISTERS) for depth in (1, stages))
        carry = leaf._replace(warps=4) if gpu.is_hopper else leaf
        return PathConfigs(leaf, leaf, leaf, leaf, join, join, carry, loop, loop, loop)
    if not gpu.is_hopper:
        leaf, fwd_join = LaunchConfig(8 if wide else 4, registers=ALL_REGISTERS), LaunchConfig(4, 2, 64, 32)
        return PathConfigs(
            LaunchConfig(4),
            leaf,
            leaf,
            leaf,
            fwd_join,
            fwd_join,
            LaunchConfig(4),
            *[LaunchConfig(4, 2, registers=ALL_REGISTERS)] * 3,
        )
    # Small programs, several to a multiprocessor, beat tiles of 128 queries: while one waits or takes
    # exponentials, another multiplies. The register caps admit one more each at 64 channels.
    return PathConfigs(
        ut_transform=LaunchConfig(4),
        fwd_chunk=LaunchConfig(4, registers=None if wide else 168),
        bwd_chunk=LaunchConfig(4),
        plain=LaunchConfig(4),
        fwd_join=LaunchConfig(size // 16, 1, size),
        bwd_join=LaunchConfig(size // 16, 2, size, 64, 128),
        carry=LaunchConfig(4),
        fwd=LaunchConfig(4, 3, registers=None if wide else 168),
        bwd_dq=LaunchConfig(4, 3, registers=None if wide else 168),
        bwd_dkv=LaunchConfig(4, 2) if wide else LaunchConfig(4, 3, registers=168),
    )
