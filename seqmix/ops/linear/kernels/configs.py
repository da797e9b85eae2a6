"""Formats and launch configs of the kernels of linear attention and the delta rule."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.ops.kernels.configs import ALL_REGISTERS, MEDIUM_MEMORY, Formats, Gpu, LaunchConfig, formats_for
from seqmix.ops.linear.arguments import LinearInputs, gates_channels

DECODE = LaunchConfig(1, tile=512, registers=64)  # its tile counts entries of the state

# A longer segment saves fewer states, and a shorter one gives more programs.
SEGMENT = 16  # chunks
SEGMENT_BACKWARD = LaunchConfig(4, 2, 64, registers=ALL_REGISTERS)
GATE_SUMS = LaunchConfig(1)
NARROW_SCAN = LaunchConfig(4, 3, 64)


class ScanConfigs(NamedTuple):
    """A scan's tile is its share of the value channels."""

    forward: LaunchConfig
    states: LaunchConfig  # the backward's scan forward
    summary: LaunchConfig  # the scan of a split sequence's [B | A], whose tile divides both
    backward: LaunchConfig
    chain: LaunchConfig  # its loop tile is the key channels that it takes at a time


class LinearConfigs(NamedTuple):
    fwd_chunk: LaunchConfig
    bwd_chunk: LaunchConfig
    scans: ScanConfigs


def formats_of(gpu: Gpu, inputs: LinearInputs) -> Formats:
    formats = formats_for(gpu, inputs.k.dtype, inputs.k.shape[3], inputs.v.shape[3])
    by_channel, is_small = gates_channels(inputs), gpu.shared_memory < MEDIUM_MEMORY
    # The backward holds tiles of whole values, and three of them with a gate for each channel.
    if (by_channel or is_small) and formats.value_size * formats.bounded.itemsize > 512:
        return formats._replace(chunk=16)
    if by_channel and is_small and formats.key_size > 128:  # for the forward
        return formats._replace(chunk=min(formats.chunk, 32))
    return formats


def takes_segments(gpu: Gpu, formats: Formats, inputs: LinearInputs) -> bool:
    """Whether the backward is that of segment_backward.py, whose state and tiles must fit on the chip.

    It repeats the forward exactly in bfloat16 only. The interpreter has none, and tests it in float16.
    """
    dtype = torch.float16 if triton.knobs.runtime.interpret else torch.bfloat16
    fits = gpu.is_hopper and inputs.k.dtype == dtype and formats.value_size <= 128
    return fits and inputs.erase is None and not gates_channels(inputs)


def takes_narrow_scans(gpu: Gpu, formats: Formats, inputs: LinearInputs, states: int) -> bool:
    """Whether two programs share each of the ``states`` that are scanned at once.

    A chunk then takes two thirds of the time, as long as each program has a multiprocessor to itself.
    """
    fits = formats.key_size <= formats.value_size == 2 * NARROW_SCAN.tile
    return fits and takes_segments(gpu, formats, inputs) and 2 * states <= gpu.multiprocessors


def bounded_dtype(formats: Formats) -> tl.dtype:
    return tl.float32 if formats.bounded == torch.float32 else tl.float16


def _delta_configs(gpu: Gpu, formats: Formats, dtype: torch.dtype) -> LinearConfigs:
    """For the delta rule with one gate for a head, or with none."""
    # The whole of a wider part's transition would not fit on the chip.
    is_whole = formats.key_size * formats.bounded.itemsize <= 256
    chain = LaunchConfig(4, 1, 32, formats.key_size if is_whole else 32, ALL_REGISTERS)
    if formats.bounded == torch.float32:
        small = LaunchConfig(8 if formats.key_size > 64 else 4, 1, 32, registers=ALL_REGISTERS)
        backward = LaunchConfig(8, 1, 16, registers=ALL_REGISTERS)
        return LinearConfigs(small, backward, ScanConfigs(small, small, small, small, chain))
    if not gpu.is_hopper:
        fwd_scan = LaunchConfig(8, 2 if formats.key_size == 64 else 1, 32, registers=ALL_REGISTERS)
        backward = LaunchConfig(8, 1, 32, registers=ALL_REGISTERS)
        scans = ScanConfigs(fwd_scan, fwd_scan, fwd_scan, fwd_scan, chain)
        return LinearConfigs(LaunchConfig(4), backward, scans)
    narrow = fwd_scan = bwd_scan = LaunchConfig(4, 2, 64)
    if formats.value_size > 64 and formats.key_size <= 128:
        # One program of 128 channels reads each key once. Three stages fill the shared memory, and leave
        # none for converting float16.
        fwd_scan = bwd_scan = LaunchConfig(
            8, 2 if dtype == torch.float16 and formats.key_size == 128 else 3, 128
        )
    elif formats.value_size > 64:
        fwd_scan = LaunchConfig(8, 2, 128)
        bwd_scan = fwd_scan._replace(single_buffered=True)
    summary = fwd_scan if fwd_scan.tile <= formats.key_size else narrow
    if formats.key_size == 128 and dtype == torch.bfloat16:  # Several of these share a multiprocessor.
        summary = LaunchConfig(4, 3, 64, registers=168, single_buffered=True)
    # Tiles of 32 spill less than those of 64, and leave room to fetch the next one meanwhile.
    backward = LaunchConfig(4, 3, 32)
    chain = chain._replace(tile=64) if is_whole else chain
    scans = ScanConfigs(fwd_scan, fwd_scan, summary, bwd_scan, chain)
    return LinearConfigs(LaunchConfig(4), backward, scans)


@functools.cache
def linear_configs(
    gpu: Gpu, formats: Formats, dtype: torch.dtype, by_channel: bool, solves: bool, erases: bool
) -> LinearConfigs:
    """For input of ``dtype``. A chunk kernel's tile is the key channels that it takes at a time."""
    configs = _delta_configs(gpu, formats, dtype)
    is_tuned = gpu.is_hopper and formats.bounded == torch.float16
    if by_channel:
        warps = 8 if formats.bounded == torch.float16 and not is_tuned else 4
        chunk = LaunchConfig(warps, 1, 64 if is_tuned else 32, registers=ALL_REGISTERS)
        forward = chunk._replace(tile=128) if is_tuned and formats.key_size == 128 else chunk
        configs = LinearConfigs(forward, chunk, configs.scans)
    if is_tuned and (erases or (by_channel and solves)):
        # A third tile of vectors leaves no room for a third stage, nor for second buffers if it is wide.
        scans, is_wide = configs.scans, formats.key_size > 128
        scan = scans.forward._replace(stages=2, registers=ALL_REGISTERS, single_buffered=is_wide)
        summary = scan._replace(warps=4, tile=64) if scan.tile > formats.key_size else scan
        configs = configs._replace(scans=ScanConfigs(scan, scan, summary, scan, scans.chain))
    return configs
