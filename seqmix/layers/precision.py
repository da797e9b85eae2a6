"""The places where a layer leaves the dtype of its activations."""

import torch
from torch import Tensor

from seqmix.ops.backends import no_autocast, working_dtype

__all__ = ["autocast", "autocast_dtype", "no_autocast", "upcast"]


def upcast(x: Tensor) -> Tensor:
    """Cast to float32, the precision of gates and reflections. float64 stays float64."""
    return x.to(working_dtype(x.dtype))


def autocast(x: Tensor) -> Tensor:
    """Cast as `torch.autocast` would. Left to itself, that keeps one copy of `x` for each projection."""
    dtype = autocast_dtype(x)
    return x if dtype == x.dtype else x.to(dtype)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a projection of `x` would have."""
    device = "cuda" if x.is_cuda else x.device.type  # The first is much quicker to ask.
    if device == "meta" or not torch.is_autocast_enabled(device) or x.dtype == torch.float64:
        return x.dtype
    return torch.get_autocast_dtype(device)
