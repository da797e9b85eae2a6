"""Finding the documents that a transformers collator has packed into a batch."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.layers.padding import Packing


def find_documents(
    real: Tensor, given: Tensor | None, seq_idx: Tensor | None, position_ids: Tensor | None
) -> Packing | None:
    """Return the batch as one packed row, or None if no row holds more than one document.

    Documents end at the `given` boundaries, or else where `seq_idx` changes or `position_ids` stop
    rising.
    """
    name, marks = ("position_ids", position_ids) if seq_idx is None else ("seq_idx", seq_idx)
    if given is None and (marks is None or real.shape[1] < 2):
        return None
    rows = Packing.of(real)
    if given is not None:  # they count the real tokens of all the rows
        check_total(given, rows.cu_seqlens[-1])
        return Packing(rows.order, rows.place, given)

    assert marks is not None
    if marks.shape not in (real.shape, (1, real.shape[1])):
        raise ValueError(
            f"{name} must have the shape of the input, {list(real.shape)}, got {list(marks.shape)}"
        )
    steps = rows.pack(marks.expand_as(real))[0, : int(rows.cu_seqlens[-1])].diff()
    starts = (steps <= 0 if seq_idx is None else steps != 0).nonzero()[:, 0] + 1
    if torch.isin(starts, rows.cu_seqlens).all():
        return None
    return Packing(rows.order, rows.place, torch.cat([rows.cu_seqlens, starts]).unique())


def varlen_keywords(call: Mapping[str, Any]) -> dict[str, Any] | None:
    """The keywords with which a stock decoder keeps the documents of a `call` apart; None if it has none.

    Its attention reads `position_ids` only if there is no mask and no cache, so each run of padding becomes a
    document too.
    """
    inputs, given = _either(call, "input_ids", "inputs_embeds"), _either(call, "cu_seq_lens_q", "cu_seqlens")
    mask, positions, seq_idx = call.get("attention_mask"), call.get("position_ids"), call.get("seq_idx")
    is_cached = _either(call, "cache", "past_key_values") is not None
    padding = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
    # Qwen3.5 has three axes of positions for images, after an optional one for the text.
    axes = positions if positions is not None and positions.ndim == 3 else None
    if axes is not None:
        positions = axes[0] if len(axes) == 4 else None
    if is_cached and mask is not padding:  # A static cache's mask, in which the padding cannot be seen.
        positions = None
    if inputs is None or inputs.shape[1] < 2 or all(x is None for x in (given, seq_idx, positions)):
        return None

    rows, tokens = inputs.shape[:2]
    real = inputs.new_ones(rows, tokens, dtype=torch.bool)
    real = real if padding is None else padding[:, -tokens:].to(real)
    packing = find_documents(real, given if given is None else given.to(real.device), seq_idx, positions)
    if packing is None:
        return None
    first = torch.isin(packing.place, packing.cu_seqlens) & real
    if (first.sum(1) <= 1).all():
        return None
    if is_cached:
        raise ValueError("packed documents cannot be cached; pass no cache")
    starts = first | F.pad(real[:, 1:] != real[:, :-1], (1, 0), value=True)
    if (starts & real & ~first).any():
        raise ValueError("a packed document must lie in one row, with no padding inside it")

    cu_seqlens = F.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=rows * tokens).int()
    columns = torch.arange(tokens, device=real.device)
    positions = columns - (columns * starts).cummax(1).values
    longest = int(positions.max()) + 1
    if axes is not None:
        positions = torch.cat([positions[None], axes[-3:].expand(3, rows, tokens)])
    return {
        "attention_mask": mask if padding is None else None,
        "position_ids": positions,
        "use_cache": False,
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), cu_seqlens),
        **dict.fromkeys(("max_length_q", "max_length_k"), longest),
    }


def _either(call: Mapping[str, Any], name: str, other: str) -> Any:
    return call.get(other) if call.get(name) is None else call[name]


def check_total(boundaries: Tensor, total: Tensor) -> None:
    message = "the last boundary of cu_seq_lens_q must be the number of real tokens in all the rows"
    if total.is_cuda or torch.compiler.is_compiling():
        torch._assert_async((boundaries[-1:] == total).all(), message)
    elif boundaries[-1:].tolist() != [int(total)]:
        raise ValueError(f"{message}, {int(total)}, got {boundaries.tolist()}")
