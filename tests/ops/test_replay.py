"""From its third call with one layout, a pass runs from a recorded plan."""

import weakref
from unittest import mock

import pytest
import torch

from seqmix.testing.accuracy import OPS, call, differentiate, make_layer_op_inputs
from tests.ops.cases import DELTA, DEVICE, HALF, assert_identical, boundaries, cases

replay = pytest.importorskip("seqmix.ops.kernels.replay")


def assert_replayed(run, recorded, other):
    """``run`` gives the same bits from a plan that other tensors left."""
    replay._plan.cache_clear()
    expected = run(other)
    run(recorded)
    with mock.patch.object(replay.launch, "_prepare", side_effect=AssertionError):
        assert_identical(run(other), expected)


@pytest.mark.parametrize(
    "case", cases(OPS, "triton", bounded=True) + cases(backend="triton", dtype=HALF, gated=False)
)
def test_a_plan_follows_new_values_and_boundaries(case):
    def problem(seed, *cuts):
        inputs = case.inputs(20, seed=seed, states=2 if case.bounded else 1)
        return inputs, {"cu_seqlens": boundaries(*cuts)} if case.bounded else {}

    recorded = problem(0, 0, 7, 20)
    if case.op != DELTA:
        recorded[0]["q"] = recorded[0]["k"]
    assert_replayed(lambda given: case.run(given[0], **given[1])[0], recorded, problem(1, 0, 12, 18))


@pytest.mark.parametrize("op", ["short_convolution", "rms_norm"])
def test_the_layers_ops_are_replayed(op):
    def run(inputs):
        return differentiate(lambda leaves: call(op, leaves, backend="triton"), inputs)[0]

    inputs = make_layer_op_inputs(op, (2, 9, 2, 64), gated=op == "rms_norm", dtype=HALF, device=DEVICE)
    assert_replayed(run, inputs, {name: x.flip(0) for name, x in inputs.items()})


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_plan_keeps_no_tensor_longer_than_its_pass_did(mode):
    watched = []

    def note(x):
        watched.append((weakref.ref(x), [earlier() is not None for earlier, _ in watched[-1:]]))

    def steps(inputs):
        doubled = inputs[0] * 2
        with mock.patch.object(replay.launch, "_prepare", lambda *given: (note, given[3])):
            replay.launch.launch(None, 1, None, doubled)
            result = doubled + inputs[1]
            del doubled
            replay.launch.launch(None, 1, None, result)
        return result

    x, y = torch.randn(2, 4, device=DEVICE)
    with mode():
        for first, second in (x, x), (x, x), (x, y.clone()):
            assert torch.equal(replay.run(steps, (first, second)), 2 * first + second)
    assert [(tensor(), earlier) for tensor, earlier in watched[-2:]] == [(None, [False])] * 2
