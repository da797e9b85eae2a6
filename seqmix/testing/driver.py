"""Driving a cache beside a plain record of each row's tokens, whose full pass is the expected result."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from seqmix.layers import Cache, SequenceMixer
from seqmix.testing.accuracy import relative_error
from seqmix.testing.subject import NAN, require, tokens

BUDGETS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def addresses_of(cache: Cache) -> list[int]:
    return [x.data_ptr() for x in (cache._seqlens, *cache._states.flat().values())]


def assert_untouched(cache: Cache, twin: Cache) -> None:
    torch.testing.assert_close(cache.state_dict(), twin.state_dict(), rtol=0, atol=0, equal_nan=True)


class Driver:
    """Every feed is compared with a full pass over all that its row holds.

    That pass is by `exact`, which by default is a copy of the layer in float64 on the CPU.
    """

    def __init__(
        self, layer: SequenceMixer, batch_size: int = 1, exact: SequenceMixer | None = None, **options: Any
    ) -> None:
        self.layer, self.cache = layer, layer.new_cache(batch_size, **options)
        if exact is None:
            exact = copy.deepcopy(layer).to("cpu", torch.float64)
            exact.backend = "torch"
        self.exact = exact
        self.rows = [tokens(exact, 1, 0)[0]] * batch_size
        self.seed = 0

    @torch.no_grad()
    def feed(self, length: int, mask: Tensor | Sequence[Sequence[int]] | None = None) -> None:
        """Feed new random tokens. Padding holds NaN."""
        self.seed += 1
        x = tokens(self.layer, len(self.rows), length, self.seed)
        real = (torch.ones(x.shape[:2]) if mask is None else torch.as_tensor(mask)).to(x.device, torch.bool)
        x[~real] = NAN
        y = self.layer(x, attention_mask=None if mask is None else real, cache=self.cache)
        require((y.shape, y.dtype) == (x.shape, x.dtype), f"the output is {y.shape} in {y.dtype}")
        require(not y[~real].any(), "the padding's output is not 0")
        for row, (new, out, kept) in enumerate(zip(x, y, real, strict=True)):
            held = len(self.rows[row])
            self._record(row, new[kept])
            if kept.any():
                expected = self.exact(self.rows[row][None])[0, held:]
                error = relative_error(out[kept].to(expected.device), expected)
                require(error <= BUDGETS[x.dtype], f"row {row} is off by {error:.3g} after {held} tokens")
        self.check_lengths()

    def feed_counts(self, *counts: int) -> None:
        """Feed each row its own number of tokens, padded on the left."""
        self.feed(max(counts), torch.arange(max(counts)).flip(0) < torch.tensor(counts)[:, None])

    @torch.no_grad()
    def poison(self, row: int, length: int) -> None:
        """Feed NaN to one row, which must then be reset or rolled back."""
        x = tokens(self.layer, len(self.rows), length) * NAN
        mask = (torch.arange(len(x), device=x.device) == row)[:, None].expand(-1, length)
        y = self.layer(x, attention_mask=mask, cache=self.cache)
        require(y[row].isnan().all(), "tokens of NaN give an output that is not NaN")
        self._record(row, x[row])

    def select(self, rows: Sequence[int] | Tensor) -> None:
        self.cache.select(rows)
        self.rows = [self.rows[row] for row in rows]
        self.check_lengths()

    def rollback(self, n: int | Sequence[int]) -> None:
        self.cache.rollback(n)
        counts = [n] * len(self.rows) if isinstance(n, int) else n
        self.rows = [x[: len(x) - count] for x, count in zip(self.rows, counts, strict=True)]
        self.check_lengths()

    def reset(self, rows: Sequence[int] | None = None) -> None:
        self.cache.reset(rows)
        self.rows = [x[:0] if rows is None or row in rows else x for row, x in enumerate(self.rows)]
        self.check_lengths()

    def check_lengths(self) -> None:
        actual, expected = self.cache.lengths.tolist(), [len(x) for x in self.rows]
        require(actual == expected, f"the cache's lengths are {actual}, not {expected}")

    def _record(self, row: int, new: Tensor) -> None:
        self.rows[row] = torch.cat([self.rows[row], new.to(self.rows[row])])
