"""Time and peak memory of one call, and where its time goes."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import TypedDict

import torch
from torch.profiler import ProfilerActivity

MIN_REPEATS = 3
TIMED_MS = 100


class Cost(TypedDict):
    ms: float
    """The median time."""
    peak_bytes: int | None
    """The most memory held at once, above what was held before the call. None on a CPU."""


class KernelTime(TypedDict):
    kernel: str
    launches: float
    ms: float
    """Of all its launches in one call."""


def cost(call: Callable[[], object], device: torch.device) -> Cost:
    """Measure `call`, which must have run once already so that compiling and tuning are over."""
    if device.type != "cuda":
        return Cost(ms=statistics.median(_wall_ms(call) for _ in range(MIN_REPEATS)), peak_bytes=None)

    from triton.testing import do_bench

    def call_and_wait() -> None:
        call()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    call_and_wait()
    peak = torch.cuda.max_memory_allocated() - held

    # do_bench takes a duration, and would time a slow call only once.
    duration = max(TIMED_MS, (MIN_REPEATS + 0.5) * _wall_ms(call_and_wait))
    return Cost(ms=do_bench(call, rep=duration, return_mode="median"), peak_bytes=peak)


def profile(call: Callable[[], object], device: torch.device) -> list[KernelTime]:
    """The GPU kernels of `call`, slowest first. On a CPU, torch's operators stand in for them."""
    on_gpu = device.type == "cuda"
    with torch.profiler.profile(
        activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]
    ) as run:
        for _ in range(MIN_REPEATS):
            call()
        if on_gpu:
            torch.cuda.synchronize()
    times = []
    for event in run.key_averages():
        if event.device_type.name == device.type.upper():
            microseconds = event.self_device_time_total if on_gpu else event.self_cpu_time_total
            launches, ms = event.count / MIN_REPEATS, microseconds / MIN_REPEATS / 1e3
            times.append(KernelTime(kernel=event.key, launches=launches, ms=ms))
    return sorted(times, key=lambda entry: -entry["ms"])


def host_ms(call: Callable[[], object], repeats: int = 10) -> float:
    """The median time until `call` returns, in bursts too short to fill the GPU's queue of launches."""
    times = []
    for _ in range(5):
        torch.cuda.synchronize()
        times += [_wall_ms(call) for _ in range(repeats)]
    torch.cuda.synchronize()
    return statistics.median(times)


def set_autotune_duration(ms: float) -> None:
    """Make Triton's autotuner time each candidate for `ms`, where its own default is 100.

    The peers try over a thousand candidates on a full run. Winners persist in the Triton cache.
    """
    from triton.runtime.autotuner import Autotuner
    from triton.testing import do_bench

    Autotuner.do_bench = staticmethod(partial(do_bench, warmup=ms / 4, rep=ms))


def _wall_ms(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)
