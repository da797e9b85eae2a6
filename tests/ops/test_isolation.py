"""Whatever one row or document holds, the others get what they would have got without it."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seqmix import ops
from seqmix.testing.accuracy import OPS, exact_results, make_inputs
from tests.ops.cases import (
    DELTA,
    HALF,
    LINEAR,
    SOFTMAX,
    assert_identical,
    boundaries,
    cases,
    each_case,
    interpreted_only_if,
    tokens,
)

pytestmark = pytest.mark.usefixtures("nan_buffers")

CHUNKED = ("torch", "triton")
# The middle document shares a chunk with each of its neighbours.
START, END, LENGTH = 20, 70, 100


def stateless(case):
    return {"output_final_state": False, "normalize_qk": True} if case.op in LINEAR else {}


@each_case(op=OPS, backend=CHUNKED, bounded=True)
@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
def test_a_bad_number_stays_in_its_document(case, value):
    """Each tensor spoils a head of its own, and the last head stays sound."""
    names = [*case.inputs(1), "d_out"]
    if value == 3e38:  # Larger w, beta and g are outside the domain.
        names = ["q", "k", "v", "d_out"]
    if case.interpreted and value == math.inf:
        names = ["v", "g"]
    inputs = case.inputs(LENGTH, heads=len(names))
    inputs["d_out"] = inputs["v"].flip(1)
    spoilt = {name: x.clone() for name, x in inputs.items()}
    for head, name in enumerate(names):
        spoilt[name][:, 66, head] = value
    options = {"cu_seqlens": boundaries(0, START, END, LENGTH), **stateless(case)}

    expected, results = (case.run(x, {"out": x.pop("d_out")}, **options)[0] for x in (inputs, spoilt))
    assert_identical(tokens(results, 0, START), tokens(expected, 0, START))
    assert_identical(tokens(results, END), tokens(expected, END))
    if math.isnan(value):
        assert results["out"][0, 66:END, :-1].isnan().any(0).all()
        assert results["dq"][0, 66].isnan().all()


@each_case(op=OPS, backend=CHUNKED)
def test_a_nan_stays_in_its_row(case):
    inputs = case.inputs(40, batch=3)
    expected, upstream = case.run(inputs)
    for x in inputs.values():
        x[1, 20] = math.nan
    results, _ = case.run(inputs, upstream)
    assert_identical(*({name: x[::2] for name, x in side.items()} for side in (results, expected)))
    assert results["out"][1, 20].isnan().all()


@pytest.mark.parametrize(
    "case",
    interpreted_only_if(
        lambda case: case.op != DELTA, cases(op=OPS, backend=CHUNKED, dtype=HALF, bounded=True)
    ),
)
def test_a_large_document_costs_its_neighbour_no_digits(case):
    inputs, options = case.inputs(128), {"cu_seqlens": boundaries(0, 16, 128), **stateless(case)}
    upstream = {"out": inputs["v"].flip(1) / 64}
    inputs["v"] /= 64
    expected, _ = case.run(inputs, upstream, **options)
    case.assert_close(expected, exact_results(case.op, inputs, upstream, **options), upstream)

    inputs["v"][:, :16] *= 2**19
    upstream["out"][:, :16] *= 2**19
    inputs["q"][:, :16] *= 2**12
    inputs["k"][:, :16] *= 2**12
    assert_identical(tokens(case.run(inputs, upstream, **options)[0], 16), tokens(expected, 16))


@each_case(op=SOFTMAX, backend=CHUNKED, bounded=True)
def test_no_logit_is_large_enough_to_cross_a_boundary(case):
    inputs, cu_seqlens = case.inputs(LENGTH), boundaries(0, START, LENGTH)
    inputs["q"][:, START:] *= 1e17
    inputs["k"][:, START:] *= 1e-17
    expected = case.forward(inputs, cu_seqlens=cu_seqlens)
    inputs["k"][:, :START] *= 1e17
    assert_identical(tokens(case.forward(inputs, cu_seqlens=cu_seqlens), START), tokens(expected, START))


class Allocations(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.bytes += result.nbytes
        return result


def test_many_short_documents_cost_the_delta_rule_no_state_each():
    def allocated(**options):
        inputs = {name: x.requires_grad_() for name, x in make_inputs(DELTA, length=2048).items()}
        with Allocations() as counter:
            ops.delta_rule(**inputs, **options)[0].sum().backward()
        return counter.bytes

    assert allocated(cu_seqlens=torch.tensor([0, *range(1024, 2049)])) < 2.5 * allocated()


@each_case(op=DELTA, backend="torch", bounded=True, gated=(False, True))
def test_a_packed_call_without_states_is_the_recurrence(case):
    case.check(case.inputs(LENGTH), cu_seqlens=boundaries(0, 0, 1, 2, 40, 90), output_final_state=False)
