"""The trainer, the search, the result files and the report, on experiments of a few steps."""

import json
import multiprocessing
import os
import signal
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

from benchmarks.harness.worker import JobFailed
from benchmarks.papers import command, report, trainer
from benchmarks.papers.experiment import Run, Sample, generator
from benchmarks.papers.ledger import Ledger
from benchmarks.papers.scoring import error, mean_loss, score
from benchmarks.papers.tasks import EXPERIMENTS, addition, code
from benchmarks.papers.tasks.parity import Parity
from benchmarks.papers.trainer import Session, Trainer, train

CPU = torch.device("cpu")
NARROW = {"hidden_size": 32, "num_heads": 2}


def in_this_process(jobs):
    return (job() for job in jobs)


@pytest.fixture
def session(tmp_path):
    return Session(CPU, "auto", False, tmp_path / "checkpoints")


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(trainer, "ROUND", 2)
    experiment, bits = EXPERIMENTS["parity"], Parity(1, 6)
    small = {"training": bits, "validation": Sample(bits, 8), "tests": {"long": Sample(Parity(6, 12), 8, 4)}}
    variants = [replace(v, model=v.model | NARROW | {"num_layers": 1}, **small) for v in experiment.variants]
    return replace(experiment, variants=variants, batch_size=4, steps=5, search_steps=2, seeds=2)


def figures(runs):
    return {name: {**record, "date": None} for name, record in runs.items()}


def test_scores_count_each_wrong_answer():
    def always_odd(ids):
        return torch.tensor([0.0, 1.0]).expand(*ids.shape, 2)

    sample = Sample(Parity(3, 10), 7000, span=4)  # more than one batch
    scores = score(always_odd, sample, "test", CPU)
    _, targets = sample.draw(7000, generator(CPU, "test"))
    assert scores["targets"] == [14000, 28000, 14000]
    assert scores["wrong"] == [int((part == 0).sum()) for part in targets.split(4, dim=1)]
    assert scores["wrong_rows"] == int((targets == 0).any(1).sum())
    assert mean_loss(scores) == pytest.approx(
        F.cross_entropy(always_odd(targets).mT, targets).item(), rel=1e-5
    )


def test_a_diverged_model_is_always_wrong_and_can_be_stored():
    scores = score(lambda ids: torch.full((*ids.shape, 2), torch.nan), Sample(Parity(1, 5), 9), "test", CPU)
    assert error(scores) == 1 and scores["loss"] == [None]


def test_the_search_goes_by_validation_loss_alone(tiny):
    variant = tiny.variants[0]
    losses = zip(tiny.search(variant), [None, 0.2, 0.3], strict=True)
    done = {run.name: {"validation_loss": loss} for run, loss in losses}
    assert [(run.rate, run.seed, run.steps) for run in tiny.finals(variant, done)] == [
        (3e-3, 0, 5),
        (3e-3, 1, 5),
    ]
    done.popitem()
    assert tiny.finals(variant, done) == []


def test_stopping_after_every_round_changes_no_figure(tiny, session, tmp_path, monkeypatch):
    whole = Ledger(tiny, tmp_path / "whole.json")
    assert whole.fill(session, [], 1, in_this_process)
    assert len(whole.runs) == 2 * (3 + 2)
    assert all(bool(record["tests"]) != name.endswith("search") for name, record in whole.runs.items())

    slices, is_done = 0, False
    while not is_done and slices < 20:
        readings = iter([0])  # in time to start, and late from then on
        monkeypatch.setattr(trainer, "time", type("Clock", (), {"time": lambda r=readings: next(r, 2)}))
        sliced = Ledger(tiny, tmp_path / "sliced.json")
        is_done, slices = sliced.fill(replace(session, deadline=1), [], 4, in_this_process), slices + 1
    assert slices == 5  # two groups of the search, and three rounds of the final runs
    assert figures(sliced.runs) == figures(whole.runs)


def test_a_random_layer_draws_the_same_alone_and_beside_another(tiny, session, tmp_path):
    variant = replace(tiny.variants[0], model=tiny.variants[0].model | {"layer_types": "randpe"})
    first, second = (Run(variant, 4, 3, 1e-2, seed, True) for seed in range(2))
    alone = train([first], replace(session, checkpoints=tmp_path / "alone"))
    assert figures(alone).items() <= figures(train([first, second], session)).items()


def test_the_reference_backend_is_used_and_agrees(tiny, session, tmp_path):
    run = Run(tiny.variants[1], 4, 5, 1e-2, 0, False)
    reference = replace(session, backend="reference", checkpoints=tmp_path / "reference")
    assert Trainer(run, reference).model.layers[0].mixer.backend == "reference"
    ours, theirs = (train([run], each)[run.name]["validation_loss"] for each in (session, reference))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_a_result_file_of_another_kind_is_refused_and_kept(tiny, session, tmp_path):
    path = tmp_path / "results.json"
    Ledger(replace(tiny, steps=2, seeds=1), path).fill(session, ["deltanet"], 3, in_this_process)
    stored = path.read_bytes()
    assert len(Ledger(tiny, path).runs) == 3
    with pytest.raises(ValueError, match="another set-up"):
        Ledger(replace(tiny, batch_size=5), path)
    assert path.read_bytes() == stored
    path.write_text("[]")
    with pytest.raises(ValueError, match="not a result file"):
        Ledger(tiny, path)


@pytest.mark.parametrize("flags", [["--layers", "path"], ["--minutes", "0"], ["--budget", "nan"]])
def test_bad_flags_are_named(flags, capsys):
    with pytest.raises(SystemExit):
        command.main(["parity", *flags])
    assert flags[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow) if x == "addition_long" else x for x in EXPERIMENTS]
)
def test_every_layer_of_every_experiment_trains_and_is_reported(name, session, tmp_path, monkeypatch):
    def shortened(sample):
        if name == "code":  # the real spans, a 512th as long
            return Sample(replace(sample.draw, length=sample.draw.length // 512), 1, sample.span and 8)
        return replace(sample, rows=1)

    monkeypatch.setattr(
        code, "_parts", lambda _: dict.fromkeys(["training", "validation", "test"], torch.arange(99))
    )
    experiment = EXPERIMENTS[name]
    variants = [
        replace(
            variant,
            model={**variant.model, "hidden_size": 16},
            training=shortened(variant.validation).draw,
            validation=shortened(variant.validation),
            tests={test: shortened(sample) for test, sample in variant.tests.items()},
        )
        for variant in experiment.variants
        if variant.setting == experiment.variants[0].setting
    ]
    experiment = replace(experiment, variants=variants, batch_size=1, rates=[1e-3], seeds=1).scaled(1e-9)
    ledger = Ledger(experiment, tmp_path / "results.json")
    assert "has not been run" in report.page(experiment, ledger.runs, "plot.png")
    assert ledger.fill(session, [], 8, in_this_process)
    if name == "code":
        for record in ledger.runs.values():
            record["tests"]["long"]["span"] *= 512
    text = report.page(experiment, ledger.runs, "plot.png")
    assert all(text.count(f"| `{variant.layer}`") == 1 for variant in variants)
    assert "nan" not in text and "diverged" not in text and "Not finished" not in text
    assert all(experiment.presentation.curve(record["tests"]) for record in ledger.runs.values())


def test_the_docs_show_the_committed_figures(tmp_path, monkeypatch):
    def lay_out_one(figure, path, **options):
        """Every figure is built, but laying one out and drawing it takes most of the time."""
        save(figure, path, **options) if "parity" in path.name else path.touch()

    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lay_out_one)
    report.main(["--out", str(tmp_path)])
    assert len(list(tmp_path.glob("*.md"))) == len(EXPERIMENTS)
    for path in tmp_path.iterdir():
        shown = report.FOLDER / path.name
        assert shown.exists() if path.suffix == ".png" else shown.read_bytes() == path.read_bytes()


class KillsAWorker(Parity):
    def __call__(self, rows, source):
        if multiprocessing.parent_process():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__call__(rows, source)


def test_a_killed_worker_loses_nothing_that_was_saved(tiny, tmp_path, monkeypatch, capsys):
    fatal = replace(tiny.variants[0], tests={"long": Sample(KillsAWorker(6, 12), 8)})
    monkeypatch.setitem(EXPERIMENTS, "parity", replace(tiny, variants=[fatal], seeds=1))
    flags = ["parity", "--device", "cpu", "--results", str(tmp_path), "--checkpoints", str(tmp_path)]
    path = tmp_path / "papers-parity-cpu.json"
    assert command.main(flags) == 1
    assert "unfinished" in capsys.readouterr().out
    searched = json.loads(path.read_text())["runs"]
    assert len(searched) == 3

    monkeypatch.setattr(command.Pool, "carry_out", staticmethod(in_this_process))
    monkeypatch.delattr(Trainer, "advance")  # it died while testing, so no step may be needed
    assert command.main(flags) == 0
    finished = json.loads(path.read_text())["runs"]
    assert len(finished) == 4 and searched.items() <= finished.items()


class Breaks(Parity):
    def __call__(self, rows, source):
        raise JobFailed("as a worker would report it")


def test_a_faulty_run_does_not_cost_its_group(tiny, tmp_path, monkeypatch):
    variants = [replace(tiny.variants[0], training=Breaks(1, 6)), tiny.variants[1]]
    monkeypatch.setitem(EXPERIMENTS, "parity", replace(tiny, variants=variants, rates=[1e-3], seeds=1))
    monkeypatch.setattr(command.Pool, "_run", lambda pool, job: job())
    folders = ["--results", str(tmp_path), "--checkpoints", str(tmp_path)]
    assert command.main(["parity", "--device", "cpu", "--side-by-side", "2", *folders]) == 1
    runs = json.loads((tmp_path / "papers-parity-cpu.json").read_text())["runs"]
    assert [name.split(",")[0] for name in runs] == ["deltanet_negative"] * 2


def test_a_faulty_layer_joins_no_later_group(tiny, tmp_path, monkeypatch):
    variants, groups = [replace(tiny.variants[0], training=Breaks(1, 6)), tiny.variants[1]], []
    experiment = replace(tiny, variants=variants, rates=[1e-3], steps=2)
    monkeypatch.setitem(EXPERIMENTS, "parity", experiment)
    monkeypatch.setattr(command.Pool, "_run", lambda pool, job: groups.append(len(job.args[0])) or job())
    folders = ["--results", str(tmp_path), "--checkpoints", str(tmp_path)]
    assert command.main(["parity", "--device", "cpu", "--side-by-side", "2", *folders]) == 1
    assert groups == [2, 1, 1, 1, 1]


def test_long_sums_grow_to_the_trained_length_in_rows_of_one_shape():
    variant = EXPERIMENTS["addition_long"].variants[0]
    whole = variant.training(200, generator(CPU, "sums"))
    for progress, digits in (0, 2), (0.3, 6), (0.6, 20), (0.9, 20):
        inputs, targets = variant.draw(200, generator(CPU, "sums"), progress)
        assert inputs.shape == targets.shape == whole[0].shape
        assert (inputs == addition.PLUS).int().argmax(1).max() == digits
        assert (targets >= 0).sum(1).max() <= digits + 2
    assert torch.equal(inputs, whole[0]) and torch.equal(targets, whole[1])


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "sizes"), [("flipflop", {}), ("parity", NARROW)])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_graphs_side_by_side_train_as_eager_steps_do(name, sizes, backend, device, tmp_path):
    variants = [replace(v, model=v.model | sizes) for v in EXPERIMENTS[name].variants]
    runs = [Run(variant, 8, 60, 1e-3, 0, False) for variant in variants]
    graphed = train(runs, Session(device, backend, True, tmp_path / "graphed"))
    for run in runs:
        eager = train([run], Session(device, backend, False, tmp_path / "eager"))[run.name]
        assert graphed[run.name]["training_loss"] == pytest.approx(eager["training_loss"], rel=1e-2)
        assert graphed[run.name]["validation_loss"] == pytest.approx(eager["validation_loss"], rel=1e-2)
