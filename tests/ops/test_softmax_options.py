"""Sinks, the soft cap and the returned lse, in training and on a cache."""

import math

import pytest
import torch

from seqmix import ops
from seqmix.ops.attn.state import cached_attention, cached_path_attention
from seqmix.ops.state import DecodeMetadata, NamedStates
from seqmix.testing.accuracy import call, errors, make_inputs, over_budget
from tests.ops.cases import (
    ATTENTION,
    BOTH,
    DEVICE,
    HALF,
    PATH,
    SOFTMAX,
    boundaries,
    cases,
    each_case,
    packing,
)

CHUNKED = ("torch", "triton")
EVERYTHING = {"softcap": 2.0, "return_lse": True}


def with_sinks(inputs):
    return inputs | {"sinks": torch.linspace(3, -1, inputs["q"].shape[2]).to(inputs["q"]).float()}


def test_the_reference_is_the_definition():
    inputs = with_sinks(make_inputs(ATTENTION, length=9, heads=2, gated=True, dtype=torch.float64))
    out, lse = ops.attention(**inputs, scale=0.3, **EVERYTHING, backend="reference")

    total = inputs["g"].cumsum(1).mT
    logits = 2 * torch.tanh(0.3 * torch.einsum("bihk,bjhk->bhij", inputs["q"], inputs["k"]) / 2)
    weights = (logits + total[..., None] - total[..., None, :]).exp().tril()
    denominator = weights.sum(-1) + inputs["sinks"].double().exp()[:, None]
    torch.testing.assert_close(lse, denominator.log().mT)
    torch.testing.assert_close(
        out, torch.einsum("bhij,bjhv->bihv", weights / denominator[..., None], inputs["v"])
    )


@pytest.mark.usefixtures("nan_buffers")
@pytest.mark.parametrize(
    "case",
    cases(SOFTMAX, "torch", gated=BOTH, bounded=BOTH)
    + cases(PATH, "triton", HALF, bounded=True)
    + cases(ATTENTION, "triton", gated=False),
)
def test_all_three_with_every_gradient(case):
    case.check(with_sinks(case.inputs(130, groups=2)), **EVERYTHING, **packing(case, 0, 7, 7, 125))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", cases(SOFTMAX, "triton", (torch.bfloat16, torch.float16), [(128, 128)], gated=False)
)
@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_the_budgets_hold_on_long_rows(case, softcap):
    inputs = with_sinks(case.inputs(2048, heads=2, groups=2))
    case.check(inputs | {"q": 4 * inputs["q"]}, softcap=softcap, return_lse=True)


@each_case(op=ATTENTION, backend=CHUNKED, dtype=HALF, gated=False)
@pytest.mark.parametrize(("of_out", "of_lse"), [(0, 0.1), (2**-14, 100)])
def test_the_lse_may_have_a_gradient_of_any_size(case, of_out, of_lse):
    inputs = case.inputs(70)
    inputs["v"] *= 2**-3 if of_out else 2**13
    upstream = {"out": of_out * inputs["v"], "lse": of_lse * inputs["q"][..., 0].float()}
    if not of_out:
        del upstream["out"]
    case.check(inputs, upstream=upstream, return_lse=True)


@each_case(op=ATTENTION, backend=CHUNKED, gated=False)
def test_a_sink_of_minus_infinity_and_a_far_cap_change_nothing(case):
    inputs = case.inputs(70)
    expected, upstream = case.run(inputs)
    results, _ = case.run(
        inputs | {"sinks": torch.full((1,), -math.inf, device=DEVICE)}, upstream, softcap=1e6
    )
    assert results.pop("dsinks") == 0
    case.assert_close(results, expected, upstream)


@each_case(op=ATTENTION, backend=CHUNKED, bounded=True)
def test_a_nan_in_the_lse_or_its_gradient_stays_in_its_document(case):
    inputs = case.inputs(30)
    upstream = {"lse": torch.ones_like(inputs["g"])}
    inputs["k"][:, 3] = upstream["lse"][:, 25] = math.nan
    results, _ = case.run(inputs, upstream, return_lse=True, cu_seqlens=boundaries(0, 10, 20, 30))
    assert results["lse"][:, 3:10].isnan().all() and results["dq"][:, 25].isnan().all()
    assert all(x[:, 10:20].isfinite().all() for x in results.values())


@each_case(op=SOFTMAX, backend=CHUNKED, dtype=HALF)
def test_a_cache_gives_the_same(case):
    """A prompt, a step, a chunk after frozen keys, and a draft."""
    inputs, states = with_sinks(case.inputs(93, groups=2)), NamedStates()
    cached, pieces = cached_path_attention if case.op == PATH else cached_attention, []
    for start, end in [(0, 70), (70, 71), (71, 91), (91, 93)]:
        before = torch.full((1, 2), start, dtype=torch.int32, device=DEVICE)
        decode = DecodeMetadata(before, end - start, None, 0, 128, states)
        tokens = {name: x if name == "sinks" else x[:, start:end] for name, x in inputs.items()}
        pieces.append(cached(decode, **tokens, **EVERYTHING, backend=case.backend))
    results = {
        name: torch.cat(part, 1) for name, part in zip(("out", "lse"), zip(*pieces, strict=True), strict=True)
    }
    exact = call(case.op, {name: x.double() for name, x in inputs.items()}, **EVERYTHING, backend="reference")
    assert not over_budget(errors(results, exact, {}), case.op, "subspace", case.dtype)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softcap": 0}, "softcap must be None or from"),
        ({"softcap": "30"}, "softcap must be a number"),
        ({"sinks": torch.zeros(3)}, r"sinks must have shape \[HQ=1\]"),
        ({"return_lse": 1}, "return_lse must be True or False"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ops.attention(**make_inputs(ATTENTION, length=3), **options)
