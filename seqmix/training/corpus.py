"""Splitting a file of tokens into training text and held-out windows."""

import hashlib
import io
import os
from bisect import bisect_right
from collections.abc import Iterable
from typing import IO, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

VOCAB_SIZE = 256
MAX_HELD_OUT = 128 * 1024

_HELD_OUT_SHARE = 20  # one window in this many


class Corpus:
    """Training tokens, which stay in their file, and held-out windows that share none of them.

    A window has `seq_len + 1` tokens: the model reads all but the last and predicts all but the first.
    The held-out ones are evenly spaced, so that each part of the text is sampled in proportion.
    Tokens are stored as `dtype`. A `start_token` takes the first place in every window.
    If a `separator` ends each document, they are kept apart: see `batch`.
    """

    def __init__(
        self,
        file: IO[bytes],
        seq_len: int,
        *,
        max_held_out: int = MAX_HELD_OUT,
        dtype: torch.dtype = torch.uint8,
        start_token: int | None = None,
        separator: int | None = None,
    ) -> None:
        size, width = file.seek(0, os.SEEK_END) // dtype.itemsize, seq_len + 1
        self.unit = "bytes" if dtype == torch.uint8 else "tokens"
        num_windows = size // width
        if num_windows < 2:
            raise ValueError(
                f"the text is too short: it has {size:,} {self.unit}, and --seq-len {seq_len} needs at least "
                f"{2 * width:,}, to train on one window and hold out another"
            )
        num_held = max(1, min(num_windows // _HELD_OUT_SHARE, max_held_out // width))
        starts = [(2 * i + 1) * num_windows // (2 * num_held) * width for i in range(num_held)]
        self.seq_len, self.train_size = seq_len, size - num_held * width
        self._file, self._width, self._dtype, self._start_token = file, width, dtype, start_token
        self._separator = separator
        # Where each held-out window was cut from the training text, in training tokens; then its end.
        self._cuts = [*(start - i * width for i, start in enumerate(starts)), self.train_size]
        self.held_out = self._stack(self._read(start, width) for start in starts)  # [windows, width]

    def sample(self, batch_size: int, seed: int, step: int, rows: slice = slice(None)) -> Tensor:
        """Return `rows` of a step's training windows, which depend on nothing but the arguments."""
        starts = np.random.default_rng([seed, step]).integers(self.train_size - self.seq_len, size=batch_size)
        return self._stack(self._training_window(start) for start in starts[rows].tolist())

    def batch(self, windows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the ids, the targets and the `cu_seqlens` of `windows`.

        With a separator they are one packed row. A document starts at the separator before it, or at the
        start token in its place, and predicts the separator after it.
        """
        ids, targets = windows[:, :-1], windows[:, 1:]
        if self._separator is None:
            return ids, targets, None
        opens = ids == self._separator
        if self._start_token is not None:
            ids = ids.masked_fill(opens, self._start_token)
        opens[:, 0] = True
        starts = opens.flatten().nonzero()[:, 0]
        # Empty documents fill the count up to a power of two, so that a compiled model meets few shapes.
        spare = (1 << (len(starts) - 1).bit_length()) - len(starts)
        return ids.reshape(1, -1), targets.reshape(1, -1), F.pad(starts, (0, spare + 1), value=ids.numel())

    def digest(self) -> str:
        self._file.seek(0)
        return hashlib.file_digest(cast(io.BufferedIOBase, self._file), "sha256").hexdigest()

    def _training_window(self, start: int) -> bytes:
        """Cuts are more than a window apart, so it spans one at most."""
        width, passed = self._width, bisect_right(self._cuts, start)
        if self._separator is not None:  # A window over a cut would join two documents.
            start = min(start, self._cuts[passed] - width)
        before_cut = min(width, self._cuts[passed] - start)
        stored = self._read(start + passed * width, 2 * width)
        return (
            stored[: before_cut * self._dtype.itemsize]
            + stored[(before_cut + width) * self._dtype.itemsize :]
        )

    def _read(self, start: int, size: int) -> bytes:
        self._file.seek(start * self._dtype.itemsize)
        return self._file.read(size * self._dtype.itemsize)

    def _stack(self, windows: Iterable[bytes]) -> Tensor:
        stacked = torch.frombuffer(bytearray().join(windows), dtype=self._dtype).view(-1, self._width)
        if self._start_token is not None:
            stacked[:, 0] = self._start_token
        return stacked
