"""Inputs at the edge of the domain: huge gates, identical keys, and very large or small magnitudes."""

import math

import pytest
import torch

from tests.ops.cases import (
    BACKENDS,
    BOTH,
    DELTA,
    DEVICE,
    HALF,
    PATH,
    REFLECTING,
    SOFTMAX,
    cases,
    each_case,
    packing,
)


def directions(case):
    return "w" if case.op == PATH else "k"


@each_case()
def test_steady_strong_decay(case):
    """The gates of one chunk sum to -128, and exp(128) overflows."""
    inputs = case.inputs(64, states=1)
    inputs["g"].fill_(-2)
    case.check(inputs)


@each_case(bounded=BOTH)
@pytest.mark.parametrize("huge", [-1e4, -math.inf])
def test_huge_gates_cost_their_neighbours_nothing(case, huge):
    inputs = case.inputs(100, states=2 if case.bounded else 1)
    inputs["g"].fill_(-0.01)
    inputs["g"][:, :8] = inputs["g"][:, 80] = huge
    case.check(inputs, **packing(case, 0, 20, 100))


@each_case(op=SOFTMAX, bounded=BOTH)
@pytest.mark.parametrize("gate", [-math.inf, -1e5])
def test_a_gate_hides_a_key_however_loud(case, gate):
    """Every later query gives key 10 a logit of 7e4. It looks back within a chunk and across one."""
    inputs = case.inputs(100)
    inputs["q"][:, :11, :, -1], inputs["q"][:, 11:, :, -1], inputs["k"][..., -1] = 0, 10, 0
    inputs["k"][:, 10, :, -1] = 7e3 * case.sizes[0] ** 0.5
    inputs["g"][:, 11] = gate
    case.check(inputs, **packing(case, 0, 5, 100))


@each_case(op=SOFTMAX, backend=("torch", "triton"), dtype=HALF, gated=False)
@pytest.mark.parametrize("lag", [0, 70])
def test_sharp_attention(case, lag):
    """Each query puts nearly all its weight on one key, ``lag`` tokens back."""
    inputs = case.inputs(140, "subspace" if lag else "random")
    inputs["q"] = 2 * inputs["k"].roll(lag, 1)
    upstream = {"out": inputs["v"].flip(1)}
    upstream["out"][:, :lag] = 0
    case.check(inputs, upstream=upstream)


@each_case()
def test_each_head_gets_its_own_gate_gradient(case):
    inputs = case.inputs(70, groups=3)
    inputs["g"][:] = torch.tensor([-0.01, -5, -20])
    case.check(inputs)


@each_case(op=REFLECTING, gated=False)
@pytest.mark.parametrize("beta", [0.9, 1, 1.9])
def test_identical_directions(case, beta):
    inputs = case.inputs(64, "repeat")
    inputs["beta"].fill_(beta)
    case.check(inputs, "repeat")


@each_case(op=REFLECTING)
def test_zero_directions(case):
    inputs = case.inputs(70)
    inputs[directions(case)][:, ::3] = 0
    case.check(inputs)


@each_case(op=REFLECTING)
def test_directions_need_not_have_unit_length(case):
    inputs = case.inputs(70)
    lengths = torch.logspace(-0.5, 0.5, 70, device=DEVICE)[:, None]
    inputs[directions(case)] *= lengths[..., None]
    inputs["beta"] /= lengths**2
    case.check(inputs)


@each_case(op=REFLECTING, backend=("torch", "triton"), dtype=HALF)
def test_directions_of_very_different_lengths(case):
    inputs = case.inputs(70, "random", halve_beta=True)
    lengths = 550.0 ** (1 - 2 * (torch.arange(70, device=DEVICE)[:, None] % 2))
    inputs[directions(case)] *= lengths[..., None]
    inputs["beta"] /= lengths**2
    inputs["v"] /= 64  # So that every exact gradient fits float16.
    case.check(inputs, "random", {"out": inputs["v"].flip(1)}, halve_beta=True)


@each_case(op=DELTA)
def test_normalisation_of_long_and_zero_vectors(case):
    inputs = case.inputs(70)
    inputs["k"] *= 30
    case.check(inputs, normalize_qk=True)
    inputs["k"][:, 3] = inputs["q"][:, 5] = 0
    case.check(inputs, normalize_qk=True)


# These magnitudes need bfloat16's range, which the interpreter has only in float32.
WIDE_RANGE = (
    cases(backend=BACKENDS, dtype=torch.bfloat16)
    if DEVICE.type == "cuda"
    else cases(backend=("reference", "torch"), dtype=torch.bfloat16) + cases(backend="triton")
)


@pytest.mark.parametrize("case", WIDE_RANGE)
@pytest.mark.parametrize(("values", "gradients"), [(1e6, 1), (1, 1e-8)])
def test_error_does_not_depend_on_magnitude(case, values, gradients):
    inputs = case.inputs(100, "random", halve_beta=True)
    inputs["v"] *= values
    dout = gradients * case.inputs(100, seed=1)["v"]
    case.check(inputs, "random", {"out": dout}, halve_beta=True)


@pytest.mark.parametrize("case", [param for param in WIDE_RANGE if param.values[0].op in SOFTMAX])
@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_queries_and_keys_keep_their_range(case, factor):
    inputs = case.inputs(100, "random")
    inputs["q"] *= factor
    inputs["k"] /= factor
    case.check(inputs, "random")


@each_case(op=SOFTMAX, bounded=BOTH)
def test_pruning_changes_nothing_that_matters(case):
    inputs = case.inputs(200)
    inputs["g"].fill_(-0.6)
    case.check(inputs, prune=True, **packing(case, 0, 10, 200))


@each_case(op=SOFTMAX)
def test_pruning_keeps_a_loud_key_that_outweighs_its_decay(case):
    """The first key's logit is 50, and its summed gate reaches -50 only at the last token."""
    inputs = case.inputs(200)
    inputs["g"].fill_(-0.25)
    inputs["q"][..., -1] = 5
    inputs["k"][:, 0, :, -1] = 10 * case.sizes[0] ** 0.5
    case.check(inputs, prune=True)


@pytest.mark.usefixtures("nan_buffers")
@each_case(op=PATH, backend="triton", bounded=True)
def test_the_tree_skips_only_what_no_head_of_a_group_sees(case):
    """Pruning leaves one query head a few keys. The other has its whole window, which spans four chunks."""
    inputs = case.inputs(400, groups=2)
    inputs["g"][..., 0], inputs["g"][..., 1] = -3.0, -0.002
    case.check(inputs, prune=True, window=100)
