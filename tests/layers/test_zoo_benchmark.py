"""The benchmark of every type in the same model, at trial sizes."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import report
from benchmarks.decode.driving import Wrong
from benchmarks.harness import results
from benchmarks.zoo import models, ratios
from benchmarks.zoo.__main__ import main
from benchmarks.zoo.shape import TRIAL
from seqmix import layer_types, ops
from seqmix.layers import context


def test_a_trial_run_becomes_a_table(tmp_path, monkeypatch, capsys):
    file, parts = tmp_path / "run.json", ["*-tape", "*-gated_deltanet", "rope-layer", "tape-mix"]
    subprocess.run([sys.executable, "-m", "benchmarks.zoo", "--trial", "--out", file, *parts], check=True)
    run = results.load(file)
    assert [part["status"] for part in run["parts"].values()] == ["ok"] * 6

    monkeypatch.setattr(report, "FOLDER", tmp_path)
    run["parts"]["train-tape"] |= {"parameters": 2e8, "ms": 50, "peak_bytes": 2**33}
    run["parts"]["decode-tape"] |= {"us": 1500, "state_bytes": 3 * 2**24}
    run["parts"]["tape-mix"] |= {"ms": 3, "their_ms": 2, "ratio": 1.5}
    run["parts"]["fox-op"] = {"status": "failed", "reason": "no such module"}
    results.save(run, file)
    assert main(["--from", str(file)]) == 1
    assert not (tmp_path / "zoo.md").exists()

    main(["--list"])
    names = capsys.readouterr().out.splitlines()[-2 * len(layer_types()) - len(ratios.RATIOS) :]
    run["parts"] = dict.fromkeys(names, run["parts"]["fox-op"]) | run["parts"]
    run["shape"]["device"] = "cuda"
    results.save(run, file)
    main(["--from", str(file)])
    page = (tmp_path / "zoo.md").read_text()
    assert "| `tape` | 200.0 | 50.0 | 8.0 | 1,500 | 48.00 |" in page
    assert "| `tape`'s attention | 3.00 | `rope`'s attention | 2.00 | 1.50 | 2.00 |" in page
    assert "- `fox-op: no such module`" in page
    assert all(f"| `{name}` |" in page for name in layer_types())


def test_the_state_is_that_of_one_layer_and_row():
    models.reach_kernels("nope", TRIAL)
    shape = replace(TRIAL, length=128)
    assert 1 <= models.decoding("nope", shape)["state_bytes"] / (2 * 128 * shape.hidden_size * 2) < 1.1


def test_a_wrong_gradient_is_not_timed(monkeypatch):
    def halving(q, k, v, **options):
        return right(q, (k + k.detach()) / 2 if k.dtype == torch.bfloat16 else k, v, **options)

    right = ops.attention
    monkeypatch.setattr(ops, "attention", halving)
    with pytest.raises(Wrong, match=r"k_proj\.weight by 0\.5"):
        models.training("rope", TRIAL)
    with pytest.raises(Wrong, match=r"dk by 0\.5"):
        ratios.compare("tape-mix", TRIAL)


def test_a_wrong_step_is_not_timed(monkeypatch):
    right = context.cached_attention
    monkeypatch.setattr(
        context, "cached_attention", lambda *tensors, **options: 0.85 * right(*tensors, **options)
    )
    with pytest.raises(Wrong, match=r"over the limit of 0\.1"):
        models.decoding("rope", TRIAL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["fox-op", "fox-layer"])
def test_fox_is_compared_unpruned_with_the_same_function(name, monkeypatch):
    naive = pytest.importorskip("fla.ops.forgetting_attn.naive").naive_forgetting_attn
    monkeypatch.setattr(
        "fla.ops.forgetting_attn.parallel.parallel_attn", lambda *x, **_: naive(*x).bfloat16()
    )
    right, pruned = ops.attention, set()
    monkeypatch.setattr(ops, "attention", lambda *x, **more: pruned.add(more["prune"]) or right(*x, **more))
    ratios.reach_kernels(name, TRIAL)
    figures = ratios.compare(name, TRIAL)
    assert (pruned, figures["their_faults"]) == ({False}, [])
    assert figures["ratio"] == figures["ms"] / figures["their_ms"]
