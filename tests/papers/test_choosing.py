"""The study of all types: its equal sizes, its stopping and going on, and its table."""

import math
import re
from dataclasses import replace

import pytest
import torch
from matplotlib.figure import Figure

from benchmarks.choosing import command, study
from benchmarks.choosing.recall import Pairs
from benchmarks.harness import results
from benchmarks.harness.worker import Worker
from benchmarks.papers.experiment import UNSCORED
from benchmarks.papers.ledger import Ledger
from benchmarks.papers.tasks import code
from benchmarks.zoo import models
from benchmarks.zoo.shape import TRIAL


def named(*fast):
    return [x if x in fast else pytest.param(x, marks=pytest.mark.slow) for x in study.patterns()]


@pytest.fixture
def run(monkeypatch, tmp_path):
    """The trial of one type, in this process."""
    monkeypatch.setattr(study, "patterns", lambda: ["rope"])
    monkeypatch.setattr(study, "TRIAL", replace(study.TRIAL, steps=1, costs=replace(TRIAL, length=8)))
    monkeypatch.setattr(Worker, "run", lambda worker, job: job())
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, **options: path.touch())
    monkeypatch.setattr(
        code, "_parts", lambda _: dict.fromkeys(["training", "validation", "test"], torch.arange(96))
    )
    return lambda *flags: command.main(["--trial", "--checkpoints", str(tmp_path), *flags])


@pytest.mark.parametrize("layer", named("gated_deltanet2", "kda*3,mla"))
def test_a_model_has_the_size_of_rope_to_one_percent(layer):
    variants = study.experiments(study.Size(), ["rope", layer])["text"].variants
    rope, other = (sum(weight.numel() for weight in v.build("auto").parameters()) for v in variants)
    assert other == pytest.approx(rope, rel=0.01)


@pytest.mark.parametrize("layer", named("path"))
def test_one_token_shows_the_size_of_a_full_cache(layer):
    shape, layer = replace(TRIAL, layers=4 if layer in study.HYBRIDS else 1), study.pattern_of(layer)
    assert models.state_bytes(layer, shape) == models.decoding(layer, shape)["state_bytes"]


def test_options_are_set_where_a_default_would_lose_a_task():
    layers = ["kda*3,mla", study.CONTROL, "randpe", "fire"]
    found = study.experiments(study.Size(), layers)
    for task, (threshold, positions) in {"text": (64, 4096), "recall": (64, 256), "state": (8, 32)}.items():
        hybrid, control, randpe, fire = (v.build("auto").layers[0].mixer for v in found[task].variants)
        assert hybrid.allow_neg_eigval and not control.allow_neg_eigval
        assert (fire.threshold, randpe.max_positions) == (threshold, positions)


@pytest.mark.parametrize("hints", [False, True])
def test_recall_asks_for_the_value_of_each_key_that_has_come_before(hints):
    inputs, targets = Pairs(40, 8, 2, hints)(6, torch.Generator().manual_seed(0))
    for row, answers in zip(inputs.tolist(), targets.tolist(), strict=True):
        seen, expected = {}, []
        for key, value in zip(row[::2], row[1::2], strict=True):
            expected += [seen.get(key, UNSCORED), key if hints else UNSCORED]
            assert key < 8 <= value == seen.setdefault(key, value)
        assert answers == expected


def test_each_part_runs_alone_and_a_time_is_shown_once_its_step_is_checked(run, tmp_path):
    def cells():
        return (tmp_path / "choosing.md").read_text().splitlines()[2].strip("| ").split(" | ")[1:]

    assert run("--parts", "time") == 0
    assert list(results.load(tmp_path / "papers-choosing_trial_costs-cpu.json")["parts"]) == ["time rope"]
    assert cells() == ["-"] * 6
    assert run("--parts", "check") == 0
    assert [cell == "-" for cell in cells()] == [True] * 4 + [False] * 2


def test_every_task_gets_its_first_seed_first(run, tmp_path, monkeypatch):
    def add(ledger, finished):
        keep(ledger, finished)
        if "state" in ledger.path.name:
            raise KeyboardInterrupt

    keep = Ledger._add
    monkeypatch.setattr(Ledger, "_add", add)
    with pytest.raises(KeyboardInterrupt):
        run("--parts", "train")
    assert run("--report") == 0
    assert re.search(r"\| `rope` (\| [\d.]+ ){4}\| - \| - \|", (tmp_path / "choosing.md").read_text())


def test_the_study_stops_goes_on_and_shows_every_seed(run, tmp_path):
    assert run("--minutes", "1e-9") == 0
    assert "| `rope` | - | - | - | - | - | - |\n\n**Not finished" in (tmp_path / "choosing.md").read_text()
    assert run() == 0
    stored = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    assert run() == 0
    assert len(stored) == 4 and all(path.read_bytes() == before for path, before in stored.items())

    def change(task, edit):
        path = tmp_path / f"papers-choosing_trial_{task}-cpu.json"
        contents = results.load(path)
        for seed, record in enumerate(contents.get("runs", contents.get("parts")).values()):
            edit(record.get("tests", record), seed)
        results.save(contents, path)

    bit = 8 * math.log(2)  # over a span's 8 targets
    change("text", lambda tests, seed: tests["long"].update(loss=[bit, *[0] * 14, [3 * bit, None][seed]]))
    change("recall", lambda tests, seed: tests["all"].update(targets=[4], wrong=[seed]))
    change("state", lambda tests, seed: tests["all"].update(targets=[10], wrong=[9 - seed]))
    change("costs", lambda part, _: part.update(ms=7, state_bytes=2**19))
    assert run("--report", "--out", str(tmp_path / "out")) == 0
    page = (tmp_path / "out" / "choosing.md").read_text()
    assert "| `rope` | 1.000 / 1.000 | 3.000 / diverged | 100.0 / 75.0 | 10.0 / 20.0 | 7.0 | 0.50 |" in page
    assert "Not finished" not in page and (tmp_path / "out" / "choosing.png").exists()


@pytest.mark.parametrize(
    ("flags", "stored", "message"),
    [
        (["--report"], None, "holds no results"),
        (["--layers", "rop"], None, "--layers must be among"),
        (["--device", "cuda"], None, "--trial is for the CPU"),
        ([], [], "not a result file"),
        ([], {"suite": "choosing", "shape": {}, "parts": {}}, "another set-up"),
    ],
)
def test_bad_input_is_named(run, flags, stored, message, tmp_path, capsys):
    if stored is not None:
        results.save(stored, tmp_path / "papers-choosing_trial_costs-cpu.json")
    with pytest.raises(SystemExit):
        run(*flags)
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.slow
def test_the_trial_fills_a_row_for_every_type_and_hybrid(tmp_path):
    assert command.main(["--trial", "--checkpoints", str(tmp_path)]) == 0
    page = (tmp_path / "choosing.md").read_text()
    assert all(f"| `{layer}` |" in page for layer in (*study.patterns()[:-1], "rope", "fire", "kda"))
    assert "| `gated_deltanet` (defaults) |" in page
    assert "Not finished" not in page and "diverged" not in page
