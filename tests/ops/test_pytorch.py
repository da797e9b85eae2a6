"""The ops work with the rest of PyTorch: views, partial losses, autocast, checkpointing and compilation."""

import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions
from seqmix.testing.accuracy import OPS, call, differentiate, make_inputs
from tests.ops.cases import (
    ATTENTION,
    BOTH,
    DELTA,
    DEVICE,
    HALF,
    LINEAR,
    PATH,
    SOFTMAX,
    assert_identical,
    cases,
    each_case,
    packing,
)


def as_slice(x):
    """The same values inside a wider tensor of NaN, at an odd offset."""
    wide = x.new_full([n + 3 for n in x.shape], torch.nan if x.is_floating_point() else -1)
    return wide[tuple(slice(1, n + 1) for n in x.shape)].copy_(x)


def as_transpose(x):
    return x.transpose(1, -1).contiguous().transpose(1, -1)


@each_case()
@pytest.mark.parametrize("view", [as_slice, as_transpose])
def test_strided_inputs_and_broadcast_gradients(case, view):
    inputs = case.inputs(20, heads=2, states=1)
    leaves = {name: view(x).requires_grad_() for name, x in inputs.items()}
    results = case.forward(leaves)
    sum(y.sum() for y in results.values()).backward()

    ones = {name: torch.ones_like(y).contiguous() for name, y in results.items()}
    gradients = {f"d{name}": x.grad for name, x in leaves.items()}
    case.assert_close(results | gradients, case.run(inputs, ones)[0], ones)


@each_case(op=SOFTMAX, backend="triton", dtype=HALF)
def test_slices_of_a_fused_projection_are_read_in_place(case):
    inputs = case.inputs(70, batch=2, groups=2)
    expected, upstream = case.run(inputs)
    unused = torch.full_like(inputs["k"], torch.nan)
    fused = torch.cat([unused, inputs["q"], inputs["k"], inputs["v"]], 2).requires_grad_()
    slices = dict(zip("qkv", fused.split([1, 2, 1, 1], 2)[1:], strict=True))
    with torch.profiler.profile(record_shapes=True) as profile:
        out = case.forward(inputs | slices)["out"]
        gradients = torch.autograd.grad(out, list(slices.values()), upstream["out"])
    copied = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    assert not [x for x in slices.values() if list(x.shape) in copied]
    results = {"out": out} | {f"d{name}": dx for name, dx in zip(slices, gradients, strict=True)}
    assert_identical(results, {name: expected[name] for name in results})


@each_case(backend="triton")
def test_a_hook_may_hand_back_saved_tensors_with_other_strides(case):
    inputs = case.inputs(70, heads=2, states=1)
    expected, upstream = case.run(inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: as_slice(x.detach()), lambda x: x):
        assert_identical(case.run(inputs, upstream)[0], expected)


@each_case(op=PATH, backend="triton", dtype=HALF, bounded=BOTH)
def test_keeping_the_tree_changes_no_bit(case):
    inputs, options = case.inputs(260), packing(case, 0, 100, 250)
    expected, upstream = case.run(inputs, recompute=True, **options)
    out = case.forward({name: x.requires_grad_() for name, x in inputs.items()}, recompute=False, **options)[
        "out"
    ]
    for _ in range(2):  # The first backward must leave the tree as it was.
        gradients = torch.autograd.grad(out, list(inputs.values()), upstream["out"], retain_graph=True)
        assert_identical(
            {"out": out} | {f"d{n}": dx for n, dx in zip(inputs, gradients, strict=True)}, expected
        )


@each_case(op=DELTA)
@pytest.mark.parametrize("result", ["out", "state"])
def test_a_loss_on_one_result_only(case, result):
    inputs, other = case.inputs(70, states=1), case.inputs(70, states=2, seed=1)
    case.check(inputs, upstream={result: other["v"] if result == "out" else other["initial_state"][:1]})


@each_case(op=DELTA)
def test_the_final_state_comes_only_on_request_and_in_float32(case):
    inputs = case.inputs(5, states=1)
    assert case.forward(inputs, output_final_state=False).keys() == {"out"}
    inputs["initial_state"] = inputs["initial_state"].to(HALF)
    assert case.forward(inputs)["state"].dtype == torch.float32


@each_case()
@pytest.mark.parametrize("length", [0, 20])
def test_inputs_are_neither_changed_nor_aliased(case, length):
    inputs = case.inputs(length, states=1)
    before = {name: x.clone() for name, x in inputs.items()}
    for result in case.run(inputs)[0].values():
        result.fill_(torch.nan)
    assert_identical(inputs, before)


@pytest.mark.parametrize(
    "case",
    cases(bounded=BOTH) + cases(ATTENTION, "auto", HALF, gated=False) + cases(dtype=HALF, backend="triton"),
)
def test_results_may_be_changed_in_place(case):
    def doubled(leaves):
        return {name: y.mul_(2) for name, y in case.forward(leaves, **options).items()}

    inputs, options = case.inputs(20), packing(case, 0, 7, 18)
    results, upstream = differentiate(doubled, inputs)
    expected, _ = case.run(inputs, upstream, **options)
    case.assert_close(results, {name: 2 * x for name, x in expected.items()}, upstream)


@each_case(backend="triton")
def test_tensors_whose_memory_does_not_hold_their_values(case):
    inputs = case.inputs(5)
    negated = inputs | {"v": torch._neg_view(-inputs["v"])}
    assert_identical(case.forward(negated), case.forward(inputs))
    v = inputs["v"].requires_grad_()
    case.forward(inputs)["out"].sgn().sum().backward()  # The gradient of sgn is a zero tensor with no memory.
    assert not v.grad.any()


@each_case(op=PATH, backend="triton")
def test_a_program_traced_without_gradients_can_be_trained(case):
    inputs = case.inputs(5)
    program = make_fx(lambda tensors: case.forward(tensors))(inputs)
    expected, upstream = case.run(inputs)
    assert_identical(differentiate(program, inputs, upstream)[0], expected)


@each_case()
def test_one_input_alone_may_need_a_gradient(case):
    inputs = case.inputs(20)
    expected, upstream = case.run(inputs)
    results, _ = differentiate(lambda leaves: case.forward(inputs | leaves), {"g": inputs["g"]}, upstream)
    case.assert_close(results, expected, upstream)


@each_case()
def test_an_empty_batch(case):
    case.check(case.inputs(5, batch=0))


@each_case()
@pytest.mark.parametrize("mode", ["autocast", "checkpoint", "inference"])
def test_modes_change_nothing(case, mode):
    def under_autocast(leaves):
        with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
            return case.forward(leaves)

    def checkpointed(leaves):
        return checkpoint(case.forward, leaves, use_reentrant=False)

    inputs = case.inputs(40, states=1)
    expected, upstream = case.run(inputs)
    if mode == "inference":
        with torch.inference_mode():
            results = case.forward(inputs)
    else:
        results, _ = differentiate(under_autocast if mode == "autocast" else checkpointed, inputs, upstream)
    assert results["out"].dtype == torch.float32
    case.assert_close(results, expected, upstream)


@each_case(backend="triton")
def test_selective_checkpointing_sees_one_op_and_can_keep_it(case):
    seen = []

    def keep_ours(context, op, *arguments, **options):
        seen.append(op.namespace)
        return CheckpointPolicy.MUST_SAVE if op.namespace == "seqmix" else CheckpointPolicy.PREFER_RECOMPUTE

    def checkpointed(leaves):
        contexts = create_selective_checkpoint_contexts(keep_ours)
        results = checkpoint(case.forward, leaves, use_reentrant=False, context_fn=lambda: contexts)
        assert seen.count("seqmix") == 1
        return results

    inputs = case.inputs(20)
    expected, upstream = case.run(inputs)
    assert_identical(differentiate(checkpointed, inputs, upstream)[0], expected)


@each_case(backend="triton")
def test_the_kernels_refuse_a_second_derivative(case):
    inputs = {name: x.requires_grad_() for name, x in case.inputs(5).items()}
    (dq,) = torch.autograd.grad(case.forward(inputs)["out"].sum(), inputs["q"], create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dq.sum().backward()


@each_case(backend="triton")
def test_the_kernels_refuse_a_tangent(case):
    def of_values(v):
        return case.forward(inputs | {"v": v})["out"]

    inputs, refusal = case.inputs(5), pytest.raises(NotImplementedError, match="no forward-mode derivative")
    v, expected = inputs["v"], of_values(inputs["v"])
    with refusal:
        torch.func.jvp(of_values, (v,), (v,))
    with forward_ad.dual_level():
        assert torch.equal(of_values(v), expected)
        with refusal:
            of_values(forward_ad.make_dual(v, v.clone()))


@each_case(backend=("torch", "triton"), bounded=BOTH)
def test_compiles_to_one_graph(case):
    torch.compiler.reset()
    inputs, options = case.inputs(50, states=2 if case.bounded else 1), packing(case, 0, 7, 45)
    if case.bounded and case.op != DELTA:
        options["window"] = 20
    compiled = torch.compile(
        lambda leaves: case.forward(leaves, **options), fullgraph=True, backend="aot_eager"
    )
    expected, upstream = case.run(inputs, **options)
    case.assert_close(differentiate(compiled, inputs, upstream)[0], expected, upstream)


@each_case(backend="triton")
def test_one_dynamic_graph_serves_every_length(case):
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        case.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for length in (10, 20, 33, 70):
        inputs = case.inputs(length)
        assert_identical(compiled(inputs), case.forward(inputs))
    assert len(graphs) <= 2


@pytest.mark.parametrize("case", cases(backend="triton", gated=False) + cases(OPS, "triton", bounded=True))
def test_custom_ops_pass_opcheck(case):
    inputs = {name: x.requires_grad_() for name, x in case.inputs(20, states=2 * case.bounded).items()}
    cu_seqlens = packing(case, 0, 7, 18).get("cu_seqlens")
    if case.op not in LINEAR:
        op = torch.ops.seqmix.path_attention
        tensors = AttentionInputs(**inputs, cu_seqlens=cu_seqlens)
        arguments = (*tensors, *AttentionOptions(0.2, 9 if case.bounded else None, prune=False), True)
    else:
        op = torch.ops.seqmix.linear_attention
        tensors = LinearInputs(**inputs, cu_seqlens=cu_seqlens)
        arguments = (*tensors, *LinearOptions(0.2, False, case.bounded), True)
    report = torch.library.opcheck(op, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("op", OPS)
def test_meta_tensors_give_shapes(op):
    inputs = make_inputs(op, length=70, groups=2, key_size=8, value_size=5, gated=True)
    out = call(op, {name: x.to("meta") for name, x in inputs.items()})["out"]
    assert out.is_meta
    assert out.shape == (1, 70, 2, 5)


PEAK_MEMORY = """
import os, resource, sys

# A new program inherits its parent's peak; a fork of this small one starts afresh.
if os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))

import torch
from seqmix.testing.accuracy import call, differentiate, make_inputs

torch.set_num_threads(1)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
inputs = make_inputs("path_attention", length=16384, heads=2, key_size=64, gated=True)
results, _ = differentiate(lambda leaves: call("path_attention", leaves, backend="torch"), inputs)
assert all(x.isfinite().all() for x in results.values())
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
def test_path_on_a_cpu_at_16384_tokens_fits_in_2_gib():
    """Half a GiB is left for Python and torch themselves, whose size depends on the build."""
    process = subprocess.run([sys.executable, "-c", PEAK_MEMORY], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert float(process.stdout) < 1.5
