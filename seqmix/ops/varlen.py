"""Varlen metadata. Under packing and windows, query ``t`` sees the keys ``first[t] <= j <= t``, where

    first[t] = max(start of t's document, t - window + 1)

Every shape here follows from the shapes of the arguments, and no value is read on the host.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_INT32_MAX = 2**31 - 1

# In a packed row, a longer vector counts as infinite: its product with a neighbour's could overflow float32.
MAX_PACKED_NORM = 2.0**63


def seq_idx(length: int, cu_seqlens: Tensor) -> Tensor:
    """Each token's document, int32 ``[length]``. Padding has the number of documents."""
    position = torch.arange(length, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    return torch.searchsorted(cu_seqlens[1:].contiguous(), position, right=True, out_int32=True)


class Varlen(NamedTuple):
    """A packed row's documents, worked out once for all the layers of a model. Ops do not check it again."""

    cu_seqlens: Tensor  # [sequences + 1] checked, contiguous and int32
    positions: Tensor  # [1, length] int64, from each document's start; padding counts from the last boundary


def varlen_of(cu_seqlens: Tensor, length: int) -> Varlen:
    position = torch.arange(length, device=cu_seqlens.device)
    return Varlen(cu_seqlens, (position - cu_seqlens[seq_idx(length, cu_seqlens)])[None])


def first_visible(length: int, window: int | None, cu_seqlens: Tensor | None, device: torch.device) -> Tensor:
    """Each query's first visible key, int32 ``[length]``, never decreasing.

    A padding token, one after the last boundary, gets ``t + 1``: it sees nothing, not even itself.
    """
    position = torch.arange(length, dtype=torch.int32, device=device)
    if window is None:
        first = torch.zeros_like(position)
    else:
        first = (position - min(window - 1, _INT32_MAX)).clamp(min=0)
    if cu_seqlens is None:
        return first
    start = cu_seqlens[seq_idx(length, cu_seqlens)].to(torch.int32)
    return torch.where(position < cu_seqlens[-1], torch.maximum(first, start), position + 1)


class ChunkLayout(NamedTuple):
    """A packed row laid out again so that every document starts a chunk.

    A document of ``n`` tokens takes ``n // size + 1`` chunks, so an empty one has a chunk too. There are
    ``length // size + sequences`` chunks in all, and the last document takes the spare ones.
    """

    token: Tensor  # [chunks * size] the token in each slot; ``length`` for an empty slot
    slot: Tensor  # [length] the slot of each token; ``chunks * size`` for padding
    document: Tensor  # [chunks] the document of each chunk
    opens: Tensor  # [chunks] whether the chunk is its document's first
    last_chunk: Tensor  # [sequences] the chunk in which each document ends


def chunk_layout(length: int, cu_seqlens: Tensor, size: int) -> ChunkLayout:
    """Align the documents of a packed row of ``length`` tokens to chunks of ``size``."""
    device, sequences = cu_seqlens.device, cu_seqlens.shape[0] - 1
    chunks = length // size + sequences
    starts, ends = cu_seqlens[:-1].long(), cu_seqlens[1:].long()
    counts = (ends - starts) // size + 1
    chunk_ends = counts.cumsum(0)
    first_chunk = chunk_ends - counts
    shift = first_chunk * size - starts

    chunk = torch.arange(chunks, device=device)
    document = torch.searchsorted(chunk_ends, chunk, right=True).clamp(max=sequences - 1)
    token = torch.arange(chunks * size, device=device).view(chunks, size) - shift[document, None]
    token = torch.where(token < ends[document, None], token, length)

    position = torch.arange(length, device=device)
    slot = position + shift[seq_idx(length, cu_seqlens).clamp(max=sequences - 1)]
    slot = torch.where(position < ends[-1], slot, chunks * size)
    return ChunkLayout(token.flatten(), slot, document, chunk == first_chunk[document], chunk_ends - 1)
