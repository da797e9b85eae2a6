"""Run the papers' experiments. A command that was stopped or killed goes on when it is given again."""

import argparse
import math
import os
import sys
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness import results, warmup
from benchmarks.papers.flags import positive
from benchmarks.papers.ledger import Ledger, file_name
from benchmarks.papers.pool import Pool
from benchmarks.papers.tasks import EXPERIMENTS
from benchmarks.papers.trainer import Session, reach_kernels
from seqmix.ops.backends import BACKENDS

_COMPILE_SECONDS = 180


def main(argv: Sequence[str] | None = None) -> int:
    started, parser = time.time(), _parser()
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    names = list(EXPERIMENTS) if "all" in args.experiments else dict.fromkeys(args.experiments)
    known = sorted({variant.layer for name in names for variant in EXPERIMENTS[name].variants})
    if unknown := set(args.layers) - set(known):
        parser.error(f"--layers must be among {', '.join(map(repr, known))}, got {min(unknown)!r}")
    try:
        ledgers = [
            Ledger(
                EXPERIMENTS[name].scaled(args.budget),
                args.results / file_name(name, args.device, args.backend, args.budget),
            )
            for name in names
        ]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    # CUDA otherwise feeds all streams through eight queues. The child processes inherit this.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    on_kernels = args.device == "cuda" and args.backend in ("auto", "triton")
    graphs = args.device == "cuda" and args.backend != "reference" and not args.eager
    deadline = started + 60 * args.minutes
    session = Session(torch.device(args.device), args.backend, graphs, args.checkpoints, deadline)
    if on_kernels and not args.no_warmup:
        _compile(ledgers, args.layers, session)
    with Pool(args.processes) as pool:
        for ledger in ledgers:
            side_by_side = args.side_by_side or (ledger.experiment.side_by_side if graphs else 1)
            is_done = ledger.fill(session, args.layers, side_by_side, pool.carry_out)
            state = "done" if is_done else "unfinished; give the same command again to go on"
            seconds = time.time() - started
            print(f"{ledger.path}: {len(ledger.runs)} runs after {seconds:.0f} s, {state}", flush=True)
    return int(pool.failures > 0)


def _compile(ledgers: Sequence[Ledger], layers: Sequence[str], session: Session) -> None:
    """Share the compiling among all cores. Left to the training process, it would take one."""
    jobs = {
        (ledger.path, run.variant.layer): warmup.Job(
            run.variant.name, partial(reach_kernels, run.variant, session.backend, session.device)
        )
        for ledger in ledgers
        for run in ledger.experiment.missing(ledger.runs, layers)
    }
    if jobs:
        seconds = min(_COMPILE_SECONDS, session.deadline - time.time())
        kernels = warmup.warm(list(jobs.values()), min(os.cpu_count() or 1, 16), seconds)
        print(f"{kernels} kernels are compiled", file=sys.stderr, flush=True)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers", description=__doc__)
    add = parser.add_argument
    add("experiments", nargs="+", choices=[*EXPERIMENTS, "all"])
    add("--layers", nargs="+", default=[], metavar="LAYER", help="only these rows of the tables")
    add("--minutes", type=positive(float), default=math.inf, help="save and stop after this long")
    add("--backend", choices=BACKENDS, default="auto", help="any other gets a result file of its own")
    add("--budget", type=positive(float), default=1, help="multiply the steps; likewise")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--eager", action="store_true", help="do without CUDA graphs; add --processes to fill the card")
    add("--processes", type=positive(int), default=1, help="processes that train (default: 1)")
    add("--side-by-side", type=int, choices=range(1, 33), metavar="RUNS", help="in each process, up to 32")
    add("--no-warmup", action="store_true", help="do not compile ahead, as when Triton's cache is warm")
    add("--results", type=Path, default=results.FOLDER, help="default: benchmarks/results")
    add("--checkpoints", type=Path, default=Path("runs/papers"), help="default: runs/papers")
    return parser
