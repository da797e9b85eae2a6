"""Splitting a file of bytes into training text and held-out windows."""

import os
from bisect import bisect_right
from collections.abc import Iterable
from typing import IO

import numpy as np
import torch
from torch import Tensor

VOCAB_SIZE = 256

_HELD_OUT_SHARE = 20  # one window in this many
_MAX_HELD_OUT_BYTES = 128 * 1024


class Corpus:
    """Training bytes, which stay in their file, and held-out windows that share none of them.

    A window has `seq_len + 1` bytes: the model reads all but the last and predicts all but the first.
    The held-out ones are evenly spaced, so that each part of the text is sampled in proportion.
    """

    def __init__(self, file: IO[bytes], seq_len: int) -> None:
        size, width = file.seek(0, os.SEEK_END), seq_len + 1
        num_windows = size // width
        if num_windows < 2:
            raise ValueError(
                f"the text is too short: it has {size:,} bytes, and --seq-len {seq_len} needs at least "
                f"{2 * width:,}, to train on one window and hold out another"
            )
        num_held = max(1, min(num_windows // _HELD_OUT_SHARE, _MAX_HELD_OUT_BYTES // width))
        starts = [(2 * i + 1) * num_windows // (2 * num_held) * width for i in range(num_held)]
        self.seq_len, self.train_size = seq_len, size - num_held * width
        self._file, self._width = file, width
        # Where each held-out window was cut from the training text, counted in training bytes; then its end.
        self._cuts = [*(start - i * width for i, start in enumerate(starts)), self.train_size]
        self.held_out = self._stack(self._read(start, width) for start in starts)  # uint8 [windows, width]

    def sample(self, batch_size: int, seed: int, step: int, rows: slice = slice(None)) -> Tensor:
        """Return `rows` of a step's training windows, which depend on nothing but the arguments."""
        starts = np.random.default_rng([seed, step]).integers(self.train_size - self.seq_len, size=batch_size)
        return self._stack(self._training_window(start) for start in starts[rows].tolist())

    def _training_window(self, start: int) -> bytes:
        """Cuts are more than a window apart, so it spans one at most."""
        width, passed = self._width, bisect_right(self._cuts, start)
        before_cut = min(width, self._cuts[passed] - start)
        stored = self._read(start + passed * width, 2 * width)
        return stored[:before_cut] + stored[before_cut + width :]

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start)
        return self._file.read(size)

    def _stack(self, windows: Iterable[bytes]) -> Tensor:
        return torch.frombuffer(bytearray().join(windows), dtype=torch.uint8).view(-1, self._width)
