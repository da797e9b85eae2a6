"""Associative recall: keys alternate with values, and a key keeps its value for the whole row."""

from dataclasses import dataclass

import torch

from benchmarks.papers.experiment import UNSCORED, Batch, integers


@dataclass(frozen=True)
class Pairs:
    """The first `keys` ids are keys, and as many again are values. A key that has come before is scored.

    A row uses all the keys, halved from 0 to `halvings` times. With `hints`, each value is also asked for the
    key before it. A convolution pairs the two from the start, and attention would spend a short run on that.
    """

    length: int
    keys: int
    halvings: int = 0
    hints: bool = False

    def __call__(self, rows: int, source: torch.Generator) -> Batch:
        shape = rows, self.length // 2
        used = self.keys // 2 ** integers(0, self.halvings, (rows, 1), source)
        first = integers(0, self.keys - 1, (rows, 1), source)
        keys = (first + integers(0, self.keys - 1, shape, source) % used) % self.keys
        values = integers(self.keys, 2 * self.keys - 1, (rows, self.keys), source).gather(1, keys)
        is_new = ~(keys[:, :, None] == keys[:, None]).tril(-1).any(2)
        hints = keys if self.hints else torch.full_like(keys, UNSCORED)
        targets = torch.stack([values.masked_fill(is_new, UNSCORED), hints], dim=-1)
        return torch.stack([keys, values], dim=-1).flatten(1), targets.flatten(1)
