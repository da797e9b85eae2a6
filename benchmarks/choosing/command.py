"""Measure what the comparison of all types still lacks, then write its table and plot.

A command that was stopped or killed goes on when it is given again. Exits with 1 if a measurement failed.
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.choosing import study
from benchmarks.choosing.costs import ON_FLEX, Costs
from benchmarks.choosing.report import Report
from benchmarks.harness import results
from benchmarks.harness.parts import exit_status
from benchmarks.harness.warmup import Job
from benchmarks.papers import command as papers
from benchmarks.papers.experiment import Variant
from benchmarks.papers.ledger import Ledger, file_name
from benchmarks.papers.scoring import score
from benchmarks.papers.trainer import Session
from benchmarks.report import FOLDER
from benchmarks.zoo import models

_PARTS = ("train", "check", "time")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    args.device = args.device or ("cpu" if args.trial else "cuda")
    args.results = args.results or (args.checkpoints if args.trial else results.FOLDER)
    args.processes = args.processes or (1 if args.trial else 2)
    if args.trial != (args.device == "cpu"):
        parser.error("--trial is for the CPU, and the whole study for a GPU; leave --device out")
    if not (args.trial or args.report or torch.cuda.is_available()):
        parser.error("no CUDA device; to try the command without one, add --trial")
    size, layers = study.TRIAL if args.trial else study.Size(), study.patterns()
    experiments = study.experiments(size, layers)
    ledgers = dict(zip(experiments, papers.open_ledgers(parser, args, [*experiments.values()]), strict=True))
    try:
        costs = Costs(size.costs, args.results / file_name(f"{size.name}_costs", args.device))
    except (OSError, ValueError) as error:
        parser.error(str(error))

    failures = 0
    if not args.report:
        session, chosen = papers.open_session(parser, args), args.layers or layers
        if "train" in args.parts:
            jobs = papers.warm_ups([*ledgers.values()], chosen, session)
            papers.compile_ahead(jobs + _test_warm_ups(ledgers["text"], chosen, session), args, session)
            failures = papers.fill([*ledgers.values()], args, session)
        if "check" in args.parts:
            papers.compile_ahead(_check_warm_ups(costs, chosen), args, session)
            costs.fill(["cache", "check"], chosen, session.deadline)
        if "time" in args.parts:
            costs.fill(["time"], chosen, session.deadline)
    elif not (costs.parts or any(ledger.runs for ledger in ledgers.values())):
        parser.error(f"{args.results} holds no results of this study; run it without --report")

    report = Report(size, ledgers, costs)
    # A trial or a part of the study must not replace the manual's table.
    is_real = not args.trial and (args.backend, args.budget, args.results) == ("auto", 1, results.FOLDER)
    out = args.out or (FOLDER if is_real and report.is_whole else args.checkpoints)
    out.mkdir(parents=True, exist_ok=True)
    (out / "choosing.md").write_text(report.page(), encoding="utf-8")
    print(report.page())
    report.plot(out / "choosing.png")
    print(f"table and plot in {out / 'choosing.md'} and {out / 'choosing.png'}")
    return int(failures > 0) or exit_status(costs.run)


def _test_warm_ups(text: Ledger, layers: Sequence[str], session: Session) -> list[Job]:
    untested = {run.variant.layer: run.variant for run in text.missing(layers)}
    return _jobs({layer: partial(_reach_test, variant, session) for layer, variant in untested.items()})


def _check_warm_ups(costs: Costs, layers: Sequence[str]) -> list[Job]:
    shapes = {x: replace(costs.shape_of("check", x), layers=1) for x in costs.missing("check", layers)}
    return _jobs({x: partial(models.reach_training_kernels, x, shape) for x, shape in shapes.items()})


def _jobs(calls: Mapping[str, Callable[[], object]]) -> list[Job]:
    return [
        Job(f"{layer} on long rows", call, triton=layer not in ON_FLEX, other_compiler=layer in ON_FLEX)
        for layer, call in calls.items()
        if layer not in (*study.HYBRIDS, study.CONTROL)  # They have no kernels of their own.
    ]


def _reach_test(variant: Variant, session: Session) -> None:
    model, test = variant.build(session.backend).to(session.device).eval(), variant.tests["long"]
    score(model, replace(test, rows=min(test.rows, 16)), "warm-up", session.device)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.choosing", description=__doc__)
    papers.add_flags(parser)
    parser.set_defaults(device=None, results=None, processes=None)
    add = parser.add_argument
    add(
        "--parts", nargs="+", choices=_PARTS, default=_PARTS, help="default: all; only time needs an idle GPU"
    )
    add("--trial", action="store_true", help="try it on the CPU, at tiny sizes; writes to --checkpoints")
    add("--report", action="store_true", help="measure nothing: make the table and plot of what is stored")
    add("--out", type=Path, help="default: docs/generated for the whole study, else --checkpoints")
    return parser
