"""The delta rule's backward with the state on chip, which serves 16-bit input on Hopper."""

import gc
import math
import weakref
from functools import partial

import pytest
import torch

from seqmix import ops
from seqmix.ops.kernels import configs
from seqmix.ops.linear.kernels import scans
from seqmix.ops.linear.kernels.configs import SEGMENT
from seqmix.testing.accuracy import exact_results
from tests.ops import test_extremes, test_isolation, test_laws, test_pytorch, test_replay
from tests.ops.cases import BOTH, DELTA, DEVICE, HALF, boundaries, cases, interpreted_only_if, tokens

SPAN = 64 * SEGMENT
STATELESS = {"output_final_state": False}

pytestmark = [
    pytest.mark.usefixtures("nan_buffers"),
    pytest.mark.skipif(not configs.gpu_of(DEVICE).is_hopper, reason="other GPUs go by chunks"),
]


def each_case(quick=lambda case: True, op=DELTA, **choices):
    return pytest.mark.parametrize("case", interpreted_only_if(quick, cases(op, "triton", HALF, **choices)))


@each_case(lambda case: case.op == DELTA and case.gated, op=(DELTA, "mamba2"), gated=BOTH)
def test_a_later_segment_starts_from_its_saved_state(case):
    """With few keys and weak gates, the state is a small difference of all that was written."""
    inputs = case.inputs(SPAN + 70, "vocab", states=1, halve_beta=True, rates=(1e-4, 1e-4))
    case.check(inputs, "vocab", halve_beta=True, **STATELESS)


@each_case(lambda case: False, bounded=True)
@pytest.mark.parametrize("output_final_state", BOTH)
def test_each_document_has_its_own_segments(case, output_final_state):
    cuts = 0, 0, SPAN + 1, SPAN + 4, SPAN + 4, 2 * SPAN + 70
    inputs = case.inputs(cuts[-1] + 80, "random", states=5, halve_beta=True, rates=(1e-4, 1e-4))
    options = {"cu_seqlens": boundaries(*cuts), "output_final_state": output_final_state}
    case.check(inputs, "random", halve_beta=True, **options)


@each_case(
    lambda case: case.sizes == (128, 128), sizes=[(64, 128), (128, 64), (128, 128), (256, 100)], bounded=True
)
def test_the_states_gradient_in_the_room_of_dq_and_dk_stays_in_its_document(case):
    inputs = case.inputs(150, "random", states=3, groups=2, halve_beta=True)
    options = {"cu_seqlens": boundaries(0, 5, 135, 140), "normalize_qk": True, **STATELESS}
    expected = case.check(inputs, "random", halve_beta=True, **options)
    for x in (*tokens(inputs, 0, 5).values(), *tokens(inputs, 135).values()):
        x.fill_(math.nan)
    results, _ = case.run(inputs, **options)
    for name, x in tokens(expected, 5, 135).items():
        assert torch.equal(results[name][:, 5:135], x), name


@each_case(
    lambda case: case.op == DELTA and case.gated and case.sizes == (64, 128),
    op=(DELTA, "mamba2"),
    sizes=[(64, 128), (128, 128)],
    gated=BOTH,
    bounded=True,
)
@pytest.mark.parametrize("states", [0, 2])
def test_only_a_gpu_with_room_to_spare_scans_in_narrow_tiles(case, states, monkeypatch):
    length, gpu, tiles = 70 if case.interpreted else 2 * SPAN + 70, configs.gpu_of(DEVICE), []
    inputs = case.inputs(length, "random", states=states, halve_beta=True)
    options = {"cu_seqlens": boundaries(0, 3, length), "output_final_state": bool(states)}
    launch = scans.launch
    monkeypatch.setattr(scans, "launch", lambda *a, **k: tiles.append(k["TILE"]) or launch(*a, **k))
    case.check(inputs, "random", halve_beta=True, **options)
    monkeypatch.setattr(configs, "gpu_of", lambda device: gpu._replace(multiprocessors=2))
    case.check(inputs, "random", halve_beta=True, **options)
    assert tiles == [64, 64, 128, 128]


@each_case()
@pytest.mark.parametrize(
    "law",
    [
        test_laws.test_the_future_does_not_reach_the_past,
        test_extremes.test_each_head_gets_its_own_gate_gradient,
        partial(test_extremes.test_huge_gates_cost_their_neighbours_nothing, huge=-math.inf),
        test_isolation.test_a_nan_stays_in_its_row,
    ],
    ids=["causal", "steep", "closed", "nan"],
)
def test_laws_that_other_files_take_in_float32(case, law):
    law(case)


@each_case(lambda case: False, bounded=True)
@pytest.mark.parametrize(
    "law",
    [
        test_pytorch.test_one_dynamic_graph_serves_every_length,
        test_replay.test_a_plan_follows_new_values_and_boundaries,
    ],
    ids=["dynamic", "plan"],
)
def test_laws_of_the_custom_op(case, law):
    law(case)


@each_case()
def test_a_beta_of_zero_writes_exactly_nothing_and_has_a_gradient(case):
    inputs = case.inputs(70, "random")
    inputs["beta"].zero_()
    results, upstream = case.run(inputs)
    assert not any(results[name].any() for name in ("out", "state", "dv"))
    case.assert_close({"dbeta": results["dbeta"]}, exact_results(case.op, inputs, upstream), upstream)


@each_case()
def test_training_keeps_no_values_and_gives_the_bits_of_inference(case):
    inputs = case.inputs(70)
    expected, leaf = case.forward(inputs)["out"], inputs.pop("v").requires_grad_()
    v = leaf.clone()
    out, _ = ops.delta_rule(**inputs, v=v, backend="triton")
    values = weakref.ref(v.untyped_storage())
    del v
    gc.collect()  # The interpreter leaves cycles.
    assert values() is None
    assert torch.equal(out, expected)


@each_case()
def test_autograd_takes_the_gradients_of_q_and_k_for_separate_tensors(case):
    results, _ = case.run(case.inputs(8))
    weight = torch.ones((), device=DEVICE, requires_grad=True)
    loss = (weight * results["dk"]).sum()
    results["dq"].zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, weight)[0].to(HALF), results["dk"].sum())


@pytest.mark.gpu
@each_case(sizes=[(128, 128)])
def test_32768_tokens_train_in_870_mib(case):
    inputs = case.inputs(4096, "random", batch=8, heads=16)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    case.run(inputs, {"out": inputs["v"]}, **STATELESS)
    assert torch.cuda.max_memory_allocated() - held < 870 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("case", cases(DELTA, "triton", (torch.bfloat16, torch.float16), bounded=True))
@pytest.mark.parametrize("seed", [1, 2, 65])
def test_short_documents_of_nearly_parallel_keys_keep_the_gates_gradient(case, seed):
    """float16 goes by chunks."""
    inputs = case.inputs(48, "aligned", heads=2, groups=2, rates=(1e-3, 1e-2), seed=seed)
    case.check(inputs, "aligned", cu_seqlens=boundaries(0, 4, 9, 37, 38, 46), normalize_qk=True)
