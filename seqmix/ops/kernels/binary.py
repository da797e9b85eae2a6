"""Starting a kernel that Triton has compiled, through the parts of its launcher that are not public."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import triton

# The versions whose binder and launcher are known to work as they are used here and in launch.py.
IS_KNOWN_TRITON = triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))

_NO_HOOKS = None, None, None


class Address(int):
    """Stands in for a tensor among a kernel's arguments, and does not keep it alive."""

    def data_ptr(self) -> int:
        return self


class Launch:
    """A binary and its grid, on the device that is current."""

    def __init__(self, binary: Any, programs: int, device: int) -> None:
        self._binary, self._grid, self._device = binary, (programs, 1, 1), device
        self._stream = triton.runtime.driver.active.get_current_stream

    def __call__(self, *arguments: Any) -> None:
        self._run(self._binary.run, self._stream(self._device), arguments)

    def encode(self, arguments: tuple[Any, ...]) -> Callable[[], None]:
        """The launch with its TMA descriptors filled in, which is most of the host's work for it."""
        start, encode = _halves(self._binary)
        encoded: list[Any] = []
        self._run(encode, encoded, arguments)
        grid, stream, device = self._grid, self._stream, self._device
        return lambda: start(*grid, stream(device), *encoded)

    def _run(self, launcher: Callable[..., None], stream: Any, arguments: tuple[Any, ...]) -> None:
        binary = self._binary
        launcher(*self._grid, stream, binary.function, binary.packed_metadata, *_NO_HOOKS, *arguments)


@functools.cache
def _halves(binary: Any) -> tuple[Callable[..., None], Callable[..., None]]:
    """The launcher's C function, and a launcher that adds that function's arguments to a list instead.

    The list goes in place of the stream. None of our kernels takes scratch memory, which would need one.
    """
    from triton.backends.nvidia.driver import wrap_handle_tensordesc

    def note(x: int, y: int, z: int, encoded: list[Any], *arguments: Any) -> None:
        encoded.extend(arguments)

    start, encode = binary.run.launch, copy.copy(binary.run)
    descriptors = getattr(binary.metadata, "tensordesc_meta", None)
    encode.launch = wrap_handle_tensordesc(note, dict(binary.src.signature), descriptors)
    return start if encode.launch is note else inspect.getclosurevars(start).nonlocals["launcher"], encode
