"""The ops mean what flash-linear-attention's references mean, so a shared misreading cannot pass."""

import pytest

from seqmix.testing.accuracy import differentiate
from tests.ops.cases import DELTA, PATH, each_case

# The import takes many seconds, so one worker does it.
pytestmark = [pytest.mark.xdist_group("fla"), pytest.mark.filterwarnings("ignore:Triton is not supported")]

BACKENDS = ("reference", "torch")


def assert_agrees(case, inputs, theirs):
    results, upstream = case.run(inputs)
    case.assert_close(results, differentiate(theirs, inputs, upstream)[0], upstream)


@each_case(op=PATH, backend=BACKENDS, sizes=[(32, 32)])
def test_path(case):
    naive = pytest.importorskip("fla.ops.path_attn.naive")
    scale = 32**-0.5

    def theirs(inputs):
        # Their gate is added before the scale.
        return {"out": naive.naive_path_attn(**inputs | {"g": inputs["g"] / scale}, scale=scale)}

    assert_agrees(case, case.inputs(150, heads=2, groups=2), theirs)


@each_case(op=DELTA, backend=BACKENDS, gated=False)
def test_delta_rule(case):
    naive = pytest.importorskip("fla.ops.delta_rule.naive")

    def theirs(inputs):
        heads_first = (inputs[name].transpose(1, 2) for name in ("q", "k", "v", "beta"))
        out, state = naive.delta_rule_recurrence(*heads_first, initial_state=inputs["initial_state"])
        return {"out": out.transpose(1, 2), "state": state}

    assert_agrees(case, case.inputs(100, heads=2, states=1), theirs)


@each_case(op=DELTA, backend=BACKENDS)
def test_gated_delta_rule(case):
    naive = pytest.importorskip("fla.ops.gated_delta_rule.naive")

    def theirs(inputs):
        out, state = naive.naive_recurrent_gated_delta_rule(**inputs, output_final_state=True)
        return {"out": out, "state": state}

    assert_agrees(case, case.inputs(100, heads=2, states=1), theirs)
