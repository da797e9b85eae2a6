"""What launch configs are made of: number formats, tile shapes, warps and pipeline depths.

Nothing is tuned at run time. Triton has miscompiled kernels of this kind silently and a tuner checks only
speed, so a few fixed configs ship and the tests check the gradients of each. Each op lists its own in its
``kernels/configs.py``.
"""

import functools
from typing import NamedTuple

import torch
import triton


class Gpu(NamedTuple):
    """What the configs depend on."""

    capability: int  # 90 for compute capability 9.0
    multiprocessors: int
    shared_memory: int  # the bytes that one program may have

    @property
    def is_hopper(self) -> bool:
        """Hopper has tuned configs. Every other GPU shares one set, cut to its shared memory."""
        return self.capability == 90


class LaunchConfig(NamedTuple):
    """How one kernel is launched."""

    warps: int = 4
    stages: int = 1
    tile: int = 0  # the rows or channels that a program owns
    loop_tile: int = 0  # the rows or channels that it streams at a time
    registers: int | None = None  # a cap for each thread, to fit more programs on a multiprocessor
    single_buffered: bool = False  # one buffer fewer for each tile that a scan's products read


class PersistentConfig(NamedTuple):
    """A kernel whose programs all start at once, each with an equal share of the tokens."""

    config: LaunchConfig
    resident: int  # programs for each multiprocessor; their registers and shared memory must fit on it


class Formats(NamedTuple):
    """The sizes and number formats that the kernels of one call agree on."""

    chunk: int
    key_size: int
    value_size: int
    bounded: torch.dtype  # for what is known to be of moderate size: reflections and their products
    unbounded: torch.dtype  # for what may have any size: states and gradients
    precision: str  # of products between float32 tiles


# The shared memory that the configs are cut to.
SMALL_MEMORY = 99 * 1024  # compute capability 8.6, 8.9 and 12.0; no supported GPU has less
MEDIUM_MEMORY = 163 * 1024  # 8.0
LARGE_MEMORY = 227 * 1024  # 9.0 and 10.0

# Without a cap, the assembler answers heavy spilling by dropping to 32 registers.
ALL_REGISTERS = 255

# For kernels that only stream through memory.
ROWS = LaunchConfig(tile=32)
VECTOR = LaunchConfig(tile=512)


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    """The interpreter takes an H100's configs, so that tests on a CPU cover the main ones."""
    if device.type != "cuda":
        return Gpu(90, 132, LARGE_MEMORY)
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor
    shared_memory = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(capability, properties.multi_processor_count, shared_memory)


def formats_for(gpu: Gpu, dtype: torch.dtype, key_size: int, value_size: int) -> Formats:
    """Heads are filled up to a power of two, at least 64: narrower and odd tiles miscompile on Hopper."""
    sizes = max(64, 1 << (key_size - 1).bit_length()), max(64, 1 << (value_size - 1).bit_length())
    is_small = gpu.shared_memory < MEDIUM_MEMORY
    if dtype == torch.float32:
        # Three-term products need four times the shared memory, hence the shorter chunk.
        exact = torch.backends.cuda.matmul.fp32_precision != "tf32"
        return Formats(
            16 if is_small and key_size > 128 else 32, *sizes, dtype, dtype, "tf32x3" if exact else "tf32"
        )
    # The interpreter computes bfloat16 wrongly.
    unbounded = torch.float32 if triton.knobs.runtime.interpret else torch.bfloat16
    # The delta rule's backward holds whole values.
    chunk = 32 if is_small and value_size > 128 else 64
    return Formats(chunk, *sizes, torch.float16, unbounded, "tf32")
