"""What every kernel needs from the host: a decorator, a launcher, and tensors in the shape it expects."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from seqmix.ops.kernels.binary import IS_KNOWN_TRITON, Launch
from seqmix.ops.kernels.configs import LaunchConfig

# Triton would compile afresh whenever one of these became 1 or a multiple of 16.
_SIZES = ("length", "padded", "heads", "level", "levels", "count", "sequences", "parts", "shared", "training")

# What Triton's launch returned. A tool that makes it only compile must return None, or the next would run.
_binaries: dict[tuple[Any, ...], Any] = {}

Start = Callable[..., None]
_handler: ContextVar[Callable[[Start, tuple[Any, ...]], None] | None] = ContextVar("handler", default=None)


def kernel(function: Callable[..., None], more_sizes: tuple[str, ...] = ()) -> Any:
    """``triton.jit`` for a kernel that is compiled once, whatever the length and the number of key heads."""
    return triton.jit(function, do_not_specialize=_SIZES + more_sizes)


def launch(function: Any, programs: int, config: LaunchConfig, *arguments: Any, **constants: Any) -> None:
    """Run ``programs`` copies of a kernel. The grid has one axis, since the other two stop at 65,535."""
    start, arguments = _prepare(function, programs, config, arguments, constants)
    if (handler := _handler.get()) is None:
        start(*arguments)
    else:
        handler(start, arguments)


@contextlib.contextmanager
def handled_by(handler: Callable[[Start, tuple[Any, ...]], None]) -> Iterator[None]:
    """Leave it to ``handler(start, arguments)`` to make each launch, which it may repeat on like tensors."""
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def _prepare(
    function: Any, programs: int, config: LaunchConfig, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> tuple[Start, tuple[Any, ...]]:
    """A function that starts the kernel, and its arguments.

    Triton makes the first launch of each binary. Later ones find it by Triton's own specialisation of the
    arguments, and skip its handling of options, module constants and profilers' metadata.
    """
    key = None
    if IS_KNOWN_TRITON and isinstance(function, triton.JITFunction) and not is_profiled():
        device = triton.runtime.driver.active.get_current_device()
        bound, specialisation, options = function.device_caches[device][-1](*arguments, **constants)
        key = (function.fn, device, config, *specialisation, *options.items())
        if (binary := _binaries.get(key)) is not None:
            return Launch(binary, programs, device), tuple(bound.values())

    def start(*arguments: Any) -> None:
        binary = _launch_by_triton(function, programs, config, arguments, constants)
        if key is not None:
            _binaries[key] = binary

    return start, arguments


def _launch_by_triton(
    function: Any, programs: int, config: LaunchConfig, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> Any:
    options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": config.registers}
    return function[(programs,)](*arguments, **constants, **options, enable_fp_fusion=True)


def is_profiled() -> bool:
    """Whether kernels are instrumented, or a launch hook is set: in Triton's chain, or in its place."""
    enter, leave = triton.knobs.runtime.launch_enter_hook, triton.knobs.runtime.launch_exit_hook
    is_hooked = getattr(enter, "calls", enter) or getattr(leave, "calls", leave)
    return bool(is_hooked or triton.knobs.compilation.instrumentation_mode)


def tma_descriptor(x: Tensor, shape: list[int], strides: list[int], block: list[int]) -> TensorDescriptor:
    """A descriptor of ``x``, which ``pad_aligned`` or the allocator has aligned.

    Its constructor's checks would cost more host time than the launches that use it.
    """
    descriptor = TensorDescriptor.__new__(TensorDescriptor)
    descriptor.base, descriptor.shape, descriptor.strides, descriptor.block_shape = x, shape, strides, block
    return descriptor


def tma_rows(x: Tensor, rows: int, columns: int = 0) -> TensorDescriptor:
    """A descriptor that loads ``rows`` rows of the contiguous ``x``: whole, or ``columns`` of each."""
    width = x.shape[-1]
    return tma_descriptor(x, [x.numel() // width, width], [width, 1], [rows, columns or width])


def tma_tokens(x: Tensor, tokens: int, columns: int) -> TensorDescriptor:
    """A descriptor of ``[B, T, H, D]`` as rows of ``H * D``. Each access names the run that bounds it."""
    layout = _ragged_layout(strided(x).stride, x.dtype)
    return tma_descriptor(x, layout.shape, layout.strides, [1, 1, tokens, columns])


def tma_planes(x: Tensor, planes: int, tokens: int, columns: int) -> TensorDescriptor:
    """``tma_tokens`` for a contiguous ``[planes, B, T, H, D]``. The plane comes before the token."""
    layout = _ragged_layout(x.shape[3] * x.shape[4], x.dtype)
    shape, strides = list(layout.shape), list(layout.strides)
    shape.insert(2, len(x))
    strides.insert(2, x.stride(0))
    return tma_descriptor(x, shape, strides, [1, 1, planes, tokens, columns])


@functools.cache
def _ragged_layout(width: int, dtype: torch.dtype) -> TensorDescriptor:
    """The shape and strides of Triton's ragged descriptors, which do not depend on the number of rows."""
    return create_ragged_descriptor(torch.empty(1, width, dtype=dtype, device="cpu"), [1, 1])


def pad_aligned(x: Tensor, *sizes: int) -> Tensor:
    """``x`` contiguous and aligned to 16 bytes, with zeros filling its last axes up to ``sizes``."""
    if sizes and x.shape[-len(sizes) :] != sizes:
        extra = [size - have for size, have in zip(reversed(sizes), reversed(x.shape), strict=False)]
        x = F.pad(x, [amount for after in extra for amount in (0, after)])
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


class Strided(NamedTuple):
    """A ``[B, T, H, D]`` tensor that may have gaps between tokens, as a slice of a fused projection has."""

    data: Tensor
    stride: int  # from one token to the next


def strided(x: Tensor) -> Strided:
    return Strided(x, x.shape[2] * x.shape[3] if x.is_contiguous() else x.stride(1))


def pad_strided(x: Tensor, size: int) -> Tensor:
    """``pad_aligned`` for kernels that take a ``Strided``. A slice that they can read stays in place."""
    (batch, length, heads, width), (per_row, per_token, per_head, per_channel) = x.shape, x.stride()
    has_whole_tokens = width == size and per_channel == 1 and (heads == 1 or per_head == width)
    is_regular = length > 1 and (batch == 1 or per_row == length * per_token)
    # Triton vectorises a load only if its stride is a multiple of 16, and a tile's offsets are int32.
    is_aligned = heads * width <= per_token < 2**24 and per_token % 16 == 0 and x.data_ptr() % 16 == 0
    return x if has_whole_tokens and is_regular and is_aligned else pad_aligned(x, size)


def trim(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undo ``pad_aligned``: the corner of ``x`` that has this shape, contiguous and never a view."""
    if x.shape == shape:
        return x
    return x.new_empty(shape).copy_(x[tuple(slice(size) for size in shape)])
