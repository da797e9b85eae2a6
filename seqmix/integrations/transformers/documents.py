"""Finding the documents that a transformers collator has packed into a batch."""

import torch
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


def check_total(boundaries: Tensor, total: Tensor) -> None:
    message = "the last boundary of cu_seq_lens_q must be the number of real tokens in all the rows"
    if total.is_cuda or torch.compiler.is_compiling():
        torch._assert_async((boundaries[-1:] == total).all(), message)
    elif boundaries[-1:].tolist() != [int(total)]:
        raise ValueError(f"{message}, {int(total)}, got {boundaries.tolist()}")
