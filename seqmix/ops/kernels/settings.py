"""The training kernels' launch settings: number formats, tile shapes, warps and pipeline depths.

Nothing is tuned at run time. Triton has miscompiled kernels of this kind silently and a tuner checks only
speed, so a few fixed settings ship and the tests check the gradients of each.
"""

import functools
from typing import NamedTuple

import torch
import triton


class Card(NamedTuple):
    """What the settings depend on."""

    capability: int  # 90 for compute capability 9.0
    multiprocessors: int


class Setting(NamedTuple):
    """How one kernel is launched."""

    warps: int = 4
    stages: int = 1
    tile: int = 0  # the rows or channels that a program owns
    step: int = 0  # the rows or channels that it streams at a time
    registers: int | None = None  # a cap for each thread, to fit more programs on a multiprocessor


class Stream(NamedTuple):
    """A kernel whose programs all start at once, each with an equal share of the tokens."""

    setting: Setting
    resident: int  # programs for each multiprocessor; their registers and shared memory must fit on it


class Formats(NamedTuple):
    """The sizes and number formats that the kernels of one call agree on."""

    chunk: int
    key_size: int
    value_size: int
    bounded: torch.dtype  # for what is known to be of moderate size: reflections and their products
    unbounded: torch.dtype  # for what may have any size: states and gradients
    precision: str  # of products between float32 tiles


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


class DeltaSettings(NamedTuple):
    chunks: Setting
    chunks_backward: Setting
    scan: Setting
    scan_backward: Setting
    chain: Setting


# Without a cap, the assembler answers heavy spilling by dropping to 32 registers.
_ALL = 255

# For kernels that only stream through memory.
ROWS = Setting(tile=32)
VECTOR = Setting(tile=512)

# These tiles count channels: 8 a thread for 16-byte accesses, or 4 beside the unit length's float32.
# A convolution's step is the tokens that it unrolls, and each of its stages fetches one step ahead.
CONVOLUTION = Stream(Setting(1, 3, 256, 4), resident=12)
CONVOLUTION_BACKWARD = Stream(Setting(1, 3, 256, 4), resident=8)
UNIT_CONVOLUTION = Stream(Setting(1, 3, 128, 4), resident=16)
UNIT_CONVOLUTION_BACKWARD = Stream(Setting(1, 3, 128, 4), resident=12)
ROTATION = Setting(4, 3, 1024)  # its tile counts pairs of channels
NORM = Setting(4, 1, 2048)
NORM_BACKWARD = Stream(Setting(4, 3, 2048), resident=4)


@functools.cache
def card_of(device: torch.device) -> Card:
    """The interpreter takes an H100's settings, so that tests on a CPU cover the main ones."""
    if device.type != "cuda":
        return Card(90, 132)
    properties = torch.cuda.get_device_properties(device)
    return Card(10 * properties.major + properties.minor, properties.multi_processor_count)


def formats_for(card: Card, dtype: torch.dtype, key_size: int, value_size: int) -> Formats:
    """Heads are filled up to a power of two, at least 64: narrower and odd tiles miscompile on Hopper."""
    sizes = max(64, 1 << (key_size - 1).bit_length()), max(64, 1 << (value_size - 1).bit_length())
    if dtype == torch.float32:
        # Three-term products need four times the shared memory, hence the shorter chunk.
        exact = torch.backends.cuda.matmul.fp32_precision != "tf32"
        return Formats(32, *sizes, dtype, dtype, "tf32x3" if exact else "tf32")
    # The interpreter computes bfloat16 wrongly.
    unbounded = torch.float32 if triton.knobs.runtime.interpret else torch.bfloat16
    # The delta rule's backward holds whole values, and only the A100 and Hopper are known to fit 256.
    chunk = 64 if value_size <= 128 or card.capability in (80, 90) else 32
    return Formats(chunk, *sizes, torch.float16, unbounded, "tf32")


def attention_formats(card: Card, dtype: torch.dtype, key_size: int, value_size: int) -> Formats:
    """Beyond 128 channels, the attention loops fit the shared memory only with shorter chunks."""
    formats = formats_for(card, dtype, key_size, value_size)
    if max(key_size, value_size) <= 128:
        return formats
    return formats._replace(chunk=16 if dtype == torch.float32 else 64 if card.capability == 90 else 32)


def delta_formats(card: Card, dtype: torch.dtype, key_size: int, value_size: int) -> Formats:
    """float16 needs more shared memory than Hopper's widest scan leaves, so it takes that of wider keys."""
    formats = formats_for(card, dtype, key_size, value_size)
    widest_scan = card.capability == 90 and formats.key_size == 128 and formats.value_size > 64
    return formats._replace(key_size=256) if dtype == torch.float16 and widest_scan else formats


@functools.cache
def path_settings(card: Card, formats: Formats) -> PathSettings:
    """A join's tile is its share of a product's rows."""
    size = formats.key_size
    wide = max(size, formats.value_size) > 64
    if formats.bounded == torch.float32:
        return PathSettings(*[Setting(8 if wide else 4, 1, 32, 32, _ALL)] * 10)
    if max(size, formats.value_size) > 128:
        # Only plain attention has such heads, and these are chosen by their spills, not by their speed.
        # 4 warps hold the sums for TAPE's wide values, but not for wide keys too.
        warps, stages = (4 if size <= 128 else 8, 2) if card.capability == 90 else (8, 1)
        return PathSettings(
            *[Setting(warps, registers=_ALL)] * 7, *[Setting(warps, stages, registers=_ALL)] * 3
        )
    if card.capability != 90:
        leaf, join = Setting(8 if wide else 4, registers=_ALL), Setting(4, 2, 64, 32)
        return PathSettings(
            Setting(4), leaf, leaf, leaf, join, join, Setting(4), *[Setting(4, 2, registers=_ALL)] * 3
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


@functools.cache
def delta_settings(card: Card, formats: Formats) -> DeltaSettings:
    """A scan's tile is its share of the value channels."""
    if formats.bounded == torch.float32:
        small = Setting(8 if formats.key_size > 64 else 4, 1, 32, registers=_ALL)
        return DeltaSettings(small, Setting(8, 1, 16, registers=_ALL), small, small, small)
    if card.capability != 90:
        scan = Setting(8, 2 if formats.key_size == 64 else 1, 32, registers=_ALL)
        return DeltaSettings(Setting(4), Setting(8, 1, 32, registers=_ALL), scan, scan, Setting(4, 1, 32))
    scan = scan_backward = Setting(4, 2, 64)
    if formats.value_size > 64 and formats.key_size <= 128:
        # One program of 128 channels reads each key once; its three stages fill the shared memory.
        scan = scan_backward = Setting(8, 3, 128)
    elif formats.value_size > 64:
        scan = Setting(8, 2, 128)
    return DeltaSettings(Setting(4), Setting(4, 1, 64), scan, scan_backward, Setting(4, 1, 64))
