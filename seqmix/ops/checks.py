"""Argument checks shared by the ops. Each error names the argument, what came and what is allowed."""

import math
import numbers
import weakref

import torch
from torch import Tensor

from seqmix.ops.tracing import is_plain_call, is_readable
from seqmix.ops.varlen import Varlen

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

# The boundaries that were asserted last, their version, and the length that they were held to.
_asserted: tuple[weakref.ref[Tensor], int, int] | None = None


class Shapes:
    """Checks the tensors of one call against layouts such as ``"B T H K"``.

    The first tensor to use an axis name fixes its size, which is then ``shapes["H"]``. The first tensor of
    all fixes the device.
    """

    def __init__(self) -> None:
        self._sizes: dict[str, int] = {}
        self._first: tuple[str, torch.device] | None = None

    def __getitem__(self, axis: str) -> int:
        return self._sizes[axis]

    def __setitem__(self, axis: str, size: int) -> None:
        self._sizes[axis] = size

    def check(self, name: str, x: object, layout: str, dtypes: tuple[torch.dtype, ...] = _FLOATS) -> None:
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
        if x.dtype not in dtypes:
            raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {x.dtype}")
        if self._first is None:
            self._first = (name, x.device)
        first, device = self._first
        if x.device != device:
            raise ValueError(f"{name} must be on the device of {first}, {device}, got {x.device}")

        axes, shape, sizes = layout.split(), x.shape, self._sizes
        fits = len(shape) == len(axes)
        for axis, size in zip(axes, shape, strict=False):
            fits = fits and (axis not in sizes or sizes[axis] == size)
        if not fits:
            wanted = ", ".join(f"{axis}={sizes[axis]}" if axis in sizes else axis for axis in axes)
            raise ValueError(f"{name} must have shape [{wanted}], got {list(shape)}")
        for axis, size in zip(axes, shape, strict=True):
            sizes[axis] = size


def check_qkv(q: Tensor, k: Tensor, v: Tensor) -> None:
    """q, k and v share a dtype, and each has at least one head and one channel."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.dtype != q.dtype:
            raise TypeError(f"{name} must have the dtype of q, {q.dtype}, got {x.dtype}")
        if x.shape[2] == 0 or x.shape[3] == 0:
            raise ValueError(f"{name} must have at least one head and one channel, got shape {list(x.shape)}")


def check_grouping(name: str, heads: int, key_heads: int) -> None:
    if heads % key_heads != 0:
        raise ValueError(f"{name} must have a multiple of the {key_heads} heads of k, got {heads} heads")


def check_flag(name: str, value: bool) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {value!r}")


def checked_scale(scale: float | None, key_size: int) -> float:
    """``scale`` as a float, ``key_size ** -0.5`` by default."""
    if scale is None:
        return key_size**-0.5
    return _finite("scale", scale)


def checked_softcap(softcap: float | None) -> float | None:
    if softcap is not None and not 1e-6 <= _finite("softcap", softcap) <= 1e6:
        raise ValueError(f"softcap must be None or from 1e-6 to 1e6, got {softcap}")
    return None if softcap is None else float(softcap)


def _finite(name: str, value: float) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or None, got {type(value).__name__}")
    if not -math.inf < float(value) < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def checked_window(window: int | None) -> int | None:
    """``window`` as a plain int, or None."""
    if window is None:
        return None
    if isinstance(window, bool) or not isinstance(window, numbers.Integral):
        raise TypeError(f"window must be an int or None, got {window!r}")
    if window < 1:
        raise ValueError(f"window must be at least 1 (a token sees itself), got {window}")
    return int(window)


def checked_boundaries(cu_seqlens: Tensor | Varlen | None, shapes: Shapes) -> Tensor | None:
    """``cu_seqlens`` as contiguous int32, checked against the sizes ``B`` and ``T`` of ``shapes``."""
    if cu_seqlens is None:
        return None
    if isinstance(cu_seqlens, Varlen):
        shapes.check("the packed row", cu_seqlens.positions, "B T", (torch.int64,))
        return cu_seqlens.cu_seqlens
    shapes.check("cu_seqlens", cu_seqlens, "sequences+1", (torch.int32, torch.int64))
    if cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must hold at least 2 boundaries, got {cu_seqlens.shape[0]}")
    if shapes["B"] != 1:
        raise ValueError(f"cu_seqlens needs a batch size of 1, one packed row, got {shapes['B']}")
    if not is_readable(cu_seqlens):
        _assert_once(cu_seqlens, shapes["T"])
    else:
        _check_boundaries(cu_seqlens.tolist(), shapes["T"])
    return cu_seqlens.to(torch.int32).contiguous()


def _check_boundaries(boundaries: list[int], length: int) -> None:
    if boundaries[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, got {boundaries[0]}")
    for i in range(1, len(boundaries)):
        if boundaries[i] < boundaries[i - 1]:
            raise ValueError(
                f"cu_seqlens must be sorted, got {boundaries[i]} after {boundaries[i - 1]} at index {i}"
            )
    if boundaries[-1] > length:
        raise ValueError(f"cu_seqlens must end at or before the length, {length}, got {boundaries[-1]}")


def _assert_once(cu_seqlens: Tensor, length: int) -> None:
    """Every layer of a model gets the same boundaries, and the assertion takes six launches."""
    global _asserted
    # A trace or a CUDA graph will meet other values, and an inference tensor does not count its changes.
    if (
        not is_plain_call(cu_seqlens)
        or cu_seqlens.is_inference()
        or (cu_seqlens.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        _assert_boundaries(cu_seqlens, length)
        return
    last = _asserted
    if last is None or last[0]() is not cu_seqlens or last[1:] != (cu_seqlens._version, length):
        _assert_boundaries(cu_seqlens, length)
        _asserted = weakref.ref(cu_seqlens), cu_seqlens._version, length


def _assert_boundaries(cu_seqlens: Tensor, length: int) -> None:
    """The same rules as one assertion on the device: repairing the boundaries must change nothing."""
    repaired = cu_seqlens.cummax(0).values.clamp_(max=length)
    repaired[:1].zero_()
    torch._assert_async(
        (repaired == cu_seqlens).all(),
        "cu_seqlens must start at 0, be sorted, and end at or before the length",
    )
