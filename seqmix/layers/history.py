"""`context.history`: every earlier token of some tensors, and which of them each new token may see."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seqmix.layers.padding import clear_padding
from seqmix.ops import rings
from seqmix.ops.state import DecodeMetadata


def visible_in_documents(positions: Tensor) -> Tensor:
    """`[1, T, T]` from `positions [1, T]`: a token sees as many tokens back as its position."""
    token = torch.arange(positions.shape[1], device=positions.device)
    return (token <= token[:, None]) & (token >= (token - positions)[..., None])


def cached_history(decode: DecodeMetadata, tensors: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
    """A token's slot is its position. Padding sees its own empty slot too, so that no softmax is empty."""
    slot = torch.arange(decode.reach, device=tensors[0].device)
    positions = decode.seqlens.before[:, :1] + slot[: decode.tokens]
    return extend(decode, "history", tensors), slot <= positions[..., None]


def extend(decode: DecodeMetadata, name: str, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Add this call's `tensors` to the state `name`, and return each row's tokens followed by zeros."""
    kept, (length, new_length) = keep(decode, name, tensors), (seqlens[:, 0] for seqlens in decode.seqlens)
    for ring, x in zip(kept, tensors, strict=True):
        rings.write(ring, x, length, new_length)
    real = torch.arange(decode.reach, device=length.device) < new_length[:, None]
    return tuple(clear_padding(ring[:, : decode.reach], real) for ring in kept)


def keep(
    decode: DecodeMetadata, name: str, tensors: Sequence[Tensor], limit: int | None = None
) -> list[Tensor]:
    """The rings of the state `name`. They grow to hold every token, or the last `limit` of them."""

    def grown(old: dict[str, Tensor]) -> dict[str, Tensor]:
        have = old["0"].shape[1]
        if have >= decode.reach or have == limit:
            return old
        slots = max(decode.reach, 2 * have)
        more = min(slots, limit or slots) - have
        with torch.inference_mode(False):  # as in `DecodeMetadata.recall`
            return {key: torch.cat([x, rings.new_ring(x, more)], dim=1) for key, x in old.items()}

    state = decode.recall(name, lambda: {str(i): rings.new_ring(x, 0) for i, x in enumerate(tensors)}, grown)
    return list(state.values())
