"""Formats and launch settings of the delta rule's kernels."""

import functools
from typing import NamedTuple

import torch

from seqmix.ops.kernels.settings import ALL_REGISTERS, Card, Formats, Setting, formats_for


class DeltaSettings(NamedTuple):
    chunks: Setting
    chunks_backward: Setting
    gated_backward: Setting
    scan: Setting
    scan_backward: Setting
    chain: Setting


def delta_formats(card: Card, dtype: torch.dtype, key_size: int, value_size: int) -> Formats:
    """float16 needs more shared memory than Hopper's widest scan leaves, so it takes that of wider keys."""
    formats = formats_for(card, dtype, key_size, value_size)
    widest_scan = card.capability == 90 and formats.key_size == 128 and formats.value_size > 64
    return formats._replace(key_size=256) if dtype == torch.float16 and widest_scan else formats


@functools.cache
def delta_settings(card: Card, formats: Formats) -> DeltaSettings:
    """A scan's tile is its share of the value channels."""
    if formats.bounded == torch.float32:
        small = Setting(8 if formats.key_size > 64 else 4, 1, 32, registers=ALL_REGISTERS)
        backward = Setting(8, 1, 16, 16, ALL_REGISTERS)
        return DeltaSettings(small, backward, backward, small, small, small)
    if card.capability != 90:
        scan = Setting(8, 2 if formats.key_size == 64 else 1, 32, registers=ALL_REGISTERS)
        backward = Setting(8, 1, 32, 32, ALL_REGISTERS)
        return DeltaSettings(Setting(4), backward, backward, scan, scan, Setting(4, 1, 32))
    scan = scan_backward = Setting(4, 2, 64)
    if formats.value_size > 64 and formats.key_size <= 128:
        # One program of 128 channels reads each key once; its three stages fill the shared memory.
        scan = scan_backward = Setting(8, 3, 128)
    elif formats.value_size > 64:
        scan = Setting(8, 2, 128)
    # With a gate, tiles of 64 spill. Those of 32 do not, and leave room to fetch the next one meanwhile.
    backward, gated_backward = Setting(4, 1, 64, 128), Setting(4, 3, 32, 128)
    return DeltaSettings(Setting(4), backward, gated_backward, scan, scan_backward, Setting(4, 1, 64))
