"""Random feeds, selects, clones, resets and rollbacks on every registered type, against fresh full passes."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from seqmix.ops import state
from tests.cache.support import Driver, assert_untouched, kernel_layer, torch_layer
from tests.layers.support import each_family, every_type

# Either side of the decode kernels' limit and of a fold, and more than a windowed cache holds.
LENGTHS = st.sampled_from([1, 2, 0, 5, 16, 17, 47, 63, 64, 65, 200])
STEPS = 16


class CacheMachine(RuleBasedStateMachine):
    def __init__(self, make_layer):
        super().__init__()
        self.make_layer = make_layer

    @initialize(
        reads_counts=st.booleans(),
        unusual=st.booleans(),
        window=st.sampled_from([None, 1, 4, 67]),
        batch_size=st.integers(1, 3),
        max_length=st.sampled_from([None, 200 * STEPS]),
        max_rollback=st.sampled_from([0, 3, 70]),
    )
    def start(self, reads_counts, unusual, window, batch_size, max_length, max_rollback):
        layer = self.make_layer(reads_counts, unusual=unusual, window=window)
        self.driver = Driver(layer, batch_size, max_length=max_length, max_rollback=max_rollback)
        self.max_rollback, self.allowances = max_rollback, [0] * batch_size

    def each_row(self, strategy):
        return st.tuples(*[strategy] * len(self.allowances))

    def some_rows(self, least):
        return st.lists(st.integers(0, len(self.allowances) - 1), min_size=least, max_size=3)

    def earn(self, counts):
        self.allowances = [
            min(a + n, self.max_rollback) for a, n in zip(self.allowances, counts, strict=True)
        ]

    @rule(tokens=LENGTHS)
    def feed(self, tokens):
        self.driver.feed(tokens)
        self.earn([tokens] * len(self.allowances))

    @rule(tokens=LENGTHS, seed=st.integers(0, 99), data=st.data())
    def feed_padded(self, tokens, seed, data):
        shares = torch.tensor(data.draw(self.each_row(st.sampled_from([0.8, 1.0, 0.3, 0.0]))))
        mask = (
            torch.rand(len(shares), tokens, generator=torch.Generator().manual_seed(seed)) < shares[:, None]
        )
        self.driver.feed(tokens, mask)
        self.earn(mask.sum(1).tolist())

    @rule(data=st.data())
    def rollback(self, data):
        counts = [most - data.draw(st.integers(0, most)) for most in self.allowances]
        self.driver.rollback(counts)
        self.earn([-n for n in counts])
        twin = self.driver.cache.clone()
        with pytest.raises(ValueError, match="n must be from 0 to"):
            self.driver.cache.rollback([*self.allowances[:-1], self.allowances[-1] + 1])
        assert_untouched(self.driver.cache, twin)
        self.feed(1)

    @rule(data=st.data())
    def select(self, data):
        rows = data.draw(self.some_rows(1))
        self.driver.select(rows)
        self.allowances = [self.allowances[row] for row in rows]
        self.feed(1)

    @rule(data=st.data())
    def reset(self, data):
        rows = data.draw(self.some_rows(0) | st.none())
        self.driver.reset(rows)
        self.allowances = [0 if rows is None or row in rows else a for row, a in enumerate(self.allowances)]

    @rule()
    def go_on_with_a_clone(self):
        original, self.driver.cache = self.driver.cache, self.driver.cache.clone()
        layer = self.driver.layer
        layer(next(layer.parameters()).new_ones(len(self.allowances), 1, layer.hidden_size), cache=original)


def run(make_layer):
    run_state_machine_as_test(lambda: CacheMachine(make_layer), settings=settings(stateful_step_count=STEPS))


@each_family
def test_the_torch_backend(name, monkeypatch):
    def make_layer(reads_counts, **options):
        # On a GPU the rows' counts are not read, and bounds stand in for them.
        monkeypatch.setattr(state, "is_readable", lambda x: reads_counts)
        return torch_layer(name, **options)

    run(make_layer)


@pytest.mark.gpu
@every_type
def test_the_kernels(name):
    run(lambda reads_counts, **options: kernel_layer(name, "cuda", **options))
