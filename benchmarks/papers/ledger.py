"""An experiment's result file, and the work of filling it."""

import math
import sys
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.results import Record
from benchmarks.papers.experiment import Experiment, Run
from benchmarks.papers.trainer import Session, train

FORMAT_VERSION = 1

Job = Callable[[], dict[str, Record]]


def file_name(experiment: str, device: str, backend: str = "auto", budget: float = 1) -> str:
    """A trial never has the name of the real thing."""
    trial = ("" if backend == "auto" else f"-{backend}") + ("" if budget == 1 else f"-x{budget:g}")
    return f"papers-{experiment}-{device}{trial}.json"


class Ledger:
    """The finished runs of one experiment, by name. The file is replaced whole as each group of them ends."""

    def __init__(self, experiment: Experiment, path: Path) -> None:
        self.experiment, self.path = experiment, path
        self._header = {"format_version": FORMAT_VERSION, "setup": experiment.setup()}
        self.runs: dict[str, Record] = {}
        if path.exists():
            try:
                stored = results.load(path)
                header, self.runs = {key: stored[key] for key in self._header}, stored["runs"]
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{path} is not a result file of these experiments ({error!r})") from error
            if header != self._header:
                raise ValueError(f"{path} was made with another set-up; move it away to start again")

    def missing(self, layers: Sequence[str], seeds: float = math.inf) -> list[Run]:
        return [run for run in self.experiment.missing(self.runs, layers) if run.seed < seeds]

    def fill(
        self,
        session: Session,
        layers: Sequence[str],
        side_by_side: int,
        carry_out: Callable[[Sequence[Job]], Iterable[dict[str, Record]]],
        seeds: float = math.inf,
    ) -> bool:
        """Try each missing run of the first `seeds` once, for `layers` or all. Return if none is left."""
        # Checkpoints of another set-up must not be taken up.
        folder = f"{self.path.stem}-{zlib.crc32(repr(self._header).encode()):08x}"
        session = replace(session, checkpoints=session.checkpoints / folder)
        tried: set[str] = set()
        while True:
            missing = self.missing(layers, seeds)
            runs = [run for run in missing if run.name not in tried]
            if not runs:
                return not missing
            tried.update(run.name for run in runs)
            groups = [runs[i : i + side_by_side] for i in range(0, len(runs), side_by_side)]
            for finished in carry_out([partial(train, group, session) for group in groups]):
                self._add(finished)

    def _add(self, finished: dict[str, Record]) -> None:
        if finished:
            self.runs |= finished
            results.save({**self._header, "runs": dict(sorted(self.runs.items()))}, self.path)
        for name, record in finished.items():
            print(f"  {name}: validation loss {record['validation_loss']}", file=sys.stderr, flush=True)
