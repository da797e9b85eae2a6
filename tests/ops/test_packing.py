"""Packed documents keep to themselves, and padding reaches nothing."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from seqmix.ops import checks
from seqmix.ops.varlen import chunk_layout, first_visible
from seqmix.testing.accuracy import OPS, call, make_inputs
from tests.ops.cases import BOTH, DELTA, DEVICE, LINEAR, SOFTMAX, assert_zero, boundaries, each_case, tokens

pytestmark = pytest.mark.usefixtures("nan_buffers")


@each_case(bounded=True)
@pytest.mark.parametrize(("middle", "end"), [(5, 9), (70, 140)])
def test_nothing_crosses_a_boundary(case, middle, end):
    cu_seqlens = boundaries(0, middle, end)
    inputs, other = case.inputs(end), case.inputs(end, seed=1)
    other["v"] *= 100
    changed = {name: torch.cat([other[name][:, :middle], x[:, middle:]], dim=1) for name, x in inputs.items()}
    dout = torch.ones_like(inputs["v"])
    dout[:, :middle] = 0

    results, _ = case.run(inputs, {"out": dout}, cu_seqlens=cu_seqlens)
    case.assert_close(tokens(case.forward(changed, cu_seqlens=cu_seqlens), middle), tokens(results, middle))
    del results["out"]
    assert_zero(tokens(results, 0, middle))


@each_case(op=DELTA, bounded=True)
@pytest.mark.parametrize("cuts", [(0, 0, 5, 5, 9), (0, 0, 9, 9, 9), (0, 0, 0, 0, 0)], ids=str)
def test_empty_documents_pass_their_state_through(case, cuts):
    inputs = case.inputs(9, states=4)
    upstream = {"out": torch.ones_like(inputs["v"]), "state": inputs["initial_state"].flip(0)}
    results = case.check(inputs, upstream=upstream, cu_seqlens=boundaries(*cuts))
    assert torch.equal(results["state"][::2], inputs["initial_state"][::2])
    assert torch.equal(results["dinitial_state"][::2], upstream["state"][::2])


@each_case(op=OPS, bounded=True, gated=BOTH)
@pytest.mark.parametrize("cuts", [(0, 50, 100), (0, 0, 0)], ids=str)
def test_padding_is_zero_and_may_hold_nan(case, cuts):
    options = {"cu_seqlens": boundaries(*cuts)} | ({"normalize_qk": True} if case.op in LINEAR else {})
    inputs = case.inputs(128, states=2)
    for x in tokens(inputs, cuts[-1]).values():
        x.fill_(math.nan)
    assert_zero(tokens(case.check(inputs, **options), cuts[-1]))


@pytest.mark.parametrize("op", SOFTMAX)
def test_on_a_cpu_the_work_follows_the_documents(op):
    """A masked batch arrives as one packed row, and must not cost the square of that."""

    def flops(documents):
        inputs = make_inputs(op, length=128 * documents, key_size=8)
        with FlopCounterMode(display=False) as counter:
            call(op, inputs, cu_seqlens=128 * torch.arange(documents + 1))
        return counter.get_total_flops()

    assert flops(32) < 6 * flops(8)


@each_case(bounded=True)
def test_a_strided_cu_seqlens(case):
    case.check(case.inputs(9), cu_seqlens=boundaries(0, -1, 5, -1, 9)[::2])


def test_boundaries_are_asserted_again_only_when_something_changes():
    cu_seqlens = boundaries(0, 5, 9)
    with mock.patch.object(checks, "_assert_boundaries") as assertion:

        def asserts(x, length):
            assertion.reset_mock()
            checks._assert_once(x, length)
            return assertion.called

        assert asserts(cu_seqlens, 9)
        assert not asserts(cu_seqlens, 9)
        assert asserts(cu_seqlens, 8)
        assert asserts(cu_seqlens.add_(1), 8)
        assert asserts(cu_seqlens.clone(), 8)
        with torch.inference_mode():
            unversioned = boundaries(0, 5, 9)
            assert asserts(unversioned, 9)
            assert asserts(unversioned, 9)


@st.composite
def packed_rows(draw):
    length = draw(st.integers(0, 40))
    return length, [0, *sorted(draw(st.lists(st.integers(0, length), min_size=1, max_size=6)))]


@given(packed_rows(), st.none() | st.integers(1, 45), st.booleans())
def test_first_visible(row, window, packed):
    length, cuts = row if packed else (row[0], [0, row[0]])
    expected = [
        max(*(cut for cut in cuts if cut <= t), t + 1 - (window or t + 1)) if t < cuts[-1] else t + 1
        for t in range(length)
    ]
    first = first_visible(length, window, boundaries(*cuts) if packed else None, DEVICE)
    assert first.dtype == torch.int32
    assert first.tolist() == expected == sorted(expected)


@given(packed_rows(), st.integers(1, 9))
def test_chunk_layout_gives_each_token_one_slot_in_a_chunk_of_its_document(row, size):
    length, cuts = row
    token, slot, document, opens, last_chunk = (
        x.tolist() for x in chunk_layout(length, boundaries(*cuts), size)
    )
    assert [t for t in token if t != length] == list(range(cuts[-1]))
    assert [token[s] for s in slot[: cuts[-1]]] == list(range(cuts[-1]))
    assert slot[cuts[-1] :] == [len(token)] * (length - cuts[-1])
    assert [d for d, first in zip(document, opens, strict=True) if first] == list(range(len(cuts) - 1))
    for t in range(cuts[-1]):
        chunk = slot[t] // size
        assert cuts[document[chunk]] <= t < cuts[document[chunk] + 1]
        assert chunk <= last_chunk[document[chunk]]
