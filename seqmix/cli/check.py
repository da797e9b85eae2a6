"""`seqmix check`: run the cases, in parallel processes on a GPU, and report errors beside budgets."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import torch
from tqdm import tqdm

from seqmix.cli.flags import Count, Device, Repeated, blaming, default, flat
from seqmix.ops.backends import HEAD_LIMITS, resolve_backend
from seqmix.testing.cases import DTYPES, OPS, Case, Finding, select
from seqmix.training.devices import device_name, pick_device

# The kernels fill every head up to one of these. The torch backend treats all sizes alike.
GPU_HEAD_SIZES, CPU_HEAD_SIZES = (64, 128, 256), (32,)

_MAX_HEAD_SIZE = 4096
_MAX_PROCESSES = 16
_BYTES_A_PROCESS = 3 * 2**30

if TYPE_CHECKING:
    _Op = str
    _Dtype = str
else:
    _Op, _Dtype = Literal[*OPS], Literal[*DTYPES]


class Outcome(NamedTuple):
    findings: Sequence[Finding] = ()
    crash: str | None = None

    @property
    def problems(self) -> list[str]:
        if self.crash is not None:
            return [self.crash]
        missed = [found for found in self.findings if not found.passed]
        return [f"{found.result} ({found.layout}) {_against_budget(found)}" for found in missed]


@dataclass(frozen=True, kw_only=True)
class Check:
    """Compare every kernel that this device would use with float64."""

    device: Device = None
    op: Annotated[Repeated[_Op], default("all")] = ()
    dtype: Annotated[Repeated[_Dtype], default("all")] = ()
    head_size: Annotated[Repeated[Count], default("64 128 256; on a CPU 32")] = ()
    """For keys and values, in every pairing."""
    processes: Annotated[Count | None, default("as many as fit")] = None
    """Cases to run at once."""

    def run(self) -> None:
        target, backend = _target(self.device)
        on_gpu = target.type == "cuda"
        precisions = [name for name in flat(self.dtype) or DTYPES if on_gpu or name != "tf32"]
        head_sizes = flat(self.head_size) or (GPU_HEAD_SIZES if on_gpu else CPU_HEAD_SIZES)
        if max(head_sizes) > _MAX_HEAD_SIZE:
            raise ValueError(f"--head-size must be at most {_MAX_HEAD_SIZE:,}, got {max(head_sizes):,}")
        cases = select(flat(self.op) or OPS, precisions, head_sizes)
        if not cases:
            limits = " and ".join(f"{limit} for {op}" for op, limit in HEAD_LIMITS.items())
            raise ValueError(
                f"nothing to check: head sizes go up to {limits}; tf32 needs those ops and a GPU"
            )

        versions = f"torch {torch.__version__}" + (
            f", triton {import_module('triton').__version__}" if on_gpu else ""
        )
        print(f"{device_name(target)}, {versions}: the {backend} backend against float64", flush=True)
        outcomes = _run_all(cases, target, backend, self.processes or _default_processes(target))
        print(_table(outcomes))
        for case, outcome in outcomes.items():
            for problem in outcome.problems:
                print(f"{' '.join(label for label in case.labels() if label != '-')}: {problem}")
        if failures := sum(bool(outcome.problems) for outcome in outcomes.values()):
            raise ValueError(f"{failures} of {len(cases)} cases failed")
        print(f"all {len(cases)} cases are within budget")


def _target(name: str | None) -> tuple[torch.device, str]:
    """The device, and the backend to check on it."""
    with blaming("--device"):
        device = pick_device(name)
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"only a CPU or a CUDA GPU can be checked, got {name!r}")
        wanted = "triton" if device.type == "cuda" else "torch"
        return device, resolve_backend(wanted, OPS[0], device, torch.float16, GPU_HEAD_SIZES[0])


def _default_processes(device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    fitting = torch.cuda.get_device_properties(device).total_memory // _BYTES_A_PROCESS
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, fitting, _MAX_PROCESSES), 1)


def _run_all(cases: list[Case], device: torch.device, backend: str, processes: int) -> dict[Case, Outcome]:
    with tqdm(total=len(cases), desc="checking", unit="case", smoothing=0, dynamic_ncols=True) as bar:
        if device.type == "cpu" and processes == 1:
            outcomes = {}
            for case in cases:
                outcomes[case] = _attempt(case, device, backend)
                bar.update()
            return outcomes
        threads = ThreadPoolExecutor(processes)
        idle: list[ProcessPoolExecutor] = []
        try:
            futures = {case: threads.submit(_attempt_apart, idle, case, device, backend) for case in cases}
            for _ in as_completed(futures.values()):
                bar.update()
        finally:
            threads.shutdown(cancel_futures=True)
            for process in idle:
                process.shutdown()
        return {case: future.result() for case, future in futures.items()}


def _attempt_apart(
    idle: list[ProcessPoolExecutor], case: Case, device: torch.device, backend: str
) -> Outcome:
    """Use an `idle` process, or a new one.

    Only one whose case passed is used again: after one bad address, every CUDA call in a process fails.
    """
    try:
        process = idle.pop()
    except IndexError:
        process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), initializer=_use_one_thread)
    try:
        outcome = process.submit(_attempt, case, device, backend).result()
    except BrokenProcessPool:
        outcome = Outcome(crash="its process died; if memory ran out, lower --processes")
    if outcome.problems:
        process.shutdown()
    else:
        idle.append(process)
    return outcome


def _use_one_thread() -> None:
    torch.set_num_threads(1)


def _attempt(case: Case, device: torch.device, backend: str) -> Outcome:
    try:
        return Outcome(case.run(device, backend))
    except Exception as error:  # a kernel that does not compile or launch is a finding too
        return Outcome(crash=f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")


def _table(outcomes: dict[Case, Outcome]) -> str:
    lines = [["op", "dtype", "head size", "with", "output / budget", "gradient / budget", ""]]
    for case, outcome in outcomes.items():
        outputs = [found for found in outcome.findings if not found.result.startswith("d")]
        gradients = [found for found in outcome.findings if found.result.startswith("d")]
        lines.append(
            [*case.labels(), _worst(outputs), _worst(gradients), "FAILED" if outcome.problems else "ok"]
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _worst(findings: list[Finding]) -> str:
    """The finding that uses most of its budget."""
    if not findings:
        return "-"
    worst = max(findings, key=lambda found: found.error / found.budget)
    return f"{_against_budget(worst)} {worst.result}"


def _against_budget(found: Finding) -> str:
    return f"{found.error:.1e} / {found.budget:.1e}"
