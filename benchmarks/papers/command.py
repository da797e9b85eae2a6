"""Run the papers' experiments. A command that was stopped or killed goes on when it is given again."""

import argparse
import math
import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from itertools import product
from pathlib import Path

import torch

from benchmarks.harness import results, warmup
from benchmarks.harness.flags import positive
from benchmarks.papers.experiment import Experiment
from benchmarks.papers.ledger import Ledger, file_name
from benchmarks.papers.pool import Pool
from benchmarks.papers.tasks import EXPERIMENTS
from benchmarks.papers.trainer import Session, reach_kernels
from seqmix.ops.backends import BACKENDS

_COMPILE_SECONDS = 180


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    parser.add_argument("experiments", nargs="+", choices=[*EXPERIMENTS, "all"])
    add_flags(parser)
    args = parser.parse_args(argv)
    session = open_session(parser, args)
    names = list(EXPERIMENTS) if "all" in args.experiments else dict.fromkeys(args.experiments)
    ledgers = open_ledgers(parser, args, [EXPERIMENTS[name] for name in names])
    compile_ahead(warm_ups(ledgers, args.layers, session), args, session)
    return int(fill(ledgers, args, session) > 0)


def open_session(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Session:
    """The clock of `--minutes` starts here."""
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    # CUDA otherwise feeds all streams through eight queues. The child processes inherit this.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    graphs = args.device == "cuda" and args.backend != "reference" and not args.eager
    deadline = time.time() + 60 * args.minutes
    return Session(torch.device(args.device), args.backend, graphs, args.checkpoints, deadline)


def open_ledgers(
    parser: argparse.ArgumentParser, args: argparse.Namespace, experiments: Sequence[Experiment]
) -> list[Ledger]:
    known = sorted({variant.layer for experiment in experiments for variant in experiment.variants})
    if unknown := set(args.layers) - set(known):
        parser.error(f"--layers must be among {', '.join(map(repr, known))}, got {min(unknown)!r}")
    try:
        return [
            Ledger(
                experiment.scaled(args.budget),
                args.results / file_name(experiment.name, args.device, args.backend, args.budget),
            )
            for experiment in experiments
        ]
    except (OSError, ValueError) as error:
        parser.error(str(error))


def warm_ups(ledgers: Sequence[Ledger], layers: Sequence[str], session: Session) -> list[warmup.Job]:
    jobs = {
        (ledger.path, run.variant.layer): warmup.Job(
            run.variant.name, partial(reach_kernels, run.variant, session.backend, session.device)
        )
        for ledger in ledgers
        for run in ledger.missing(layers)
    }
    return list(jobs.values())


def compile_ahead(jobs: Sequence[warmup.Job], args: argparse.Namespace, session: Session) -> None:
    """Share the compiling among all cores. Left to the training process, it would take one."""
    if jobs and args.device == "cuda" and args.backend in ("auto", "triton") and not args.no_warmup:
        started = time.time()
        seconds = min(_COMPILE_SECONDS, session.deadline - started)
        kernels = warmup.warm(jobs, args.compilers, seconds)
        print(f"{kernels} kernels are compiled in {time.time() - started:.0f} s", file=sys.stderr, flush=True)


def fill(ledgers: Sequence[Ledger], args: argparse.Namespace, session: Session) -> int:
    """Train what is missing, and return how many groups of runs failed.

    Every experiment's first seed comes first, so a command that is stopped has left out no whole task.
    """
    started = time.time()
    faulty: set[str] = set()  # layers that have failed alone, and join no group again
    with Pool(args.processes) as pool:
        for seeds, ledger in product((1, math.inf), ledgers):
            side_by_side = args.side_by_side or (ledger.experiment.side_by_side if session.graphs else 1)
            failures, layers = (
                pool.failures,
                {run.variant.layer for run in ledger.missing(args.layers, seeds)},
            )
            if sound := sorted(layers - faulty):
                ledger.fill(session, sound, side_by_side, pool.carry_out, seeds)
            # One run's fault must not cost its group.
            if side_by_side > 1 and (pool.failures > failures or layers & faulty):
                ledger.fill(session, args.layers, 1, pool.carry_out, seeds)
                faulty |= {run.variant.layer for run in ledger.missing(args.layers, seeds)}
            state = (
                "unfinished; give the same command again to go on" if ledger.missing(args.layers) else "done"
            )
            if seeds > 1:
                seconds = time.time() - started
                print(f"{ledger.path}: {len(ledger.runs)} runs after {seconds:.0f} s, {state}", flush=True)
    return pool.failures


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--layers", nargs="+", default=[], metavar="LAYER", help="only these rows of the tables")
    add("--minutes", type=positive(float), default=math.inf, help="save and stop after this long")
    add("--backend", choices=BACKENDS, default="auto", help="any other gets a result file of its own")
    add("--budget", type=positive(float), default=1, help="multiply the steps; likewise")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--eager", action="store_true", help="do without CUDA graphs; add --processes to fill the card")
    add("--processes", type=positive(int), default=1, help="processes that train at once")
    add("--side-by-side", type=int, choices=range(1, 33), metavar="RUNS", help="in each process, up to 32")
    cores = min(os.cpu_count() or 1, 16)
    add("--compilers", type=positive(int), default=cores, help="processes that compile ahead, on the card")
    add("--no-warmup", action="store_true", help="do not compile ahead, as when Triton's cache is warm")
    add("--results", type=Path, default=results.FOLDER, help="default: benchmarks/results")
    add("--checkpoints", type=Path, default=Path("runs/papers"), help="default: runs/papers")
