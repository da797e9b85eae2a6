"""Padding and documents, worked out once for a call of a layer or of a whole model.

Every shape here follows from the shapes of the arguments, and no value is read from a GPU.
"""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.checks import Shapes, checked_boundaries
from seqmix.ops.varlen import Varlen, varlen_of

_MASK_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
)


class TokenSplit(Protocol):
    """Context parallelism, as `seqmix.distributed` supplies it: each rank has a slice of the tokens."""

    rank: int
    ranks: int

    def to_heads(self, heads: dict[str, Tensor]) -> dict[str, Tensor]:
        """From this rank's tokens of every head to every token of its heads."""

    def to_tokens(self, x: Tensor) -> Tensor:
        """The way back."""

    def gather(self, x: Tensor) -> Tensor:
        """Join the ranks' `[batch, time]` slices along time."""

    def from_each(self, x: Tensor) -> Tensor:
        """Stack every rank's `x` on a new first axis. Its gradient is the sum of theirs."""

    def own_part(self, x: Tensor, dim: int) -> Tensor:
        """This rank's share of `x` along `dim`."""

    def check_equal_slices(self, x: Tensor) -> None:
        """Raise unless every rank's `x` has the same batch and time."""


class Packing(NamedTuple):
    """A masked batch with its real tokens moved ahead of the padding."""

    order: Tensor  # [1, B * T] or [B, T]: the token at each place, as an index into the flattened batch
    place: Tensor  # [B, T] the place of each token
    cu_seqlens: Tensor  # [B + 1] the running count of the rows' real tokens

    @staticmethod
    def of(real: Tensor, unpad: bool = True) -> "Packing":
        """With `unpad` the rows become the documents of one packed row. Without it, they stay rows."""
        index = torch.arange(real.numel(), device=real.device)
        if unpad:
            order = (~real).flatten().to(torch.uint8).argsort(stable=True)[None]
        else:
            order = index.view(real.shape).gather(1, (~real).to(torch.uint8).argsort(dim=1, stable=True))
        place = torch.empty_like(index).scatter_(0, order.flatten(), index).view(real.shape)
        return Packing(order, place, F.pad(real.sum(1).cumsum(0), (1, 0)).int())

    def pack(self, x: Tensor) -> Tensor:
        return _take(x, self.order)

    def unpack(self, y: Tensor) -> Tensor:
        return _take(y, self.place)


class BatchMetadata(NamedTuple):
    """All that a layer needs to know of `cu_seqlens` or `attention_mask`. Each is None without them."""

    real: Tensor | None = None  # [B, T] False on the padding of the tokens as they were given
    packing: Packing | None = None  # from there to the layout in which `mix` runs
    varlen: Varlen | None = None  # the documents in that layout, if it is a packed row
    whole_mask: Tensor | None = None  # [B, ranks * T] `attention_mask`, joined over the ranks' slices


def batch_metadata(
    x: Tensor,
    shapes: Shapes,
    *,
    cu_seqlens: Tensor | None,
    attention_mask: Tensor | None,
    unpad: bool,
    is_cached: bool,
    split: TokenSplit | None,
) -> BatchMetadata:
    """Check the arguments of a call on `x [B, T, ...]`, whose sizes are in `shapes`."""
    if is_cached and split is not None:
        raise ValueError("a cache needs whole sequences; call context_parallel(module, None) first")
    if is_cached and cu_seqlens is not None:
        raise ValueError("give cu_seqlens or cache, not both; a cache takes one sequence a row, with a mask")
    if split is not None:
        split.check_equal_slices(x)

    if attention_mask is not None:
        real = real_tokens(shapes, cu_seqlens, attention_mask)
        assert real is not None
        if real.numel() == 0 or (is_cached and x.shape[1] == 1):
            return BatchMetadata(real)
        whole = real if split is None else split.gather(real.to(torch.uint8)).bool()
        if is_cached or not unpad:
            return BatchMetadata(real, Packing.of(whole, unpad=False), None, whole)
        packing = Packing.of(whole)
        return BatchMetadata(real, packing, varlen_of(packing.cu_seqlens, whole.numel()), whole)

    if split is not None:
        shapes["T"] = x.shape[1] * split.ranks
    if (boundaries := checked_boundaries(cu_seqlens, shapes)) is None:
        return BatchMetadata()
    real = torch.arange(shapes["T"], device=x.device)[None] < boundaries[-1]
    own = real if split is None else split.own_part(real, 1)
    return BatchMetadata(own, None, varlen_of(boundaries, shapes["T"]))


def real_tokens(shapes: Shapes, cu_seqlens: Tensor | None, attention_mask: Tensor | None) -> Tensor | None:
    """Check the mask against the sizes `B` and `T`, and return it as booleans: False on padding."""
    if attention_mask is None:
        return None
    if cu_seqlens is not None:
        raise ValueError(
            "give cu_seqlens or attention_mask, not both; a packed row's padding follows its last boundary"
        )
    shapes.check("attention_mask", attention_mask, "B T", _MASK_DTYPES)
    _check_binary(attention_mask)
    return attention_mask.bool()


def select(chosen: Tensor, x: Tensor, other: Tensor | float) -> Tensor:
    """`torch.where`, with `chosen` along the leading axes of `x`."""
    return torch.where(chosen[(..., *[None] * (x.ndim - chosen.ndim))], x, other)


def clear_padding(x: Tensor, real: Tensor | None) -> Tensor:
    """Set `x` to 0 where `real` is False. It selects, so that NaN is cleared too."""
    return x if real is None else select(real, x, False)  # False is the 0 that changes no dtype


def overflowed(tensors: Iterable[Tensor]) -> Tensor:
    """The tokens, `[B, T]`, at which any of `tensors` has NaN or +inf. A log gate may rightly be -inf."""
    flags = [~(x[..., None] < torch.inf).flatten(2).all(2) for x in tensors]
    return functools.reduce(operator.or_, flags)


def _take(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, index.flatten()).unflatten(0, index.shape)


def _check_binary(mask: Tensor) -> None:
    """Refuse additive masks and document ids, which would otherwise be misread in silence."""
    if mask.dtype == torch.bool:
        return
    message = "attention_mask must hold 1 for a real token and 0 for padding"
    is_binary = (mask == 0) | (mask == 1)
    if mask.is_cuda or mask.is_meta or torch.compiler.is_compiling():
        torch._assert_async(is_binary.all(), message)
    elif not is_binary.all():
        raise ValueError(f"{message}, got {mask[~is_binary][0].item()}")
