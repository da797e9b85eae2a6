"""Child processes for groups of runs, so that a fault on the GPU loses one group and not the rest."""

import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from queue import LifoQueue

from benchmarks.harness.results import Record
from benchmarks.harness.worker import JobFailed, Worker
from benchmarks.papers.ledger import Job

_WEEK = 7 * 24 * 3600  # jobs watch the deadline themselves


class Pool(ExitStack):
    """Harness workers, each with a thread that waits for it. A process starts when it is first needed."""

    def __init__(self, processes: int) -> None:
        super().__init__()
        self.failures = 0
        self._idle: LifoQueue[Worker] = LifoQueue()
        for _ in range(processes):
            self._idle.put(self.enter_context(Worker(_WEEK)))
        self._threads = ThreadPoolExecutor(processes)
        self.callback(self._threads.shutdown, wait=False, cancel_futures=True)

    def carry_out(self, jobs: Sequence[Job]) -> Iterator[dict[str, Record]]:
        """Yield the jobs' results as they come. Failures are printed and counted."""
        for future in as_completed([self._threads.submit(self._run, job) for job in jobs]):
            try:
                yield future.result()
            except JobFailed as error:
                self.failures += 1
                print(f"  a group of runs failed: {error}", file=sys.stderr, flush=True)

    def _run(self, job: Job) -> dict[str, Record]:
        worker = self._idle.get()
        try:
            return worker.run(job)
        except JobFailed:
            worker.stop()  # A failed capture leaves torch's generator and allocator in mid-capture.
            raise
        finally:
            self._idle.put(worker)
