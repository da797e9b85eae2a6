"""Driving a cache beside a plain record of each row's tokens, whose full pass is the expected result."""

import copy

import torch

from seqmix.accuracy import relative_error
from tests.layers.support import HIDDEN, known_options, make_kernel_layer, make_layer, noise, unusual_options

BUDGETS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def torch_layer(name, unusual=True, **options):
    return make_layer(name, **(unusual_options(name) if unusual else {}) | known_options(name, options))


def kernel_layer(name, device, unusual=True, **options):
    """A layer on the kernels, with the unusual options that cost no compilation."""
    grouped = {"num_kv_heads": 1, "num_v_heads": 4, "window": 67, "allow_neg_eigval": True}
    options = known_options(name, (grouped if unusual else {}) | options)
    return make_kernel_layer(name, device, backend="triton", **options)


def tensors_of(cache):
    return [cache._marks, *(x for memory in cache._memories for x in memory if x is not None)]


def size_of(cache):
    return sum(x.nbytes for x in tensors_of(cache))


def assert_untouched(cache, twin):
    torch.testing.assert_close(tensors_of(cache), tensors_of(twin), rtol=0, atol=0, equal_nan=True)
    assert cache._fed == twin._fed


class Driver:
    """Every feed is compared with the float64 full pass over all that its row holds."""

    def __init__(self, layer, batch_size=1, **options):
        self.layer, self.cache = layer, layer.new_cache(batch_size, **options)
        self.exact = copy.deepcopy(layer).to("cpu", torch.float64)
        self.exact.backend = "torch"
        self.rows = [torch.zeros(0, HIDDEN, dtype=torch.float64)] * batch_size
        self.seed = 0

    @torch.no_grad()
    def feed(self, tokens, mask=None):
        """Feed new random tokens. Padding holds NaN."""
        self.seed += 1
        x = noise(len(self.rows), tokens, HIDDEN, like=self.layer, seed=self.seed)
        real = torch.ones(x.shape[:2], dtype=torch.bool) if mask is None else torch.as_tensor(mask).bool()
        x[~real] = float("nan")
        y = self.layer(x, attention_mask=None if mask is None else real.to(x.device), cache=self.cache)
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
        for row, (new, out, kept) in enumerate(zip(x.cpu(), y.cpu(), real, strict=True)):
            held = len(self.rows[row])
            self.rows[row] = torch.cat([self.rows[row], new[kept].double()])
            error = relative_error(out[kept], self.exact(self.rows[row][None])[0, held:])
            assert error <= BUDGETS[x.dtype], f"row {row} is off by {error:.3g} after {held} tokens"
            assert not out[~kept].any()
        self.check_lengths()

    def feed_counts(self, *counts):
        """Feed each row its own number of tokens, padded on the left."""
        self.feed(max(counts), torch.arange(max(counts)).flip(0) < torch.tensor(counts)[:, None])

    @torch.no_grad()
    def poison(self, row, tokens):
        """Feed NaN to one row, which must then be reset or rolled back."""
        x = noise(len(self.rows), tokens, HIDDEN, like=self.layer) * float("nan")
        mask = (torch.arange(len(x), device=x.device) == row)[:, None].expand(-1, tokens)
        assert self.layer(x, attention_mask=mask, cache=self.cache)[row].isnan().all()
        self.rows[row] = torch.cat([self.rows[row], x[row].cpu().double()])

    def select(self, rows):
        self.cache.select(rows)
        self.rows = [self.rows[row] for row in rows]
        self.check_lengths()

    def rollback(self, n):
        self.cache.rollback(n)
        counts = [n] * len(self.rows) if isinstance(n, int) else n
        self.rows = [x[: len(x) - count] for x, count in zip(self.rows, counts, strict=True)]
        self.check_lengths()

    def reset(self, rows=None):
        self.cache.reset(rows)
        self.rows = [x[:0] if rows is None or row in rows else x for row, x in enumerate(self.rows)]
        self.check_lengths()

    def check_lengths(self):
        assert self.cache.lengths.tolist() == [len(x) for x in self.rows]
