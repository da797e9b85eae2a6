"""The benchmark commands, on a CPU: tiny rows, with the torch backend standing in for the kernels."""

import inspect
import os
import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import SDPBackend

from benchmarks import report, steps
from benchmarks.harness import results
from benchmarks.harness.warmup import Claims
from benchmarks.harness.worker import JobFailed, Worker
from benchmarks.kernels import roofline, run, sides, table
from benchmarks.kernels.check import Check
from benchmarks.kernels.command import main
from benchmarks.kernels.problem import Problem
from benchmarks.kernels.rows import ROWS, select
from benchmarks.kernels.sides import SIDES, Sdpa, Seqmix
from benchmarks.layers.suite import LAYERS, LayerProblem
from seqmix import ops
from seqmix.layers import ShortConvolution

CPU = torch.device("cpu")
SETTINGS = run.Settings(device="cpu")
IN_THIS_PROCESS = nullcontext(SimpleNamespace(run=lambda job: job()))


def tiny(pattern):
    (row,) = select([pattern])
    groups = row.heads // row.key_heads
    return replace(
        row,
        batch=min(row.batch, 2),
        length=150,
        head_dim=16,
        key_heads=3,
        heads=3 * groups,
        documents=row.documents and (70, 1, 79),
        window=row.window and 40,
    )


VARIED = ["*grouped", "path-*packed", "*window", "*pruned", "delta-*", "gdn-*k2v8", "gdn-*packed"]


def test_rows_have_distinct_names_and_whole_documents():
    assert select([]) == list(ROWS)
    assert len({row.name for row in ROWS}) == len(ROWS)
    for row in (*ROWS, *(row.shortened(4096) for row in ROWS)):
        assert sum(row.documents or [row.length]) == row.length


@pytest.mark.parametrize("pattern", ["*grouped", "path-*packed", "*window"])
def test_flops_count_the_visible_keys(pattern):
    row = tiny(pattern)
    lengths = row.documents or [row.length]
    pairs = sum(min(i + 1, row.window or length) for length in lengths for i in range(length))
    assert row.attention_flops() == 4 * row.batch * row.heads * row.head_dim * pairs


@pytest.mark.parametrize("pattern", VARIED)
def test_a_right_result_is_timed(pattern):
    row = tiny(pattern)
    result = run.measure(row, "seqmix-torch", SETTINGS)
    assert result["status"] == "ok"
    assert result["forward"]["ms"] > 0 and result["forward_backward"]["ms"] > 0
    assert set(result["errors"]) == {"out", *(f"d{name}" for name in Problem.draw(row, CPU).inputs)}


def test_sdpa_is_judged_as_plain_attention():
    verdict = Check(Problem.draw(tiny("*grouped"), CPU)).judge(Sdpa(SDPBackend.MATH))
    assert set(verdict["errors"]) == {"out", "dq", "dk", "dv"}
    assert verdict["over_limit"] == []


class DropsFarKeys(Seqmix):
    def forward(self, row, inputs, cu_seqlens):
        return super().forward(replace(row, window=128), inputs, cu_seqlens)


class HalvesTheGateGradient(Seqmix):
    def convert(self, row, inputs):
        return inputs | {"g": (inputs["g"] + inputs["g"].detach()) / 2}


class SpoilsAnUnsampledHead(Seqmix):
    def forward(self, row, inputs, cu_seqlens):
        out = super().forward(row, inputs, cu_seqlens).clone()
        out[0, 0, 1] = torch.nan
        return out


@pytest.mark.parametrize(
    ("fault", "caught"),
    [(DropsFarKeys, "out"), (HalvesTheGateGradient, "dg"), (SpoilsAnUnsampledHead, "out")],
)
@pytest.mark.parametrize("ours", [True, False])
def test_a_wrong_result_is_timed_only_for_a_peer(fault, caught, ours, monkeypatch, tmp_path):
    side = fault("torch")
    side.ours = ours
    monkeypatch.setitem(SIDES, "faulty", side)
    result = run.measure(tiny("pathfox-d64-8x4096"), "faulty", SETTINGS)
    assert caught in result["over_limit"]
    assert ("forward" in result) == (not ours)

    record = {"rows": [{"name": "row", "sides": {"faulty": result}}]}
    results.save(record, tmp_path / "run.json")
    assert run.succeeded(results.load(tmp_path / "run.json")) == (not ours)
    assert caught in table.problems(record["rows"])[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("pattern", "function"),
    [
        ("*pruned", "parallel_path_attn"),
        ("delta-*", "chunk_delta_rule"),
        ("gdn-*packed", "chunk_gated_delta_rule"),
        ("kda-*packed", "chunk_kda"),
        ("gated_deltanet2-*", "gdn2.chunk_gdn2"),
        ("gla-*", "chunk_gla"),
        ("mamba2-*", "chunk_simple_gla"),
    ],
)
def test_fla_is_called_by_its_own_argument_names(pattern, function, monkeypatch):
    module, _, function = f"fla.ops.{function}".rpartition(".")
    fla_ops = pytest.importorskip(module)
    parameters = inspect.signature(getattr(fla_ops, function)).parameters
    received = {}
    monkeypatch.setattr(fla_ops, function, lambda **arguments: (received.update(arguments), None))
    monkeypatch.setenv("FLA_FLASH_QLA", "1")
    problem = Problem.draw(tiny(pattern), CPU)
    problem.passes(SIDES["fla"])["forward"]()
    # A misspelt name would vanish into its **kwargs.
    assert set(problem.inputs) <= set(received) <= set(parameters)


@pytest.mark.parametrize("pattern", ["gdn-d128-8x4096", "kda-*steep", "kda-*packed"])
def test_cudnn_gets_every_batch_packed(pattern, monkeypatch):
    def packed_delta_rule(cu_seqlens, **inputs):
        one_row = {name: x[None] for name, x in inputs.items()}
        return ops.delta_rule(**one_row, cu_seqlens=cu_seqlens)[0][0], None

    monkeypatch.setattr(sides, "resolve_name", lambda name: packed_delta_rule)
    verdict = Check(Problem.draw(tiny(pattern), CPU)).judge(SIDES["cudnn"])
    assert {"out", "dg", "dbeta"} <= verdict["errors"].keys()
    assert not verdict["over_limit"]


each_layer = pytest.mark.parametrize(
    "row", [replace(row, batch=2, length=70, head_dim=16, heads=2, key_heads=2) for row in LAYERS.rows]
)


@each_layer
def test_a_right_layer_is_timed_and_a_wrong_one_is_not(row, monkeypatch):
    result = run.measure(row, "seqmix-torch", SETTINGS, LAYERS)
    assert result["status"] == "ok" and result["forward_backward"]["ms"] > 0
    assert {"out", "dx", "do_proj.weight"} < set(result["errors"])

    def forgetful(self, x, context, *rest, **options):
        return convolve(self, x.detach() + 0 * x, context, *rest, **options)

    convolve = ShortConvolution.forward
    monkeypatch.setattr(ShortConvolution, "forward", forgetful)
    result = run.measure(row, "seqmix-torch", SETTINGS, LAYERS)
    assert result["status"] == "wrong" and "out" not in result["over_limit"]


@each_layer
@pytest.mark.filterwarnings("ignore")
def test_the_peers_layer_holds_the_same_weights(row, monkeypatch):
    pytest.importorskip("fla.layers")
    monkeypatch.setenv("FLA_FLASH_QLA", "1")
    problem = LayerProblem.draw(row, CPU)
    ours, theirs = (dict(problem.layer_of(SIDES[side]).named_parameters()) for side in ("seqmix", "fla"))
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)


def test_the_profiler_waits_until_everything_is_timed(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(run, "Worker", lambda *_: IN_THIS_PROCESS)
    monkeypatch.setattr(run.timing, "cost", lambda *_: calls.append("time") or {"ms": 1.0})
    monkeypatch.setattr(run.timing, "profile", lambda *_: calls.append("profile") or [])
    rows = [replace(row.shortened(16), heads=1, key_heads=1) for row in select(["gdn-d64*"])[:1]] * 2
    run.time_rows(rows, ["seqmix-torch"], replace(SETTINGS, profile=True), {}, tmp_path / "run.json")
    assert calls == ["time"] * 4 + ["profile"] * 2


def test_the_layer_command_profiles_and_reports(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run, "Worker", lambda *_: IN_THIS_PROCESS)  # the ops' command tests the real one
    small = replace(LAYERS, rows=tuple(replace(row, heads=1, key_heads=1) for row in LAYERS.rows))
    path = tmp_path / "run.json"
    arguments = ["gdn*", "--max-tokens", "64", "--device", "cpu", "--sides", "seqmix-torch", "--profile"]
    assert main([*arguments, "--out", str(path)], small) == 0
    (row,) = results.load(path)["rows"]
    kernels = row["sides"]["seqmix-torch"]["profile"]
    assert {kernel["kernel"]: kernel["launches"] for kernel in kernels}["aten::silu"] == 4
    assert kernels[0]["kernel"][:40] in capsys.readouterr().out
    pytest.importorskip("matplotlib")
    report.main([str(path), "--out", str(tmp_path)])
    assert row["name"] in (tmp_path / "layers-whole-layers.md").read_text()


def test_a_worker_outlives_errors_crashes_and_hangs():
    with Worker(timeout=120) as worker:
        first = worker.run(os.getpid)
        with pytest.raises(JobFailed, match="ValueError"):
            worker.run(partial(int, "x"))
        assert worker.run(os.getpid) == first
        with pytest.raises(JobFailed, match="exit code 3"):
            worker.run(partial(os._exit, 3))
        assert worker.run(os.getpid) != first
        worker._timeout = 0.1
        with pytest.raises(JobFailed, match="no result"):
            worker.run(partial(time.sleep, 60))


def test_each_claim_goes_to_one_taker(tmp_path):
    one, other = Claims(tmp_path), Claims(tmp_path)
    assert [one.take("kernel", "a"), other.take("kernel", "a"), other.take("kernel", "b")] == [
        True,
        False,
        True,
    ]
    assert one.count("kernel") == 2


def test_the_command_records_a_failing_peer_and_goes_on(tmp_path, capsys):
    path = tmp_path / "run.json"
    arguments = ["path-d64-1x*", "gdn-*k2v8", "--max-tokens", "64", "--device", "cpu", "--out", str(path)]
    # cuDNN cannot run on a CPU.
    assert main([*arguments, "--sides", "sdpa,seqmix-torch"]) == 0
    saved = results.load(path)
    statuses = [[result["status"] for result in row["sides"].values()] for row in saved["rows"]]
    assert statuses == [["failed", "ok"], ["unsupported", "ok"]]
    assert saved["versions"]["torch"] == torch.__version__
    assert "sdpa failed" in capsys.readouterr().out


@pytest.mark.parametrize("arguments", [["nothing*"], ["--sides", "fal"]])
def test_the_command_rejects_unknown_names(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert arguments[-1] in capsys.readouterr().err


def test_the_report_sets_the_delta_kernels_against_their_floors(tmp_path):
    pytest.importorskip("matplotlib")
    (row,) = select([roofline.ROW])
    profile = [{"kernel": name, "ms": 1.0} for name in roofline.work(128)]
    ours = {"status": "ok", "profile": profile} | {phase: {"ms": 4.0} for phase in table.PASSES}
    rows = [asdict(row) | {"attention_flops": None, "sides": {"seqmix": ours}}]
    # One pass over a tensor takes 0.1 ms at this rate, and the segments' kernel makes 9.25.
    limits = {"parts": {"ceilings": {"bytes_per_second": 2**27 / 1e-4, "flops_per_second": 1e18}}}
    report.write(results.environment(CPU) | {"sides": ["seqmix"], "rows": rows}, tmp_path, "x", limits)
    assert "| `delta_bwd_segment` | 1.00 | 0.93 | 0.00 | 1.08 |" in (tmp_path / "x-floors.md").read_text()
    assert (tmp_path / "x-delta-rule.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_gives_ratios_means_and_rates(tmp_path):
    pytest.importorskip("matplotlib")

    def timed(ms):
        return {"status": "ok"} | {phase: {"ms": ms, "peak_bytes": 2**30} for phase in table.PASSES}

    def row(length, peer_ms):
        sides = {"seqmix": timed(2.0), "fla": timed(peer_ms), "sdpa": timed(1.0)}
        shape = {"table": "PaTH", "batch": 1, "length": length, "head_dim": 64}
        return {"name": f"t{length}", **shape, "attention_flops": 4e11, "sides": sides}

    record = results.environment(CPU) | {
        "sides": ["seqmix", "fla", "sdpa"],
        "rows": [row(64, 4.0), row(128, 16.0)],
    }
    results.save(record, tmp_path / "run.json")
    report.main([str(tmp_path / "run.json"), "--out", str(tmp_path)])
    text = (tmp_path / "kernels-path.md").read_text()
    assert "| t128 | 2.00 | 16.0 | 1.00 | 8.00 | 2.00 | 700 | 1.00 | 1.00 | 1.00 |" in text
    assert "| geometric mean |  |  |  | 4.00 | 2.00 |" in text
    assert (tmp_path / "kernels-path.png").read_bytes().startswith(b"\x89PNG")


def test_a_side_counts_on_its_best_triton_but_ours_must_pass_on_all():
    assert run.by_folder(["seqmix", "fla@new", "seqmix@new"]) == {"": ["seqmix"], "new": ["fla", "seqmix"]}
    slow, fast = ({"status": "ok", "forward_backward": {"ms": ms}} for ms in (2, 1))
    wrong = {"status": "wrong"}
    assert run._fastest([slow, wrong, fast], is_ours=False) == fast | {"others": [slow, wrong]}
    assert run._fastest([fast, wrong], is_ours=True)["status"] == "wrong"


def test_steps_take_turns_and_are_compared_within_each(monkeypatch):
    times, order = iter([10, 20, 20, 30]), []

    def cost(call, device):
        call()
        return {"ms": next(times), "peak_bytes": 2**30}

    monkeypatch.setattr(steps, "TURNS", 2)
    monkeypatch.setattr(steps, "machine_line", lambda run: "")
    monkeypatch.setattr(steps.timing, "cost", cost)
    monkeypatch.setattr(steps.timing, "host_ms", lambda *_: 5)
    monkeypatch.setattr(
        steps.timing, "profile", lambda *_: order.append("p") or [{"ms": 1, "launches": 3}] * 2
    )
    part = steps.in_turns({name: (partial(order.append, name), int) for name in "ab"}, host_repeats=1)
    assert "".join(order) == "ababpp"
    assert "| `b` | 25 | 1.75 (1.50 to 2.00) | 2.00 | 5.00 | 6 | 1.0 |" in steps.page(
        {"parts": {"step": part}}
    )
