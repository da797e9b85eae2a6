"""`seqmix check`: what it covers, and that a fault fails it."""

import multiprocessing
import os
from types import SimpleNamespace

import pytest
import torch

from seqmix import cli
from seqmix.cli import check as command
from seqmix.ops.attn import api as attn
from seqmix.ops.conv import reference as convolution
from seqmix.ops.linear import api as linear
from seqmix.testing import accuracy, cases

QUICK = ["check", "--device", "cpu", "--dtype", "fp32", "--head-size", "8"]


@pytest.fixture(autouse=True)
def short_calls(monkeypatch):
    monkeypatch.setattr(cases, "_CPU_LENGTH", 140)


def table_rows(text):
    return [line.split() for line in text.splitlines() if line.endswith(("ok", "FAILED"))]


def test_the_torch_backend_passes(capsys):
    assert cli.main(QUICK) == 0
    captured = capsys.readouterr()
    assert [(row[0], row[-1]) for row in table_rows(captured.out)] == [
        (op, "ok") for op in cases.OPS for _ in range(1 if op in ("kda", "gla") else 2)
    ]
    assert "20/20" in captured.err


def test_a_slightly_wrong_gate_gradient_fails_only_the_gated_case(monkeypatch, capsys):
    def faulty(inputs, options):
        g = inputs.g
        return right(inputs._replace(g=g if g is None else 1.01 * g - 0.01 * g.detach()), options)

    right = linear._BACKENDS["torch"]
    monkeypatch.setitem(linear._BACKENDS, "torch", faulty)
    assert cli.main([*QUICK, "--op", "delta_rule"]) == 1
    captured = capsys.readouterr()
    assert [row[-2:] for row in table_rows(captured.out)][1] == ["dg", "FAILED"]
    assert "delta_rule fp32 8 x 8 gate: dg (dense) 1.0e-02 / 1.0e-04" in captured.out
    assert "1 of 2 cases failed" in captured.err


def test_nan_fails(monkeypatch, capsys):
    right = convolution._convolve
    monkeypatch.setattr(convolution, "_convolve", lambda *tensors: right(*tensors) * torch.nan)
    assert cli.main([*QUICK, "--op", "short_convolution"]) == 1
    assert "out (dense) inf" in capsys.readouterr().out


def test_a_case_that_raises_fails_and_the_rest_still_run(monkeypatch, capsys):
    def broken(*arguments):
        raise RuntimeError("out of\nresources")

    monkeypatch.setitem(attn._BACKENDS, "torch", broken)
    assert cli.main([*QUICK, "--op", "path_attention", "--op", "rms_norm"]) == 1
    out = capsys.readouterr().out
    assert [row[-1] for row in table_rows(out)] == ["FAILED", "FAILED", "ok", "ok"]
    assert "RuntimeError: out of resources" in out


def test_a_case_runs_in_a_process_of_its_own(monkeypatch, capsys):
    monkeypatch.setattr(command, "select", lambda *choices: [cases.Case("rms_norm", "fp32", 8, 8, False)])
    monkeypatch.setattr(cases.Case, "run", None)  # in this process only
    assert cli.main([*QUICK, "--processes", "2"]) == 0
    assert [row[-1] for row in table_rows(capsys.readouterr().out)] == ["ok"]


class Telling(cases.Case):
    """Finds the number of its process, and fails if it has the `extra`."""

    def run(self, device, backend):
        return [cases.Finding("dense", str(os.getpid()), float(self.extra), 0.5)]


class Fatal(cases.Case):
    def run(self, device, backend):
        os._exit(3)


@pytest.mark.skipif(os.name == "nt", reason="forks, so that torch is not imported again")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_process_serves_until_a_case_fails_or_kills_it(monkeypatch):
    forking = SimpleNamespace(get_context=lambda method: multiprocessing.get_context("fork"))
    monkeypatch.setattr(command, "multiprocessing", forking)
    idle, cpu = [], torch.device("cpu")
    kinds = [(Telling, False), (Telling, True), (Telling, False), (Fatal, False), (Telling, False)]
    outcomes = [
        command._attempt_apart(idle, kind("rms_norm", "fp32", 8, 8, x), cpu, "torch") for kind, x in kinds
    ]
    idle.pop().shutdown()
    assert "its process died" in outcomes.pop(3).problems[0]
    first, second, third, fourth = (outcome.findings[0].result for outcome in outcomes)
    assert first == second != third != fourth and not idle


def test_the_cores_are_counted_where_there_is_no_affinity(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 6)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=2**36))
    assert command._default_processes(torch.device("cuda")) == 6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "gpu"], "no device 'gpu'"),
        (["--op", "path_attention", "--head-size", "512"], "256 for path_attention"),
        (["--head-size", "8", "--head-size", "1000000000"], "--head-size must be at most 4,096"),
        (["--device", "cpu", "--dtype", "tf32"], "tf32 needs"),
    ],
)
def test_an_impossible_choice_is_explained(arguments, message, capsys):
    assert cli.main(["check", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_the_defaults_reach_every_format_and_the_split():
    configs = pytest.importorskip("seqmix.ops.kernels.configs")
    from seqmix.ops.linear.kernels.split import part_count

    gpu = configs.gpu_of(torch.device("cpu"))
    chosen = cases.select(cases.OPS, list(cases.DTYPES), command.GPU_HEAD_SIZES)
    for op in accuracy.MIXING_OPS:
        limit = command.HEAD_LIMITS[accuracy.LINEAR_OPS.get(op, op)]
        padded = {
            configs.formats_for(gpu, torch.float16, size, size).key_size for size in range(1, limit + 1)
        }
        assert {(case.key_size, case.value_size) for case in chosen if case.op == op} == {
            (key, value) for key in padded for value in padded
        }
    formats = configs.formats_for(gpu, torch.float16, 128, 256)
    dense = [layout for layout in cases.LAYOUTS["delta_rule"] if not layout.packed]
    splits = [part_count(gpu, formats, x.batch * x.length, x.batch, cases.HEADS) > 1 for x in dense]
    assert splits == [layout.name.startswith("long") for layout in dense]


@pytest.mark.gpu
def test_the_kernels_pass(capsys):
    assert (
        cli.main(
            [
                "check",
                "--op",
                "short_convolution",
                "rms_norm",
                "rotation",
                "--dtype",
                "bf16",
                "--head-size",
                "128",
            ]
        )
        == 0
    )
    assert "the triton backend" in capsys.readouterr().out
