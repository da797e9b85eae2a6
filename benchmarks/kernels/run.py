"""Take chosen rows and sides through compiling, checking and timing."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from functools import lru_cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any, Protocol

import torch

from benchmarks.harness import results, timing, warmup
from benchmarks.harness.results import Record
from benchmarks.harness.worker import JobFailed, Worker, importing_from
from benchmarks.kernels.check import Check
from benchmarks.kernels.problem import Problem
from benchmarks.kernels.rows import ROWS, Row
from benchmarks.kernels.sides import DEFAULT_SIDES, SIDES, Side


class Timed(Protocol):
    def passes(self, side: Side) -> dict[str, Callable[[], object]]: ...


class Judge(Protocol):
    def judge(self, side: Side) -> Record: ...


@dataclass(frozen=True)
class Suite:
    """One benchmark: its rows and sides, how a row's problem is drawn, and how that problem is checked."""

    name: str
    subject: str
    rows: tuple[Row, ...]
    sides: tuple[str, ...]
    default_sides: tuple[str, ...]
    draw: Callable[[Row, torch.device], Timed]
    check: Callable[[Any], Judge]
    warm_up_tokens: int = 4096
    """Short rows let every compiling process fit on the card. The batch size stays: peers compile for it."""
    warm_up_processes: int = 16


KERNELS = Suite("kernels", "the ops", ROWS, tuple(SIDES), DEFAULT_SIDES, Problem.draw, Check)


@dataclass(frozen=True)
class Settings:
    device: str = "cuda"
    tune_ms: float = 12
    timeout: float = 420
    profile: bool = False


def by_folder(sides: Sequence[str]) -> dict[str, list[str]]:
    """``fla@FOLDER`` is fla on the Triton in that folder. Plain names go under the empty string."""
    folders: dict[str, list[str]] = {}
    for name, _, folder in (side.partition("@") for side in sides):
        folders.setdefault(folder, []).append(name)
    return folders


def compile_rows(
    rows: Sequence[Row], sides: Sequence[str], settings: Settings, processes: int, suite: Suite = KERNELS
) -> int:
    """Compile in parallel what the rows need, and return the number of Triton kernels reached."""
    kernels = 0
    for folder, names in by_folder(sides).items():
        with importing_from(folder):
            kernels += warmup.warm(_jobs(rows, names, settings, suite), processes, settings.timeout)
    return kernels


def _jobs(rows: Sequence[Row], sides: Sequence[str], settings: Settings, suite: Suite) -> list[warmup.Job]:
    jobs = []
    for row in rows:
        for name in sides:
            side = SIDES[name]
            if not side.unsupported(row):
                # A side without Triton kernels runs in one process only, and may plan by the length.
                shape = row.shortened(suite.warm_up_tokens) if side.uses_triton else row
                call = partial(_reach_kernels, shape, name, settings.device, suite)
                jobs.append(warmup.Job(f"{name} on {row.name}", call, side.uses_triton, side.uses_tilelang))
    return jobs


def time_rows(
    rows: Sequence[Row],
    sides: Sequence[str],
    settings: Settings,
    header: Record,
    path: Path,
    suite: Suite = KERNELS,
) -> Record:
    """Measure every side on every row, saving the run to `path` after each row."""
    folders, names = by_folder(sides), list(dict.fromkeys(side.partition("@")[0] for side in sides))
    run = header | {"suite": suite.name, "settings": asdict(settings), "sides": names, "rows": []}
    to_profile = []
    with ExitStack() as stack:
        workers = {folder: stack.enter_context(Worker(settings.timeout, folder)) for folder in folders}
        for row in rows:
            found: dict[str, list[Record]] = {name: [] for name in names}
            progress = []
            for folder, worker in workers.items():
                for side in folders[folder]:
                    start = time.monotonic()
                    found[side].append(result := _measure_in(worker, row, side, settings, suite))
                    if settings.profile and SIDES[side].ours and result["status"] == "ok":
                        to_profile.append((result, worker, partial(_profile, row, side, settings, suite)))
                    if result["status"] != "unsupported":
                        progress.append(f"{side} {_outcome(result)} [{time.monotonic() - start:.0f} s]")
            best = {side: _fastest(tries, SIDES[side].ours) for side, tries in found.items()}
            run["rows"].append(asdict(row) | {"attention_flops": row.attention_flops(), "sides": best})
            results.save(run, path)
            print(f"{row.name}: {', '.join(progress)}", flush=True)
        # These come last, since torch's profiler stays attached and slows every later launch.
        for result, worker, job in to_profile:
            result["profile"] = worker.run(job)
            results.save(run, path)
    return run


def _fastest(tries: list[Record], is_ours: bool) -> Record:
    """Of one side's results on several Tritons, that with the best training time. Ours must pass on all."""
    passed = sorted((x for x in tries if x["status"] == "ok"), key=lambda x: x["forward_backward"]["ms"])
    failed = [x for x in tries if x["status"] != "ok"]
    best, *others = failed + passed if is_ours else passed + failed
    if others:
        best["others"] = others  # in place, since its profile is added later
    return best


def succeeded(run: Record) -> bool:
    """Whether every seqmix result was right and was timed."""
    ours = (result for row in run["rows"] for side, result in row["sides"].items() if SIDES[side].ours)
    return all(result["status"] == "ok" for result in ours)


def measure(row: Row, name: str, settings: Settings, suite: Suite = KERNELS) -> Record:
    """Check one side on one row, then time it unless it is ours and wrong."""
    side, device = SIDES[name], torch.device(settings.device)
    if device.type == "cuda":
        timing.set_autotune_duration(settings.tune_ms)
        torch.cuda.empty_cache()
    problem, check = _prepare(suite, row, device)
    result = check.judge(side)
    if side.ours and result["over_limit"]:
        return {"status": "wrong", **result}
    costs = {phase: timing.cost(call, device) for phase, call in problem.passes(side).items()}
    if side.uses_triton:
        result["triton"] = metadata.version("triton")
    # Another Triton's process may be next on the GPU.
    torch.cuda.empty_cache()
    return {"status": "ok", **costs, **result}


def _profile(row: Row, side: str, settings: Settings, suite: Suite) -> list[timing.KernelTime]:
    device = torch.device(settings.device)
    return timing.profile(suite.draw(row, device).passes(SIDES[side])["forward_backward"], device)


def _measure_in(worker: Worker, row: Row, side: str, settings: Settings, suite: Suite) -> Record:
    if reason := SIDES[side].unsupported(row):
        return {"status": "unsupported", "reason": reason}
    try:
        return worker.run(partial(measure, row, side, settings, suite))
    except JobFailed as error:
        return {"status": "failed", "reason": str(error)}


@lru_cache(maxsize=1)
def _prepare(suite: Suite, row: Row, device: torch.device) -> tuple[Timed, Judge]:
    """All sides of a row share its inputs and its exact result."""
    problem = suite.draw(row, device)
    return problem, suite.check(problem)


def _reach_kernels(row: Row, side: str, device: str, suite: Suite) -> None:
    torch.cuda.empty_cache()
    for call in suite.draw(row, torch.device(device)).passes(SIDES[side]).values():
        call()


def _outcome(result: Record) -> str:
    if result["status"] != "ok":
        return result["status"].upper()
    return f"{result['forward']['ms']:.2f}/{result['forward_backward']['ms']:.2f} ms"
