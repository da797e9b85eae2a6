"""Formats and launch configs of the delta rule's kernels."""

import functools
from typing import NamedTuple

import torch

from seqmix.ops.kernels.configs import ALL_REGISTERS, Formats, Gpu, LaunchConfig

DECODE = LaunchConfig(1, tile=512, registers=64)  # its tile counts entries of the state


class DeltaConfigs(NamedTuple):
    fwd_chunk: LaunchConfig
    bwd_chunk: LaunchConfig
    bwd_chunk_gated: LaunchConfig
    fwd_scan: LaunchConfig
    summary: LaunchConfig  # the scan of a split sequence's [B | A], whose tile divides both
    bwd_scan: LaunchConfig
    chain: LaunchConfig


@functools.cache
def delta_configs(gpu: Gpu, formats: Formats, dtype: torch.dtype) -> DeltaConfigs:
    """For input of ``dtype``. A scan's tile is its share of the value channels."""
    if formats.bounded == torch.float32:
        small = LaunchConfig(8 if formats.key_size > 64 else 4, 1, 32, registers=ALL_REGISTERS)
        backward = LaunchConfig(8, 1, 16, 16, ALL_REGISTERS)
        return DeltaConfigs(small, backward, backward, small, small, small, small)
    if not gpu.is_hopper:
        fwd_scan = LaunchConfig(8, 2 if formats.key_size == 64 else 1, 32, registers=ALL_REGISTERS)
        backward = LaunchConfig(8, 1, 32, 32, ALL_REGISTERS)
        return DeltaConfigs(
            LaunchConfig(4), backward, backward, fwd_scan, fwd_scan, fwd_scan, LaunchConfig(4, 1, 32)
        )
    narrow = fwd_scan = bwd_scan = LaunchConfig(4, 2, 64)
    if formats.value_size > 64 and formats.key_size <= 128:
        # One program of 128 channels reads each key once. Three stages fill the shared memory, and leave
        # none for converting float16.
        fwd_scan = bwd_scan = LaunchConfig(
            8, 2 if dtype == torch.float16 and formats.key_size == 128 else 3, 128
        )
    elif formats.value_size > 64:
        fwd_scan = LaunchConfig(8, 2, 128)
    summary = fwd_scan if fwd_scan.tile <= formats.key_size else narrow
    # With a gate, tiles of 64 spill. Those of 32 do not, and leave room to fetch the next one meanwhile.
    backward, bwd_chunk_gated = LaunchConfig(4, 1, 64, 128), LaunchConfig(4, 3, 32, 128)
    return DeltaConfigs(
        LaunchConfig(4), backward, bwd_chunk_gated, fwd_scan, summary, bwd_scan, LaunchConfig(4, 1, 64)
    )
