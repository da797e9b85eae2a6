"""A benchmark made of named parts, each of which returns a few figures."""

import argparse
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path

import torch

from benchmarks.harness import results
from benchmarks.harness.results import Record
from benchmarks.harness.worker import JobFailed, Worker


def choose(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """The names that match any of the glob patterns, or all of them if there is no pattern."""
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            raise ValueError(f"no part matches {pattern!r}; choose from {', '.join(names)}")
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns or ["*"])]


def start(
    suite: str, description: str | None, names: Collection[str], argv: Sequence[str] | None
) -> tuple[list[str], Record, Path]:
    """Read a GPU benchmark's command line: the chosen parts, the run that they will fill, and its file."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{suite}", description=description)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"glob patterns of: {'; '.join(names)}")
    parser.add_argument("--out", type=Path, help="the JSON file to write (default: a new one in results)")
    args = parser.parse_args(argv)
    try:
        chosen = choose(names, args.parts)
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("no CUDA device")
    run = results.environment(torch.device("cuda")) | {"suite": suite, "parts": {}}
    return chosen, run, args.out or results.default_path(suite, run)


def exit_status(run: Record) -> int:
    return 0 if all(part["status"] == "ok" for part in run["parts"].values()) else 1


def run_parts(
    parts: Mapping[str, Callable[[], Record]],
    run: Record,
    path: Path,
    timeout: float,
    deadline: float = math.inf,
) -> None:
    """Add each part's figures, or why it failed, to `run["parts"]`, and save the run after each.

    No part begins after `deadline`, on the clock of `time.time`.
    """
    with Worker(timeout) as worker:
        for name, part in parts.items():
            if time.time() >= deadline:
                return
            begun = time.monotonic()
            try:
                figures = {"status": "ok", **worker.run(part)}
            except JobFailed as error:
                figures = {"status": "failed", "reason": str(error)}
            run["parts"][name] = figures
            results.save(run, path)
            print(f"{name}: {figures} [{time.monotonic() - begun:.0f} s]", flush=True)
