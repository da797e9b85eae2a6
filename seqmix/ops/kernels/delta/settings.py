"""Formats and launch settings of the delta rule's kernels."""

import functools
from typing import NamedTuple

import torch

from seqmix.ops.kernels.settings import ALL_REGISTERS, Card, Formats, Setting


class DeltaSettings(NamedTuple):
    chunks: Setting
    chunks_backward: Setting
    gated_backward: Setting
    scan: Setting
    summary: Setting  # the scan of a split sequence's [B | A], whose tile divides both
    scan_backward: Setting
    chain: Setting


@functools.cache
def delta_settings(card: Card, formats: Formats, dtype: torch.dtype) -> DeltaSettings:
    """For input of ``dtype``. A scan's tile is its share of the value channels."""
    if formats.bounded == torch.float32:
        small = Setting(8 if formats.key_size > 64 else 4, 1, 32, registers=ALL_REGISTERS)
        backward = Setting(8, 1, 16, 16, ALL_REGISTERS)
        return DeltaSettings(small, backward, backward, small, small, small, small)
    if card.capability != 90:
        scan = Setting(8, 2 if formats.key_size == 64 else 1, 32, registers=ALL_REGISTERS)
        backward = Setting(8, 1, 32, 32, ALL_REGISTERS)
        return DeltaSettings(Setting(4), backward, backward, scan, scan, scan, Setting(4, 1, 32))
    narrow = scan = scan_backward = Setting(4, 2, 64)
    if formats.value_size > 64 and formats.key_size <= 128:
        # One program of 128 channels reads each key once. Three stages fill the shared memory, and leave
        # none for converting float16.
        scan = scan_backward = Setting(8, 2 if dtype == torch.float16 and formats.key_size == 128 else 3, 128)
    elif formats.value_size > 64:
        scan = Setting(8, 2, 128)
    summary = scan if scan.tile <= formats.key_size else narrow
    # With a gate, tiles of 64 spill. Those of 32 do not, and leave room to fetch the next one meanwhile.
    backward, gated_backward = Setting(4, 1, 64, 128), Setting(4, 3, 32, 128)
    return DeltaSettings(
        Setting(4), backward, gated_backward, scan, summary, scan_backward, Setting(4, 1, 64)
    )
