"""The time of a training step and the size of the cache, of models as the zoo builds them.

Only the timing needs an idle card. The check of the step against float64 is a part of its own, and leaves
the compilers' caches ready for the timing.
"""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.choosing.study import mlp_width, pattern_of
from benchmarks.decode.driving import mean_us, measure
from benchmarks.harness import results
from benchmarks.harness.parts import run_parts
from benchmarks.harness.results import Record
from benchmarks.zoo import models
from benchmarks.zoo.shape import Shape

# On long rows these go through `torch.compile`, whose work holds for one shape and cannot be shared out.
ON_FLEX = ("fire", "t5")

_TIMEOUT = 240
_TIMED_STEPS = 5


class Costs:
    """A result file with parts such as "time rope". Only those that failed are measured again."""

    def __init__(self, shape: Shape, path: Path) -> None:
        self.shape, self.path = shape, path
        header = {"suite": "choosing", "shape": asdict(shape)}
        try:
            self.run = results.load(path) if path.exists() else {**header, "parts": {}}
            stored, self.parts = {key: self.run[key] for key in header}, self.run["parts"]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a result file of this study ({error!r})") from error
        if stored != header:
            raise ValueError(f"{path} was made with another set-up; move it away to start again")

    def figures(self, kind: str, layer: str) -> Record | None:
        part = self.parts.get(f"{kind} {pattern_of(layer)}", {})
        return part if part.get("status") == "ok" else None

    def missing(self, kind: str, layers: Sequence[str]) -> list[str]:
        """Patterns, with the slowest to compile last."""
        patterns = dict.fromkeys(pattern_of(layer) for layer in layers if not self.figures(kind, layer))
        return sorted(patterns, key=lambda pattern: pattern in ON_FLEX)

    def shape_of(self, kind: str, layer: str) -> Shape:
        """A check takes half the rows, to share a card. With fewer, the scans would run other kernels."""
        width = mlp_width(layer, self.shape.hidden_size, self.shape.heads, self.shape.head_dim // 2)
        batch = self.shape.batch // (2 if kind == "check" and layer not in ON_FLEX else 1)
        return replace(self.shape, intermediate_size=width, batch=batch)

    def fill(self, kinds: Sequence[str], layers: Sequence[str], deadline: float) -> None:
        parts = {
            f"{kind} {x}": partial(measure, partial(_part, kind, x), self.shape_of(kind, x))
            for kind in kinds
            for x in self.missing(kind, layers)
        }
        run_parts(parts, self.run, self.path, _TIMEOUT, deadline)


def _part(kind: str, layer: str, shape: Shape) -> Record:
    if kind == "cache":
        return {"state_bytes": models.state_bytes(layer, shape)}
    if layer in ON_FLEX:
        torch.compiler.reset()  # After another bias it would compile for dynamic shapes, and miss its cache.
    if kind == "check":
        return models.checked_training(layer, shape)[1]
    step, device = models.training_step(layer, shape), torch.device(shape.device)
    step()
    ms = statistics.median(mean_us(step, 1, device) for _ in range(_TIMED_STEPS)) / 1e3
    return results.environment(device) | {"ms": ms}
