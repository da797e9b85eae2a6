"""What only a real card can show: the bfloat16 budgets, very large launches, and freedom from host syncs."""

import subprocess
import sys
from itertools import accumulate

import pytest
import torch

from seqmix.testing.accuracy import FAMILIES, OPS, call, differentiate, exact_results
from tests.ops.cases import (
    ATTENTION,
    BOTH,
    DELTA,
    HALF,
    PATH,
    Case,
    assert_identical,
    boundaries,
    cases,
    each_case,
    is_per_token,
    tokens,
)

pytestmark = pytest.mark.gpu

TABLE = {"backend": "triton", "dtype": torch.bfloat16, "sizes": [(64, 64), (128, 128)], "gated": BOTH}
SYNC_FREE = cases(backend=("torch", "triton"), dtype=HALF, bounded=True)


@each_case(op=PATH, **TABLE | {"sizes": [(64, 64), (128, 128), (256, 256)]})
@pytest.mark.parametrize("family", FAMILIES)
def test_path_budgets(case, family):
    case.check(case.inputs(2048, family, heads=2, rates=(1e-4, 1.0)), family)


@each_case(op=ATTENTION, **TABLE | {"sizes": [(64, 64), (128, 128), (128, 256), (256, 256)]})
def test_attention_budgets(case):
    case.check(case.inputs(2048, heads=2, groups=2, rates=(1e-4, 1.0)))


@each_case(op=DELTA, **TABLE)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("halve_beta", BOTH, ids=["listed", "halved"])
def test_delta_budgets(case, family, halve_beta):
    inputs = case.inputs(2048, family, heads=2, rates=(1e-4, 1.0), halve_beta=halve_beta)
    case.check(inputs, family, halve_beta=halve_beta)


@each_case(backend="triton", dtype=HALF)
def test_auto_takes_the_kernels(case):
    inputs = case.inputs(200)
    assert_identical(call(case.op, inputs), case.forward(inputs))


@each_case(backend="triton", dtype=HALF)
def test_inductor_compiles_the_default_backend(case):
    torch.compiler.reset()
    inputs = case.inputs(200, heads=2)
    expected, upstream = case.run(inputs)
    compiled = torch.compile(lambda leaves: call(case.op, leaves), fullgraph=True)
    case.assert_close(differentiate(compiled, inputs, upstream)[0], expected, upstream)


@pytest.mark.parametrize("case", SYNC_FREE)
def test_packed_input_needs_no_host_sync(case):
    inputs, cu_seqlens = case.inputs(300, states=3), boundaries(0, 70, 70, 290, dtype=torch.int64)
    expected, upstream = case.run(inputs, cu_seqlens=cu_seqlens)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results, _ = case.run(inputs, upstream, cu_seqlens=cu_seqlens)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    case.assert_close(results, expected, upstream)


@pytest.mark.parametrize("case", SYNC_FREE)
def test_a_replayed_graph_follows_new_boundaries(case):
    inputs, cu_seqlens = case.inputs(300, states=3), boundaries(0, 100, 200, 300)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        _, upstream = case.run(inputs, cu_seqlens=cu_seqlens)
    with torch.cuda.graph(graph, stream=stream):
        results, _ = case.run(inputs, upstream, cu_seqlens=cu_seqlens)

    for cuts in [(0, 1, 66, 300), (0, 0, 257, 280)]:
        cu_seqlens.copy_(boundaries(*cuts))
        graph.replay()
        case.assert_close(results, exact_results(case.op, inputs, upstream, cu_seqlens=cu_seqlens), upstream)


UNSORTED = """
import torch
from seqmix.testing.accuracy import call, make_inputs

inputs = make_inputs("path_attention", length=9, device="cuda")
call("path_attention", inputs, cu_seqlens=torch.tensor([0, 6, 3, 9], device="cuda"), backend="torch")
torch.cuda.synchronize()
"""


def test_unsorted_boundaries_trip_a_device_assertion():
    """In a process of its own, since the assertion ends its CUDA context."""
    process = subprocess.run([sys.executable, "-c", UNSORTED], capture_output=True, text=True)
    assert process.returncode != 0
    assert "cu_seqlens must start at 0, be sorted" in process.stdout + process.stderr


@each_case(backend="triton", dtype=HALF, bounded=True)
def test_2048_documents_of_32_heads(case):
    """Their product is past the 65,535 that two of CUDA's three grid axes allow."""
    cuts = [0, *accumulate([3, 5] * 1024)]
    inputs = case.inputs(cuts[-1], "random", heads=32)
    results, upstream = case.run(inputs, cu_seqlens=boundaries(*cuts))

    def last_documents(tensors):
        return {name: x[:, -64:] if is_per_token(name) else x[-16:] for name, x in tensors.items()}

    upstream = last_documents(upstream)
    exact = exact_results(case.op, tokens(inputs, -64), upstream, cu_seqlens=boundaries(*cuts[:17]))
    case.assert_close(last_documents(results), exact, upstream, "random")


@pytest.mark.xdist_group("most-of-the-memory")
@pytest.mark.parametrize("op", OPS, ids=lambda op: f"{op}-triton")
def test_the_end_of_a_tensor_past_2_to_the_31_elements(op):
    """Grouping keeps the keys small: only the tensors with 32 heads are that large."""
    if torch.cuda.get_device_properties().total_memory < 70 * 2**30:
        pytest.skip("needs a card with 70 GiB")
    case = Case(op, "triton", torch.bfloat16, (128, 128), gated=True, bounded=False)
    filler, last = case.inputs(256, "random", groups=32), case.inputs(256, "random", groups=32, seed=1)
    inputs = {name: torch.cat([x.expand(2050, *x.shape[1:]), last[name]]) for name, x in filler.items()}
    dout = inputs["v" if op == DELTA else "q"]
    assert dout[:-1].numel() > 2**31

    options = {"output_final_state": False} if op == DELTA else {}
    results = {name: x[-1:].clone() for name, x in case.run(inputs, {"out": dout}, **options)[0].items()}
    upstream = {"out": dout[-1:].clone()}
    del inputs, dout
    case.assert_close(results, exact_results(op, last, upstream, **options), upstream, "random")


@pytest.mark.xdist_group("most-of-the-memory")
def test_path_fox_trains_on_65536_tokens_in_8_gib():
    case = Case(PATH, "triton", torch.bfloat16, (128, 128), gated=True, bounded=False)
    inputs = case.inputs(65536, "random", heads=16)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    case.run(inputs, {"out": inputs["v"]})
    assert torch.cuda.max_memory_allocated() - held < 8 * 2**30


@each_case(op=PATH, backend="triton", dtype=HALF)
@pytest.mark.parametrize("length", [700, 2048, 2700])
def test_a_rebuilt_tree_gives_the_same_bits_at_any_depth(case, length):
    inputs = case.inputs(length, heads=2)
    expected, upstream = case.run(inputs, recompute=False)
    assert_identical(case.run(inputs, upstream, recompute=True)[0], expected)


@each_case(backend="triton", dtype=HALF)
def test_new_lengths_compile_next_to_nothing(case, monkeypatch):
    from triton import knobs

    for length in (1000, 1024):
        case.run(case.inputs(length, heads=2))
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for length in range(130, 130 + 20 * 151, 151):
        case.run(case.inputs(length, heads=2))
    assert len(compiled) <= 4, compiled


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_case(backend="triton", dtype=HALF)
def test_tensors_on_a_gpu_that_is_not_the_current_one(case):
    results = case.check(case.inputs(200, device="cuda:1"))
    assert torch.cuda.current_device() == 0
    assert {x.device.index for x in results.values()} == {1}
