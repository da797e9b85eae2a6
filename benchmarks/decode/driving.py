"""Running and timing cached steps."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import timing
from benchmarks.harness.results import Record
from seqmix.layers import Cache, MixContext
from seqmix.models.generation import GraphedStep
from seqmix.testing.accuracy import LINEAR_OPS, Tensors


@dataclass(frozen=True)
class Shape:
    device: str = "cuda"
    batch: int = 8
    delta_batch: int = 128
    heads: int = 16
    head_dim: int = 128
    contexts: tuple[int, ...] = (4096, 32768)
    steps: int = 256
    """Timed steps, half before the context length and half after. PaTH folds once in 64."""
    drift_steps: int = 4096


class Wrong(Exception):
    """A seqmix result is off, so its time would mean nothing."""


def checked(error: float, limit: float) -> float:
    if not error <= limit:
        raise Wrong(f"the error is {error:.3g}, over the limit of {limit:.3g}")
    return error


class CachedOp:
    """An op with a cache of its own and no layer around it. `op` is one of `accuracy.MIXING_OPS`."""

    def __init__(self, op: str, batch: int, max_length: int | None = None, max_rollback: int = 0) -> None:
        self.op, self._owner = LINEAR_OPS.get(op, op), nn.Module()
        self.cache = Cache(self._owner, batch, max_length=max_length, max_rollback=max_rollback)

    def __call__(self, inputs: Tensors, **options: Any) -> Tensor:
        return self.run(lambda context: getattr(context, self.op)(**inputs, **options), inputs["v"])

    def run(self, mix: Callable[[MixContext], Tensor], like: Tensor) -> Tensor:
        """One cached call on as many rows and tokens as `like` has."""
        with torch.no_grad(), self.cache._feeding(self._owner, like, None) as decode:
            return mix(MixContext(like.shape, like.device, decode=decode))


def cut(inputs: Tensors, start: int, stop: int) -> Tensors:
    return {name: x[:, start:stop].contiguous() for name, x in inputs.items()}


def cache_bytes(cache: Cache) -> int:
    return sum(x.nbytes for x in cache._states.flat().values())


def replayer(call: Callable[[], Any], device: torch.device) -> Callable[[], Any]:
    """Run `call` twice, and return what runs it again: on a GPU, the bare replay of a graph."""
    if device.type != "cuda":
        call()
        call()
        return call
    step, unused = GraphedStep(lambda _: call()), torch.zeros(1, device=device)
    step(unused)
    step(unused)
    return step.replay


def mean_us(call: Callable[[], object], count: int, device: torch.device) -> float:
    """Wall-clock time a call, over `count` calls with no wait between them."""
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        call()
    wait()
    return 1e6 * (time.perf_counter() - start) / count


def graph_us(call: Callable[[], object], count: int, device: torch.device) -> float:
    """`mean_us` of a graph, for a call that can be repeated at will."""
    replay = replayer(call, device)
    return min(mean_us(replay, count, device) for _ in range(2))


def measure(part: Callable[[Shape], Record], shape: Shape) -> Record:
    if shape.device == "cuda":
        timing.set_autotune_duration(12)
        torch.cuda.empty_cache()
    figures = part(shape)
    json.dumps(figures, allow_nan=False)  # An error that is not finite fails this part, and not the run.
    return figures
