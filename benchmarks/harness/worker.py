"""A child process for measurements, so that a crash or a hang loses one figure and not the run.

Catching exceptions is not enough: after an illegal memory access, every later CUDA call in the
process fails.
"""

import contextlib
import multiprocessing
import sys
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Self, TypeVar

import torch

T = TypeVar("T")


class JobFailed(Exception):
    """A job raised, hung or took its process down."""


@contextlib.contextmanager
def importing_from(folder: str) -> Iterator[None]:
    """Processes that are spawned meanwhile look for packages in `folder` first, if it is not empty."""
    before, sys.path = sys.path, [folder, *sys.path] if folder else sys.path
    try:
        yield
    finally:
        sys.path = before


class Worker:
    """Runs picklable jobs one at a time in one child process, which is replaced when it breaks."""

    def __init__(self, timeout: float, folder: str = "") -> None:
        self._timeout, self._folder = timeout, folder
        self._child: tuple[BaseProcess, Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run(self, job: Callable[[], T]) -> T:
        """Return what `job` returns, or raise `JobFailed`."""
        process, pipe = self._child or self._start()
        try:
            pipe.send(job)
            if not pipe.poll(self._timeout):
                self.stop()
                raise JobFailed(f"no result after {self._timeout:g} s")
            value, error, usable = pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            raise JobFailed(f"the process died with exit code {process.exitcode}") from None
        if not usable:
            self.stop()
        if error is not None:
            raise JobFailed(error)
        return value

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        with importing_from(self._folder):
            process.start()
        theirs.close()
        self._child = process, ours
        return self._child

    def stop(self) -> None:
        """The next job gets a fresh process."""
        if self._child is not None:
            process, pipe = self._child
            self._child = None
            pipe.close()
            process.join(timeout=2)
            process.kill()
            process.join()


def describe(error: BaseException) -> str:
    """One line about an exception."""
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:400]


def _serve(pipe: Connection) -> None:
    while True:
        try:
            job = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send((job(), None, True))
        except Exception as error:
            traceback.print_exc(limit=-4)
            pipe.send((None, describe(error), _cuda_is_usable()))


def _cuda_is_usable() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
