"""Formats and launch configs of PaTH's and plain attention's kernels."""

import functools
from typing import NamedTuple

import torch

from seqmix.ops.kernels.configs import ALL_REGISTERS, Formats, Gpu, LaunchConfig, formats_for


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
    """Beyond 128 channels, the attention loops fit the shared memory only with shorter chunks."""
    formats = formats_for(gpu, dtype, key_size, value_size)
    if max(key_size, value_size) <= 128:
        return formats
    return formats._replace(chunk=16 if dtype == torch.float32 else 64 if gpu.capability == 90 else 32)


@functools.cache
def path_configs(gpu: Gpu, formats: Formats) -> PathConfigs:
    """A join's tile is its share of a product's rows."""
    size = formats.key_size
    wide = max(size, formats.value_size) > 64
    if formats.bounded == torch.float32:
        return PathConfigs(*[LaunchConfig(8 if wide else 4, 1, 32, 32, ALL_REGISTERS)] * 10)
    if max(size, formats.value_size) > 128:
        # Only plain attention has such heads, and these are chosen by their spills, not by their speed.
        # 4 warps hold the sums for TAPE's wide values, but not for wide keys too.
        warps, stages = (4 if size <= 128 else 8, 2) if gpu.capability == 90 else (8, 1)
        return PathConfigs(
            *[LaunchConfig(warps, registers=ALL_REGISTERS)] * 7,
            *[LaunchConfig(warps, stages, registers=ALL_REGISTERS)] * 3,
        )
    if gpu.capability != 90:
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
        bwd_join=LaunchConfig(size // 16, 2, size, 64),
        carry=LaunchConfig(4),
        fwd=LaunchConfig(4, 3, registers=None if wide else 168),
        bwd_dq=LaunchConfig(4, 3, registers=None if wide else 168),
        bwd_dkv=LaunchConfig(4, 2) if wide else LaunchConfig(4, 3, registers=168),
    )
