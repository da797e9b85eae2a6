"""Identities that follow from the definitions, checked without the recurrence."""

import math
import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from seqmix.testing.accuracy import differentiate
from tests.ops.cases import (
    BOTH,
    DELTA,
    DEVICE,
    HALF,
    LINEAR,
    PATH,
    SOFTMAX,
    assert_identical,
    assert_zero,
    boundaries,
    cases,
    each_case,
    packing,
    tokens,
)


@each_case()
def test_the_future_does_not_reach_the_past(case):
    inputs, other = case.inputs(100), case.inputs(100, seed=1)
    changed = {name: torch.cat([x[:, :70], other[name][:, 70:]], dim=1) for name, x in inputs.items()}
    dout = torch.ones_like(inputs["v"])
    dout[:, 70:] = 0
    results, _ = case.run(inputs, {"out": dout})
    case.assert_close(tokens(case.forward(changed), 0, 70), tokens(results, 0, 70))
    del results["out"]
    assert_zero(tokens(results, 70))


@each_case(op=DELTA, gated=BOTH)
@pytest.mark.parametrize("cut", [0, 37, 64])
def test_split_equals_whole(case, cut):
    def in_two_calls(inputs):
        head = case.forward(inputs | tokens(inputs, 0, cut))
        rest = case.forward(tokens(inputs, cut) | {"initial_state": head["state"]})
        return {"out": torch.cat([head["out"], rest["out"]], dim=1), "state": rest["state"]}

    inputs = case.inputs(100, states=1)
    whole, upstream = case.run(inputs)
    case.assert_close(differentiate(in_two_calls, inputs, upstream)[0], whole, upstream)


@each_case(op=PATH, bounded=True)
def test_split_equals_whole_given_the_window_of_context(case):
    inputs = case.inputs(150)
    whole = case.forward(inputs, window=20)
    rest = case.forward(tokens(inputs, 100 - 19), window=20)
    case.assert_close(tokens(rest, 19), tokens(whole, 100))


@each_case(bounded=True, gated=BOTH)
def test_packed_equals_separate(case):
    cuts = [0, 3, 75, 75, 128]

    def separately(inputs):
        parts = []
        for i, (start, end) in enumerate(pairwise(cuts)):
            state = {"initial_state": inputs["initial_state"][i : i + 1]} if case.op in LINEAR else {}
            parts.append(case.forward(tokens(inputs, start, end) | state))
        return {name: torch.cat([part[name] for part in parts], int(name == "out")) for name in parts[0]}

    inputs = case.inputs(128, states=4)
    packed, upstream = case.run(inputs, cu_seqlens=boundaries(*cuts))
    case.assert_close(packed, differentiate(separately, inputs, upstream)[0], upstream)


@each_case()
def test_grouped_heads_equal_repeated_heads(case):
    shared = ("k", "v", "w", "beta") if case.op in SOFTMAX else ("q", "k")
    inputs = case.inputs(20, heads=2, groups=2)
    repeated = inputs | {name: inputs[name].repeat_interleave(2, dim=2) for name in inputs.keys() & shared}
    case.assert_close(case.forward(inputs), case.forward(repeated))


@each_case(op=SOFTMAX, gated=BOTH)
def test_without_reflections_it_is_plain_attention(case):
    """With a gate that is FoX, whose bias comes after the scale."""
    inputs = case.inputs(150)
    still = {"w": inputs.pop("w"), "beta": torch.zeros_like(inputs.pop("beta"))} if case.op == PATH else {}

    def attention(inputs):
        q, k, v = (inputs[name].transpose(1, 2).double() for name in "qkv")
        bias = torch.full((150, 150), -math.inf, dtype=torch.float64, device=DEVICE).triu(1)
        if case.gated:
            total = inputs["g"].double().cumsum(1).transpose(1, 2)
            bias = bias + total[..., :, None] - total[..., None, :]
        return {"out": F.scaled_dot_product_attention(q, k, v, attn_mask=bias).transpose(1, 2)}

    results, upstream = differentiate(lambda leaves: case.forward(leaves | still), inputs)
    case.assert_close(results, differentiate(attention, inputs, upstream)[0], upstream)


@each_case(op=DELTA)
def test_beta_zero_only_decays_the_state(case):
    inputs = case.inputs(70, states=1)
    inputs["beta"].zero_()
    kept = inputs["g"].cumsum(1).exp()[..., None]
    out = kept * torch.einsum("bthk,bhkv->bthv", inputs["q"], inputs["initial_state"])
    expected = {"out": out, "state": kept[:, -1, ..., None] * inputs["initial_state"]}
    case.assert_close(case.forward(inputs, scale=1), expected)


@each_case()
def test_a_zero_gate_gives_the_ungated_op(case):
    inputs = case.inputs(100, states=1)
    g = torch.zeros_like(inputs.pop("g"))
    gated = case.check(inputs | {"g": g})
    ungated, upstream = case.run(inputs)
    case.assert_close(ungated, gated, upstream)


@each_case(op=PATH, gated=False)
def test_reflections_track_swaps(case):
    """A query attends to the start mark exactly when the swaps so far compose to the identity."""
    rng = random.Random(0)
    there = [rng.sample(range(5), 2) for _ in range(70)]
    swaps = [[0, 1], [0, 1], *there, *reversed(there), [2, 4]]
    inputs = {name: torch.zeros_like(x) for name, x in case.inputs(1 + len(swaps)).items()}
    inputs["q"][..., :6] = len(swaps) * torch.tensor([1, 2, 3, 4, 5, 54.5])
    inputs["k"][0, 0, 0, :6] = torch.tensor([1, 2, 3, 4, 5, -1])
    inputs["v"][0, 0] = 1
    inputs["beta"][0, 1:] = 2
    items, is_identity = list(range(5)), [True]
    for t, (x, y) in enumerate(swaps, start=1):
        inputs["w"][0, t, 0, x], inputs["w"][0, t, 0, y] = 0.5**0.5, -(0.5**0.5)
        items[x], items[y] = items[y], items[x]
        is_identity.append(items == sorted(items))

    weight_on_start = case.forward(inputs, scale=1)["out"][0, :, 0, 0]
    assert is_identity[-2:] == [True, False]
    torch.testing.assert_close(weight_on_start.cpu(), torch.tensor(is_identity).float())


@pytest.mark.parametrize("case", cases(backend="triton") + cases(backend="triton", dtype=HALF, bounded=True))
def test_kernels_repeat_bit_for_bit(case):
    length, heads = (70, 1) if case.interpreted else (1500, 4)
    inputs = case.inputs(length, heads=heads, groups=2)
    options = packing(case, 0, 5, length - 1)
    assert_identical(case.run(inputs, **options)[0], case.run(inputs, **options)[0])
