"""A benchmark made of named parts, each of which returns a few figures."""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.results import Record
from benchmarks.harness.worker import JobFailed, Worker


def choose(names: Collection[str], patterns: Sequence[str]) -> list[str]:
    """The names that match any of the glob patterns, or all of them if there is no pattern."""
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in names):
            raise ValueError(f"no part matches {pattern!r}; choose from {', '.join(names)}")
    return [name for name in names if any(fnmatch(name, pattern) for pattern in patterns or ["*"])]


def run_parts(parts: Mapping[str, Callable[[], Record]], run: Record, path: Path, timeout: float) -> None:
    """Add each part's figures, or why it failed, to `run["parts"]`, and save the run after each."""
    with Worker(timeout) as worker:
        for name, part in parts.items():
            start = time.monotonic()
            try:
                figures = {"status": "ok", **worker.run(part)}
            except JobFailed as error:
                figures = {"status": "failed", "reason": str(error)}
            run["parts"][name] = figures
            results.save(run, path)
            print(f"{name}: {figures} [{time.monotonic() - start:.0f} s]", flush=True)
