"""Splitting bytes into training text and held-out windows."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

VOCAB_SIZE = 256

_HELD_OUT_SHARE = 20  # one window in this many
_MAX_HELD_OUT_BYTES = 128 * 1024


@dataclass(frozen=True)
class Corpus:
    """Training bytes, and held-out windows that share none of them.

    A window has `seq_len + 1` bytes: the model reads all but the last and predicts all but the first.
    """

    train: Tensor  # uint8 [bytes]
    held_out: Tensor  # uint8 [windows, seq_len + 1]

    @classmethod
    def split(cls, data: bytes, seq_len: int) -> Self:
        """Hold out evenly spaced windows, so that each part of the text is sampled in proportion."""
        width = seq_len + 1
        num_windows = len(data) // width
        if num_windows < 2:
            raise ValueError(
                f"the text is too short: it has {len(data):,} bytes, and --seq-len {seq_len} needs at least "
                f"{2 * width:,}, to train on one window and hold out another"
            )
        num_held = max(1, min(num_windows // _HELD_OUT_SHARE, _MAX_HELD_OUT_BYTES // width))
        held = np.zeros(num_windows, dtype=bool)
        held[(2 * np.arange(num_held) + 1) * num_windows // (2 * num_held)] = True
        body, rest = np.split(np.frombuffer(data, dtype=np.uint8), [num_windows * width])
        windows = body.reshape(num_windows, width)
        train = np.concatenate([windows[~held].ravel(), rest])
        return cls(torch.from_numpy(train), torch.from_numpy(windows[held]))

    def to(self, device: torch.device) -> Self:
        return type(self)(self.train.to(device), self.held_out.to(device))

    def sample(self, batch_size: int, generator: torch.Generator) -> Tensor:
        """Draw training windows at random offsets, without leaving the device."""
        windows = self.train.unfold(0, self.held_out.shape[1], 1)
        return windows[torch.randint(len(windows), (batch_size,), generator=generator, device=windows.device)]
