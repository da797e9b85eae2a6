"""The decode benchmark, at trial sizes."""

import subprocess
import sys

import pytest

from benchmarks import report
from benchmarks.decode import __main__ as command
from benchmarks.decode import delta, path
from benchmarks.decode.driving import Wrong
from benchmarks.harness import results
from seqmix.layers import context


def test_a_trial_run_becomes_a_table(tmp_path, capsys):
    file = tmp_path / "run.json"
    parts = ["path-*", "sdpa-*", "delta-step", "copy", "drift-*"]
    # As a user starts it: a worker cannot import what a package's __main__ defines.
    subprocess.run([sys.executable, "-m", "benchmarks.decode", "--trial", "--out", file, *parts], check=True)
    run = results.load(file)
    assert {part["status"] for part in run["parts"].values()} == {"ok"}
    assert run["versions"]["torch"]

    run["parts"]["path-step-128"]["us"], run["parts"]["sdpa-128"]["us"] = 120, 96
    run["parts"]["fla-delta-step"] = {"status": "failed", "reason": "no such module"}
    results.save(run, file)
    report.main([str(file), "--out", str(tmp_path)])
    page = (tmp_path / "decode.md").read_text()
    assert "| PaTH step, 128 tokens | 120.0 µs | SDPA | 96.0 µs | 1.25 |" in page
    assert "| flash-linear-attention | - | - |" in page
    assert "- `fla-delta-step: no such module`" in page


@pytest.mark.parametrize(
    ("op", "part"),
    [
        ("path_attention", lambda shape: path.step(128, shape)),
        ("delta_rule", lambda shape: delta.step("kda", shape)),
    ],
)
def test_a_wrong_result_is_not_timed(op, part, monkeypatch):
    right = getattr(context, f"cached_{op}")
    monkeypatch.setattr(
        context, f"cached_{op}", lambda *tensors, **options: 1.02 * right(*tensors, **options)
    )
    with pytest.raises(Wrong, match="over the limit"):
        part(command.TRIAL)
