"""Formats and launch settings of PaTH's and plain attention's kernels."""

import functools
from typing import NamedTuple

import torch

from seqmix.ops.kernels.settings import ALL_REGISTERS, Card, Formats, Setting, formats_for


class PathSettings(NamedTuple):
    reflections: Setting
    chunks: Setting
    chunks_backward: Setting
    plain: Setting  # for both passes over the chunks of plain attention
    join: Setting
    join_backward: Setting
    carry: Setting
    attend: Setting
    attend_dq: Setting
    attend_dkv: Setting


def attention_formats(card: Card, dtype: torch.dtype, key_size: int, value_size: int) -> Formats:
    """Beyond 128 channels, the attention loops fit the shared memory only with shorter chunks."""
    formats = formats_for(card, dtype, key_size, value_size)
    if max(key_size, value_size) <= 128:
        return formats
    return formats._replace(chunk=16 if dtype == torch.float32 else 64 if card.capability == 90 else 32)


@functools.cache
def path_settings(card: Card, formats: Formats) -> PathSettings:
    """A join's tile is its share of a product's rows."""
    size = formats.key_size
    wide = max(size, formats.value_size) > 64
    if formats.bounded == torch.float32:
        return PathSettings(*[Setting(8 if wide else 4, 1, 32, 32, ALL_REGISTERS)] * 10)
    if max(size, formats.value_size) > 128:
        # Only plain attention has such heads, and these are chosen by their spills, not by their speed.
        # 4 warps hold the sums for TAPE's wide values, but not for wide keys too.
        warps, stages = (4 if size <= 128 else 8, 2) if card.capability == 90 else (8, 1)
        return PathSettings(
            *[Setting(warps, registers=ALL_REGISTERS)] * 7,
            *[Setting(warps, stages, registers=ALL_REGISTERS)] * 3,
        )
    if card.capability != 90:
        leaf, join = Setting(8 if wide else 4, registers=ALL_REGISTERS), Setting(4, 2, 64, 32)
        return PathSettings(
            Setting(4),
            leaf,
            leaf,
            leaf,
            join,
            join,
            Setting(4),
            *[Setting(4, 2, registers=ALL_REGISTERS)] * 3,
        )
    # Small programs, several to a multiprocessor, beat tiles of 128 queries: while one waits or takes
    # exponentials, another multiplies. The register caps admit one more each at 64 channels.
    return PathSettings(
        reflections=Setting(4),
        chunks=Setting(4, registers=None if wide else 168),
        chunks_backward=Setting(4),
        plain=Setting(4),
        join=Setting(size // 16, 1, size),
        join_backward=Setting(size // 16, 2, size, 64),
        carry=Setting(4),
        attend=Setting(4, 3, registers=None if wide else 168),
        attend_dq=Setting(4, 3, registers=None if wide else 168),
        attend_dkv=Setting(4, 2) if wide else Setting(4, 3, registers=168),
    )
