"""Fill the compilers' disk caches from many processes at once.

Every process walks through every job with Triton's launches switched off, and compiles only the kernels
that it claims first. The work is thus shared out kernel by kernel and, for an autotuned kernel, candidate
by candidate. Nothing is tuned here: timings taken on a shared card would pick bad candidates, and Triton
would store that choice on disk.
"""

import contextlib
import hashlib
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness.worker import describe


@dataclass(frozen=True)
class Job:
    """A picklable call that reaches the kernels to compile. Its results are garbage."""

    name: str
    call: Callable[[], object]
    triton: bool = True
    other_compiler: bool = False
    """Whether it reaches a compiler such as TileLang, whose work cannot be shared out by kernel."""


def warm(jobs: Sequence[Job], processes: int, timeout: float) -> int:
    """Compile what `jobs` need and return the number of Triton kernels reached.

    Whatever fails or is unfinished after `timeout` seconds is left to compile on first use.
    """
    context = multiprocessing.get_context("spawn")
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as folder:
        claims = Claims(Path(folder))
        workers = [context.Process(target=_work, args=(jobs, claims)) for _ in range(processes)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
            worker.join()
        return claims.count("kernel")


@dataclass(frozen=True)
class Claims:
    """Hands each named piece of work to the first process that asks for it."""

    folder: Path

    def take(self, kind: str, name: str) -> bool:
        try:
            (self.folder / f"{kind}-{hashlib.sha256(name.encode()).hexdigest()}").touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def count(self, kind: str) -> int:
        return len(list(self.folder.glob(f"{kind}-*")))


def _work(jobs: Sequence[Job], claims: Claims) -> None:
    def attempt(job: Job) -> None:
        try:
            job.call()
        except Exception as error:
            if claims.take("error", job.name):
                print(f"warm-up of {job.name} stopped: {describe(error)}", file=sys.stderr, flush=True)

    # These take longest, so each gets a process of its own before the Triton kernels are shared out.
    with _compiling_only(lambda kernel: False):
        for job in jobs:
            if job.other_compiler and claims.take("job", job.name):
                attempt(job)

    with _compiling_only(partial(claims.take, "kernel")):
        for job in jobs:
            if job.triton:
                attempt(job)


@contextlib.contextmanager
def _compiling_only(wanted: Callable[[str], bool]) -> Iterator[None]:
    """Make a Triton launch compile the kernel, if it is `wanted`, and run nothing."""
    from triton.runtime.autotuner import Autotuner, Config
    from triton.runtime.jit import JITFunction

    launch, compile_kernel = JITFunction.run, JITFunction._do_compile
    tune_and_launch, load_or_tune = Autotuner.run, Autotuner.check_disk_cache

    def skip_launch(function: JITFunction, *args: Any, **kwargs: Any) -> None:
        # Given the binary, seqmix's launcher would run it next time without coming here.
        launch(function, *args, **{**kwargs, "warmup": True})

    def compile_if_wanted(function: JITFunction, key: object, *args: Any, **kwargs: Any) -> None:
        if wanted(f"{function.cache_key} {key}"):
            # Candidates that do not fit the card are normal, and real errors come again on first use.
            with contextlib.suppress(Exception):
                # Loading the kernel also builds its C launcher, which is cached on disk too.
                compile_kernel(function, key, *args, **kwargs)._init_handles()

    def skip_timing(tuner: Autotuner, *args: Any, config: Config, **kwargs: Any) -> list[float]:
        tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        return [0.0]

    def store_nothing(tuner: Autotuner, key: object, configs: object, visit: Callable[[], None]) -> bool:
        """Use a winner that is already on disk. Failing that, visit all and leave before one is stored."""

        def visit_and_leave() -> None:
            visit()
            raise _Untuned

        with contextlib.suppress(_Untuned):
            return load_or_tune(tuner, key, configs, visit_and_leave)
        return False

    def forget_winners(tuner: Autotuner, *args: Any, **kwargs: Any) -> Any:
        # Variants of a kernel can share a tuning key, and each must be compiled for the eventual winner.
        tuner.cache.clear()
        return tune_and_launch(tuner, *args, **kwargs)

    with (
        mock.patch.multiple(JITFunction, run=skip_launch, _do_compile=compile_if_wanted),
        mock.patch.multiple(
            Autotuner, run=forget_winners, _bench=skip_timing, check_disk_cache=store_nothing
        ),
    ):
        yield


class _Untuned(Exception):
    """No winner is on disk for this tuning key."""
