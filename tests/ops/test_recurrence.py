"""Every backend gives the float64 recurrence: outputs, states and all gradients."""

import zlib
from dataclasses import replace
from itertools import product

import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from seqmix.testing.accuracy import FAMILIES, OPS, relative_error
from tests.ops.cases import (
    ATTENTION,
    BOTH,
    DELTA,
    HALF,
    LINEAR,
    PATH,
    REFLECTING,
    SOFTMAX,
    boundaries,
    cases,
    each_case,
    interpreted_only_if,
    packing,
)

pytestmark = pytest.mark.usefixtures("nan_buffers")


@st.composite
def calls(draw, case):
    """The keyword arguments of ``case.inputs``, and the op's options."""
    # The 16-bit budgets are averages over many tokens: a handful can miss them by chance.
    shortest = 40 if case.dtype.itemsize == 2 else 0
    longest, most = (140, 1) if case.interpreted else (300, 2)
    length = draw(st.integers(shortest, longest) | st.sampled_from([63, 64, 65, 127, 128, 129]))
    shape = {
        "length": length,
        "family": draw(st.sampled_from(FAMILIES)),
        "batch": draw(st.integers(1, most)),
        "heads": draw(st.integers(1, most)),
        "groups": draw(st.integers(1, most + 1)),
        "rates": draw(st.sampled_from([(1e-3, 1e-2), (1e-4, 1.0), (0.3, 0.03)])),
        "seed": draw(st.integers(0, 2**16)),
    }
    options = {"scale": draw(st.sampled_from([None, 0.05]))}
    kinds = ["packed", "window", "both"] if case.op in SOFTMAX else ["packed"]
    kind = draw(st.sampled_from(kinds)) if case.bounded else "dense"
    sequences = shape["batch"]
    if kind in ("packed", "both"):
        end = draw(st.just(length) | st.integers(shortest, length))
        cuts = sorted(draw(st.lists(st.integers(0, end), max_size=2 * most)))
        dtype = draw(st.sampled_from([torch.int32, torch.int64]))
        options["cu_seqlens"] = boundaries(0, *cuts, end, dtype=dtype)
        shape["batch"], sequences = 1, len(cuts) + 1
    if kind in ("window", "both"):
        options["window"] = draw(st.integers(1, length + 2))
    if case.op in LINEAR:
        shape["states"] = sequences * draw(st.booleans())
        options["normalize_qk"] = draw(st.booleans())
    return shape, options


def check_drawn_calls(case, sizes):
    examples = settings().max_examples // (4 if case.interpreted else 1)

    @seed(zlib.crc32(str(case).encode()))
    @settings(max_examples=examples)
    @given(st.data())
    def check(data):
        sized = replace(case, sizes=data.draw(sizes))
        shape, options = data.draw(calls(sized))
        sized.check(sized.inputs(**shape), shape["family"], **options)

    check()


@pytest.mark.parametrize(
    "case",
    interpreted_only_if(
        lambda case: case.gated == case.bounded, cases(gated=BOTH, bounded=BOTH, backend=("torch", "triton"))
    )
    + interpreted_only_if(
        lambda case: case.gated and case.bounded,
        cases(gated=BOTH, bounded=BOTH, backend="triton", dtype=HALF),
    )
    + cases(op=ATTENTION, bounded=True, backend="triton", dtype=torch.float16, sizes=[(32, 64)])
    + cases(bounded=True, backend=("reference", "torch"), dtype=torch.bfloat16),
)
def test_drawn_calls(case):
    check_drawn_calls(case, st.just(case.sizes))


@each_case(backend="torch", dtype=torch.float64, gated=BOTH, bounded=BOTH)
def test_drawn_head_sizes_in_float64(case):
    check_drawn_calls(case, st.tuples(st.integers(2, 40), st.integers(1, 40)))


@each_case()
@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 75, 192, 1100])
def test_lengths(case, length):
    case.check(case.inputs(length, rates=(1e-3, 1e-3), states=1))


@each_case(op=REFLECTING, backend=("torch", "triton"), gated=False)
@pytest.mark.parametrize("family", FAMILIES)
def test_families_at_long_range(case, family):
    case.check(case.inputs(270, family), family)


@pytest.mark.parametrize(
    "case",
    cases(sizes=[(32, 64), (64, 32), (8, 8), (33, 17)])
    + cases(sizes=[(96, 192)], op=DELTA)
    + cases(sizes=[(96, 192)], op=ATTENTION, backend="torch")
    + cases(sizes=[(96, 192)], op=PATH, backend=("reference", "torch"))
    + cases(sizes=[(96, 128)], op=PATH, backend="triton")
    + cases(sizes=[(33, 17), (128, 128)], dtype=HALF, bounded=True, backend="triton")
    + cases(sizes=[(256, 256)], dtype=HALF, op=(DELTA, ATTENTION), backend="triton")
    + cases(sizes=[(128, 256)], dtype=HALF, op=ATTENTION, backend="triton", gated=False)
    + cases(sizes=[(32, 32)], dtype=HALF, backend="triton")
    + cases(dtype=torch.float16),
)
def test_head_sizes_and_dtypes(case):
    case.check(case.inputs(135, "random", states=1), "random", **packing(case, 0, 133))


@each_case(op=PATH, backend="triton", dtype=HALF, sizes=[(200, 64)])
def test_products_that_are_taken_in_slices(case):
    case.check(case.inputs(330, "reflect"), "reflect")


@pytest.mark.parametrize(
    "case",
    interpreted_only_if(
        lambda case: case.sizes == (64, 128),
        cases(op=DELTA, backend="triton", dtype=HALF, sizes=list(product((64, 128), (64, 128, 256)))),
    ),
)
def test_a_split_sequence_at_each_pair_of_head_sizes(case, monkeypatch):
    monkeypatch.setattr("seqmix.ops.linear.kernels.split._MIN_PARTS", 2)
    case.check(case.inputs(1030, "random", states=1, halve_beta=True), "random", halve_beta=True)


@each_case(op=OPS, bounded=BOTH)
def test_batches_and_grouped_heads(case):
    inputs = case.inputs(70, batch=1 if case.bounded else 2, heads=2, groups=2, states=2)
    case.check(inputs, **packing(case, 0, 3, 70))


@each_case(op=PATH, bounded=True)
@pytest.mark.parametrize("window", [1, 2, 64, 65, 130, 10**12])
def test_windows(case, window):
    case.check(case.inputs(200), window=window)


@each_case(op=PATH, backend="torch", dtype=torch.float64, sizes=[(8, 8)], bounded=True)
@pytest.mark.parametrize("window", [None, 200, 300])
def test_windows_and_groups_across_query_tiles(case, window):
    case.check(case.inputs(700, groups=2, rates=(1e-3, 1e-2)), window=window, **packing(case, 0, 40, 690))


@each_case()
def test_narrow_beta_w_and_g(case):
    inputs = case.inputs(70, halve_beta=True)
    narrow = {name: inputs[name].to(HALF) for name in ("w", "beta", "g") if name in inputs}
    results, upstream = case.run(inputs | narrow)
    widened, _ = case.run(inputs | {name: x.float() for name, x in narrow.items()}, upstream)
    for name in narrow:
        gradient = results.pop(f"d{name}")
        assert gradient.dtype == HALF
        assert relative_error(gradient, widened[f"d{name}"]) <= torch.finfo(HALF).eps
    case.assert_close(results, widened, upstream)
