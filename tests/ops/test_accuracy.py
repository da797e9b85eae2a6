"""The measure that every other test leans on reports what is wrong."""

import math

import pytest
import torch

from seqmix.testing import accuracy
from tests.ops.cases import DELTA, PATH


def test_relative_error():
    exact = torch.tensor([3.0, 4.0])
    assert accuracy.relative_error(torch.tensor([3.0, 5.0]), exact) == pytest.approx(0.2)
    assert accuracy.relative_error(torch.tensor([3.0, 5.0]), exact, floor=10) == pytest.approx(0.1)
    assert accuracy.relative_error(0 * exact, 0 * exact) == 0
    assert accuracy.relative_error(exact, 0 * exact) == math.inf
    with pytest.raises(ValueError, match="shape"):
        accuracy.relative_error(exact[:1], exact)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_result_that_is_not_finite_misses_every_budget(bad):
    error = accuracy.relative_error(torch.tensor([bad]), torch.ones(1))
    assert accuracy.over_budget({"dw": error}, PATH, "repeat", torch.bfloat16)
    assert accuracy.over_budget({"dq": error}, DELTA, "repeat", torch.bfloat16)
    assert not accuracy.over_budget({"dw": 1e30}, PATH, "repeat", torch.bfloat16)


@pytest.mark.parametrize("op", accuracy.OPS)
def test_a_quiet_heads_gate_gradient_cannot_hide_behind_a_loud_one(op):
    inputs = accuracy.make_inputs(op, length=40, heads=3, key_size=16, gated=True, dtype=torch.float64)
    inputs["g"][:] = torch.tensor([-0.01, -5, -20])
    exact, upstream = accuracy.differentiate(lambda leaves: accuracy.call(op, leaves), inputs)

    def error_without(head):
        return accuracy.errors({"dg": exact["dg"].index_fill(2, torch.tensor(head), 0)}, exact, upstream)[
            "dg"
        ]

    assert error_without(1) > 0.3
    assert error_without(2) < 1e-6


@pytest.mark.parametrize(
    ("family", "rank", "lowest_beta"),
    [
        ("random", 16, 0),
        ("reflect", 16, 2),
        ("subspace", 4, 0),
        ("vocab", 5, 1.98),
        ("aligned", 16, 1.9),
        ("repeat", 1, 2),
    ],
)
def test_families(family, rank, lowest_beta):
    inputs = accuracy.make_inputs(PATH, family, length=200, key_size=16, dtype=torch.float64)
    w, beta = inputs["w"][0, :, 0], inputs["beta"]
    torch.testing.assert_close(w.norm(dim=-1), torch.ones_like(w[:, 0]))
    assert torch.linalg.matrix_rank(w) == rank
    assert ((w @ w.T).min() > 0.9) == (family in ("aligned", "repeat"))
    assert lowest_beta <= beta.min() <= lowest_beta + 0.05 * (2 - lowest_beta)
    assert 1.9 < beta.max() <= 2
