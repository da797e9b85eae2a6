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
# The server imports these once for all its children.
_PRELOADED = ["torch._dynamo", "seqmix.cli.train", "seqmix.distributed.shards", "tests.distributed.support"]


class RankDied(Exception):
    pass


class Group:
    """`size` ranks as torchrun would start them, or for None one plain process. A failure restarts them.

    Only ranks that `sees_gpu` can use CUDA, and they are slow to start.
    """

    def __init__(self, size, sees_gpu=False):
        self.size, self._sees_gpu, self._workers = size, sees_gpu, {}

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
        context = multiprocessing.get_context("spawn") if self._sees_gpu else _fork_server()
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


def _fork_server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    # CUDA does not survive a fork, and the server does not take this process's sys.path by itself.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="", PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    return context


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
