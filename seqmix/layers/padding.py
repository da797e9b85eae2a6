"""Padding, handled once for every layer: find it, clear it, and turn a mask into packed documents.

Every shape here follows from the shapes of the arguments, and no value is read from a GPU.
"""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.checks import Shapes, checked_boundaries

_MASK_DTYPES = (
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64),
)


def real_tokens(shapes: Shapes, cu_seqlens: Tensor | None, attention_mask: Tensor | None) -> Tensor | None:
    """Check both arguments against the sizes `B` and `T`, and return a boolean `[B, T]`: False on padding.

    None means that there is no padding.
    """
    if cu_seqlens is not None and attention_mask is not None:
        raise ValueError(
            "give cu_seqlens or attention_mask, not both; a packed row's padding follows its last boundary"
        )
    if attention_mask is not None:
        shapes.check("attention_mask", attention_mask, "B T", _MASK_DTYPES)
        _check_binary(attention_mask)
        return attention_mask.bool()
    boundaries = checked_boundaries(cu_seqlens, shapes)
    if boundaries is None:
        return None
    return torch.arange(shapes["T"], device=boundaries.device)[None] < boundaries[-1]


def clear_padding(x: Tensor, real: Tensor | None) -> Tensor:
    """Set the padding of `x`, `[B, T]` or `[B, T, hidden]`, to 0. It selects, so that NaN is cleared too."""
    if real is None:
        return x
    return torch.where(real if x.ndim == 2 else real[..., None], x, 0)


@dataclass(frozen=True)
class Packing:
    """A masked batch as one packed row: a document for each row's real tokens, then all the padding."""

    order: Tensor  # [B * T] the token at each place in the packed row
    place: Tensor  # [B, T] the place of each token
    cu_seqlens: Tensor  # [B + 1]

    @classmethod
    def of(cls, real: Tensor) -> Self:
        order = (~real).flatten().to(torch.uint8).argsort(stable=True)
        place = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))
        cu_seqlens = F.pad(real.sum(1).cumsum(0), (1, 0)).to(torch.int32)
        return cls(order, place.view(real.shape), cu_seqlens)

    def pack(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self.order)[None]

    def unpack(self, y: Tensor) -> Tensor:
        return y.squeeze(0).index_select(0, self.place.flatten()).unflatten(0, self.place.shape)


def real_first(real: Tensor) -> tuple[Tensor, Tensor]:
    """The order that puts each row's real tokens before its padding, and its inverse: `[B, T, 1]` each."""
    order = (~real).to(torch.uint8).argsort(dim=1, stable=True)
    return order[..., None], order.argsort(dim=1)[..., None]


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
