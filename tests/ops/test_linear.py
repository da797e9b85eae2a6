"""KDA, Gated DeltaNet 2, GLA and Mamba2: the other files' laws, and what only these forms can get wrong."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch

from benchmarks.decode.driving import CachedOp
from seqmix import ops
from seqmix.ops.kernels import configs
from seqmix.testing.accuracy import (
    CHANNEL_GATED,
    FAMILIES,
    differentiate,
    exact_results,
    make_inputs,
    relative_error,
)
from tests.kernels.compiler import GPUS
from tests.ops import (
    test_extremes,
    test_isolation,
    test_laws,
    test_packing,
    test_pytorch,
    test_recurrence,
    test_replay,
)
from tests.ops.cases import BOTH, DELTA, DEVICE, HALF, boundaries, cases, interpreted_only_if, packing, tokens

FORMS = KDA, GDN2, GLA, MAMBA2 = *CHANNEL_GATED, "mamba2"
CHUNKED = ("torch", "triton")

pytestmark = pytest.mark.usefixtures("nan_buffers")


def each_form(*quick, slow=(), op=FORMS, backend=CHUNKED, **choices):
    """The interpreter has time for the forms in ``quick``, and under ``-m slow`` for those in ``slow``.

    A GPU runs them all.
    """
    params = cases(op, backend, **choices)
    params = [x for x in params for case in x.values if not case.interpreted or case.op in (*quick, *slow)]
    return pytest.mark.parametrize("case", interpreted_only_if(lambda case: case.op in quick, params))


def laws(*tests):
    return pytest.mark.parametrize("law", tests, ids=lambda law: getattr(law, "func", law).__name__[5:])


@each_form(backend="torch", dtype=torch.float64, bounded=BOTH)
def test_drawn_calls(case):
    test_recurrence.test_drawn_head_sizes_in_float64(case)


@pytest.mark.gpu
@each_form(*FORMS, backend="triton", dtype=(torch.float32, HALF), bounded=BOTH)
def test_drawn_calls_on_the_kernels(case):
    test_recurrence.test_drawn_calls(case)


@each_form(slow=[KDA])
@laws(
    test_laws.test_the_future_does_not_reach_the_past,
    partial(test_laws.test_split_equals_whole, cut=37),
    test_laws.test_grouped_heads_equal_repeated_heads,
    test_laws.test_a_zero_gate_gives_the_ungated_op,
    test_isolation.test_a_nan_stays_in_its_row,
    test_extremes.test_steady_strong_decay,
    test_extremes.test_normalisation_of_long_and_zero_vectors,
    partial(test_recurrence.test_lengths, length=0),
    partial(test_recurrence.test_lengths, length=1),
    partial(test_pytorch.test_strided_inputs_and_broadcast_gradients, view=test_pytorch.as_slice),
    partial(test_pytorch.test_a_loss_on_one_result_only, result="state"),
)
def test_laws_of_rows(case, law):
    law(case)


@each_form(slow=[GLA], bounded=True)
@laws(
    test_laws.test_packed_equals_separate,
    partial(test_isolation.test_a_bad_number_stays_in_its_document, value=math.nan),
    partial(test_packing.test_empty_documents_pass_their_state_through, cuts=(0, 0, 5, 5, 9)),
    partial(test_packing.test_padding_is_zero_and_may_hold_nan, cuts=(0, 50, 100)),
    test_isolation.test_a_packed_call_without_states_is_the_recurrence,
)
def test_laws_of_documents(case, law):
    law(case)


@each_form(slow=[KDA], op=(KDA, GLA), backend="triton", bounded=True)
@laws(
    test_pytorch.test_custom_ops_pass_opcheck,
    test_pytorch.test_one_dynamic_graph_serves_every_length,
    test_replay.test_a_plan_follows_new_values_and_boundaries,
)
def test_laws_of_the_custom_op(case, law):
    law(case)


@each_form(*FORMS, dtype=HALF, sizes=[(70, 20)], bounded=True)
def test_every_option_at_once_beside_a_document_of_nan(case):
    inputs = case.inputs(90, "random", groups=2, states=3, mixed_gates=True, halve_beta=True)
    options = {"cu_seqlens": boundaries(0, 5, 5, 80), "normalize_qk": True}
    expected = case.check(inputs, "random", halve_beta=True, **options)
    for x in (*tokens(inputs, 0, 5).values(), *tokens(inputs, 80).values()):
        x.fill_(math.nan)
    assert torch.equal(case.forward(inputs, **options)["out"][:, 5:], expected["out"][:, 5:])


@each_form(*CHANNEL_GATED, op=CHANNEL_GATED)
def test_weak_steep_and_closed_gates_side_by_side(case):
    """A gate of ``-inf`` acts on nothing that survives it, and so gets a gradient of exactly 0."""
    inputs = case.inputs(70, "random", states=1, mixed_gates=True)
    results = case.check(inputs, "random", normalize_qk=True)
    closed = inputs["g"].isinf()
    assert closed.any()
    assert not results["dg"][closed].any()


@each_form(KDA, op=CHANNEL_GATED, dtype=HALF)
def test_a_steep_channel_keeps_its_own_digits(case):
    """The usual measure would let a weak neighbour's gradient hide a steep channel's."""
    inputs = case.inputs(64, "random", mixed_gates=True, halve_beta=True)
    results, upstream = case.run(inputs)
    wide = {name: x.double() for name, x in inputs.items()}
    exact, _ = replace(case, backend="reference").run(wide, upstream)
    for kind in range(4):
        assert relative_error(results["dg"][..., kind::4], exact["dg"][..., kind::4]) < 3e-2


@each_form(KDA, DELTA, op=(KDA, DELTA), dtype=HALF)
@pytest.mark.parametrize("normalize_qk", BOTH)
def test_each_size_of_beta_gets_its_gradient(case, normalize_qk):
    inputs, sizes = case.inputs(60, "random"), [0, 1e-7, 3e-4, 2e-3, 0.5]
    inputs["beta"][:] = torch.tensor(sizes).repeat(12)[:, None]
    inputs["k"] *= 1.2 if not normalize_qk else 30
    results, upstream = case.run(inputs, normalize_qk=normalize_qk)
    wide = {name: x.double() for name, x in inputs.items()}
    exact, _ = replace(case, backend="reference").run(wide, upstream, normalize_qk=normalize_qk)
    for kind in range(len(sizes)):
        assert relative_error(results["dbeta"][:, kind::5], exact["dbeta"][:, kind::5]) < 3e-2


@each_form(GDN2, dtype=HALF)
def test_keys_of_very_different_lengths(case):
    inputs = case.inputs(60, "random", halve_beta=True)
    lengths = 100.0 ** (1 - 2 * (torch.arange(60, device=DEVICE)[:, None] % 2))
    inputs["k"] *= lengths[..., None]
    inputs["k"][:, ::7] = 0
    if case.op == KDA:
        inputs["beta"] /= lengths**2
    if case.op == GDN2:
        inputs["erase"] /= lengths[..., None]
    inputs["v"] /= 64  # So that every exact gradient fits float16.
    case.check(inputs, "random", {"out": inputs["v"].flip(1)}, halve_beta=True)


@each_form(GDN2, op=GDN2, dtype=(torch.float32, HALF), gated=BOTH)
def test_an_erase_term_beside_one_gate_for_a_head(case):
    inputs = case.inputs(40, groups=2, states=1)
    inputs["k"] *= 1 + 3 * case.gated
    if case.gated:
        inputs["g"] = inputs["g"][..., 0]
    case.check(inputs, normalize_qk=case.gated)


@pytest.mark.parametrize(
    "case",
    interpreted_only_if(
        lambda case: case.op == KDA or case.dtype == torch.float32,
        cases(FORMS, "triton", HALF)
        + cases(DELTA, "triton", HALF, [(256, 256)])
        + cases(DELTA, "triton", sizes=[(128, 64)]),
    ),
)
def test_a_lone_long_sequence_is_split(case, monkeypatch):
    if case.interpreted:
        monkeypatch.setattr("seqmix.ops.linear.kernels.split._MIN_CHUNKS", 1)
        monkeypatch.setattr("seqmix.ops.linear.kernels.split._MIN_PARTS", 2)
    length = 140 if case.interpreted else 4100
    inputs = case.inputs(length, "random", states=1, halve_beta=True, rates=(1e-3, 1e-3))
    case.check(inputs, "random", halve_beta=True)


@pytest.mark.parametrize(("states", "output_final_state"), [(0, False), (1, False), (0, True)])
@pytest.mark.parametrize(
    "case",
    interpreted_only_if(
        lambda case: case.sizes == (64, 64),
        cases(DELTA, "triton", HALF, [(64, 64), (128, 64), (128, 128)])
        + cases((KDA, "gla"), "triton", HALF, [(128, 128), (256, 256)]),
    ),
)
def test_a_split_sequence_with_no_state_at_one_end_or_both(case, states, output_final_state, monkeypatch):
    monkeypatch.setattr("seqmix.ops.linear.kernels.split._MIN_CHUNKS", 1)
    monkeypatch.setattr("seqmix.ops.linear.kernels.split._MIN_PARTS", 2)
    inputs = case.inputs(192, "random", states=states, halve_beta=True, rates=(1e-3, 1e-3))
    case.check(inputs, "random", halve_beta=True, output_final_state=output_final_state)


@each_form(
    slow=[GDN2], backend="triton", dtype=(torch.float32, HALF), sizes=[(256, 64), (256, 256)], bounded=True
)
def test_the_shorter_chunks_of_small_gpus(case, monkeypatch):
    monkeypatch.setattr(configs, "gpu_of", lambda device: GPUS[89])
    case.check(case.inputs(40, "random", mixed_gates=True), "random", **packing(case, 0, 3, 38))


@pytest.mark.parametrize("backend", ["reference", "torch"])
@pytest.mark.parametrize("op", ["delta_rule", KDA])
def test_the_delta_rule_is_a_case_of_linear_attention(op, backend):
    def general(x):
        beta = x["beta"][..., None]
        arguments = {"g": x["g"], "erase": beta * x["k"], "backend": backend}
        return {"out": ops.linear_attention(x["q"], x["k"], beta * x["v"], **arguments)[0]}

    inputs = make_inputs(op, length=40, key_size=8, gated=True, dtype=torch.float64)
    expected, upstream = differentiate(lambda x: {"out": ops.delta_rule(**x, backend=backend)[0]}, inputs)
    torch.testing.assert_close(differentiate(general, inputs, upstream)[0], expected)


def test_the_reference_is_the_definition():
    x = make_inputs(GDN2, length=6, key_size=4, value_size=3, gated=True, rates=(1, 1), dtype=torch.float64)
    state, expected = torch.zeros(4, 3).double(), []
    for q, k, v, g, erase in zip(*(x[name][0, :, 0] for name in ("q", "k", "v", "g", "erase")), strict=True):
        state = (torch.eye(4) - k.outer(erase)) @ g.exp().diag() @ state + k.outer(v)
        expected.append(state.T @ q / 2)
    torch.testing.assert_close(
        ops.linear_attention(**x, backend="reference")[0][0, :, 0], torch.stack(expected)
    )


@each_form(*FORMS, sizes=[(17, 5)])
def test_steps_continue_a_prefill_and_roll_back(case):
    inputs = case.inputs(26, "random", groups=2, mixed_gates=True)
    other = case.inputs(2, groups=2, seed=1)
    cached = CachedOp(case.op, 1, max_rollback=2)
    step = partial(cached, backend=case.backend, normalize_qk=True)
    cached(tokens(inputs, 0, 22), backend="torch", normalize_qk=True)
    out = [step(tokens(inputs, 22, 23))]
    step(other)
    cached.cache.rollback(2)
    out.append(step(tokens(inputs, 23)))
    whole = replace(case, backend="reference").forward(inputs, normalize_qk=True)
    case.assert_close({"out": torch.cat(out, 1)}, tokens(whole, 22))


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("g", (1, 5, 1, 7), r"g must have shape \[B=1, T=5, HV=1, K=8\]"),
        ("g", (1, 5), r"g must have shape \[B=1, T=5, HV=1\]"),
        ("erase", (1, 5, 1), r"erase must have shape \[B=1, T=5, HV=1, K=8\]"),
    ],
)
def test_a_wrong_shape_is_named(name, shape, message):
    with pytest.raises(ValueError, match=message):
        ops.linear_attention(**make_inputs(GDN2, length=5, key_size=8) | {name: torch.zeros(shape)})


@pytest.mark.gpu
@each_form(*FORMS, backend="triton", dtype=torch.bfloat16, sizes=[(64, 64), (128, 128)])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("halve_beta", BOTH, ids=["listed", "halved"])
def test_budgets(case, family, halve_beta):
    """A head with weak gates, one with steep gates, and one with every kind."""
    options = {"heads": 3, "rates": (1e-4, 1e4), "halve_beta": halve_beta}
    inputs = case.inputs(2048, family, **options)
    inputs["g"][:, :, 2] = case.inputs(2048, family, mixed_gates=True, **options)["g"][:, :, 0]
    results, upstream = case.run(inputs)
    exact = exact_results(case.op, inputs, upstream, judge="torch")
    case.assert_close(results, exact, upstream, family, halve_beta=halve_beta)


@pytest.mark.gpu
@each_form(GDN2, op=GDN2, backend="triton", dtype=torch.bfloat16)
def test_a_heads_one_gate_keeps_its_budget_beside_an_erase_term(case):
    """The channels' gradients nearly cancel in their sum."""
    inputs = case.inputs(1024, "vocab", rates=(1e-4, 1e-4), halve_beta=True)
    case.check(inputs | {"g": inputs["g"][..., 0]}, "vocab", halve_beta=True)


@pytest.mark.gpu
@each_form(*FORMS, backend="triton", dtype=torch.bfloat16)
@laws(
    test_laws.test_kernels_repeat_bit_for_bit,
    partial(test_extremes.test_error_does_not_depend_on_magnitude, values=1e6, gradients=1e-8),
)
def test_laws_in_bfloat16(case, law):
    law(case)
