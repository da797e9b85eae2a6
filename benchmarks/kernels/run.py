"""Take chosen rows and sides through compiling, checking and timing."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from pathlib import Path

import torch

from benchmarks.harness import results, timing, warmup
from benchmarks.harness.results import Record
from benchmarks.harness.worker import JobFailed, Worker
from benchmarks.kernels.check import Check
from benchmarks.kernels.problem import Problem
from benchmarks.kernels.rows import Row
from benchmarks.kernels.sides import SIDES

WARM_UP_TOKENS = 4096
"""Short rows let every compiling process fit on the card. The batch size stays: peers compile for it."""


@dataclass(frozen=True)
class Settings:
    device: str = "cuda"
    tune_ms: float = 12
    timeout: float = 420


def compile_rows(rows: Sequence[Row], sides: Sequence[str], settings: Settings, processes: int) -> int:
    """Compile in parallel what the rows need, and return the number of Triton kernels reached."""
    jobs = []
    for row in rows:
        for name in sides:
            side = SIDES[name]
            if not side.unsupported(row):
                # A side without Triton kernels runs in one process only, and may plan by the length.
                shape = row.shortened(WARM_UP_TOKENS) if side.uses_triton else row
                call = partial(_reach_kernels, shape, name, settings.device)
                jobs.append(
                    warmup.Job(f"{name} on {row.name}", call, side.uses_triton, side.uses_tilelang(row))
                )
    return warmup.warm(jobs, processes, settings.timeout)


def time_rows(
    rows: Sequence[Row], sides: Sequence[str], settings: Settings, header: Record, path: Path
) -> Record:
    """Measure every side on every row, saving the run to `path` after each row."""
    run = header | {"settings": asdict(settings), "sides": list(sides), "rows": []}
    with Worker(settings.timeout) as worker:
        for row in rows:
            record = asdict(row) | {"attention_flops": row.attention_flops(), "sides": {}}
            progress = []
            for side in sides:
                start = time.monotonic()
                result = record["sides"][side] = _measure_in(worker, row, side, settings)
                if result["status"] != "unsupported":
                    progress.append(f"{side} {_outcome(result)} [{time.monotonic() - start:.0f} s]")
            run["rows"].append(record)
            results.save(run, path)
            print(f"{row.name}: {', '.join(progress)}", flush=True)
    return run


def succeeded(run: Record) -> bool:
    """Whether every seqmix result was right and was timed."""
    ours = (result for row in run["rows"] for side, result in row["sides"].items() if SIDES[side].ours)
    return all(result["status"] == "ok" for result in ours)


def measure(row: Row, name: str, settings: Settings) -> Record:
    """Check one side on one row, then time it unless it is ours and wrong."""
    side, device = SIDES[name], torch.device(settings.device)
    if device.type == "cuda":
        timing.set_autotune_duration(settings.tune_ms)
        torch.cuda.empty_cache()
    problem, check = _prepare(row, device)
    result = check.judge(side)
    if side.ours and result["over_limit"]:
        return {"status": "wrong", **result}
    costs = {phase: timing.cost(call, device) for phase, call in problem.passes(side).items()}
    return {"status": "ok", **costs, **result}


def _measure_in(worker: Worker, row: Row, side: str, settings: Settings) -> Record:
    if reason := SIDES[side].unsupported(row):
        return {"status": "unsupported", "reason": reason}
    try:
        return worker.run(partial(measure, row, side, settings))
    except JobFailed as error:
        return {"status": "failed", "reason": str(error)}


@lru_cache(maxsize=1)
def _prepare(row: Row, device: torch.device) -> tuple[Problem, Check]:
    """All sides of a row share its inputs and its exact result."""
    problem = Problem.draw(row, device)
    return problem, Check(problem)


def _reach_kernels(row: Row, side: str, device: str) -> None:
    for call in Problem.draw(row, torch.device(device)).passes(SIDES[side]).values():
        call()


def _outcome(result: Record) -> str:
    if result["status"] != "ok":
        return result["status"].upper()
    return f"{result['forward']['ms']:.2f}/{result['forward_backward']['ms']:.2f} ms"
