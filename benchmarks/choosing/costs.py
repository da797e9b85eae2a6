"""The time of a training step and the size of the cache, as the zoo measures them."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.choosing.study import mlp_width
from benchmarks.decode.driving import measure
from benchmarks.harness import results
from benchmarks.harness.parts import run_parts
from benchmarks.harness.results import Record
from benchmarks.zoo import models
from benchmarks.zoo.shape import Shape

_TIMEOUT = 240


class Costs:
    """A result file with a part for each model. Only those that failed are measured again."""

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

    def missing(self, layers: Sequence[str]) -> list[str]:
        return [layer for layer in layers if self.parts.get(layer, {}).get("status") != "ok"]

    def shape_of(self, layer: str) -> Shape:
        width = mlp_width(layer, self.shape.hidden_size, self.shape.heads, self.shape.head_dim // 2)
        return replace(self.shape, intermediate_size=width)

    def fill(self, layers: Sequence[str], deadline: float) -> None:
        parts = {x: partial(measure, partial(_cost, x), self.shape_of(x)) for x in self.missing(layers)}
        run_parts(parts, self.run, self.path, _TIMEOUT, deadline)


def _cost(layer: str, shape: Shape) -> Record:
    figures = {**models.training(layer, shape), "state_bytes": models.state_bytes(layer, shape)}
    return results.environment(torch.device(shape.device)) | figures
