"""Real processes that form a gloo group on loopback once, and then run one function after another."""

import multiprocessing.forkserver
import os
import sys
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from unittest import mock

import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

_PATIENCE = 240  # seconds
# The server imports these once for all its children. They import seqmix themselves, from this sys.path.
_PRELOADED = ["torch", "torch._dynamo", "torch.distributed.checkpoint.state_dict", "pytest"]


class RankDied(Exception):
    pass


class Group:
    """`size` ranks as torchrun would start them, or for None one plain process. A failure restarts them."""

    def __init__(self, size):
        self.size, self._workers = size, {}

    def run(self, function, *arguments, **keywords):
        """Call `function` on every rank, and return what rank 0 got."""
        if not self._workers:
            self._start()
        results = {}
        try:
            for pipe in self._workers:
                pipe.send((function, arguments, keywords))
            while waiting := self._workers.keys() - results.keys():
                ready = wait(waiting, _PATIENCE)
                assert ready, "the ranks hang"
                results |= {pipe: self._receive(pipe) for pipe in ready}
                for failure, _ in results.values():
                    assert failure is None, failure
        except BaseException:
            self.close()
            raise
        return results[next(iter(self._workers))][1]

    def close(self):
        for pipe, process in self._workers.items():
            process.kill()
            process.join()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = {}

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
        with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):  # CUDA does not survive a fork
            multiprocessing.forkserver.ensure_running()
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size or 1):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, self.size, self._folder.name)
            self._workers[ours] = context.Process(target=_serve, args=arguments, daemon=True)
            self._workers[ours].start()
            theirs.close()

    def _receive(self, pipe):
        try:
            return pipe.recv()
        except EOFError:
            self._workers[pipe].join()
            raise RankDied(self._workers[pipe].exitcode) from None


def launcher_variables(rank, size):
    return {
        **{"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)},
        **{"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK},
    }


def _serve(pipe, rank, size, folder):
    torch.set_num_threads(1)
    if size:
        os.environ.update(launcher_variables(rank, size))
        store = dist.FileStore(f"{folder}/store", size)
        timeout = timedelta(seconds=_PATIENCE)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments, keywords = pipe.recv()
        try:
            pipe.send((None, function(*arguments, **keywords)))
        except BaseException:
            pipe.send((f"rank {rank}: {traceback.format_exc()}", None))
