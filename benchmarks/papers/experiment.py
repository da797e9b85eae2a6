"""What an experiment consists of. Each file in `tasks` fills in one."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

import seqmix
from benchmarks.harness.results import Record

UNSCORED = -100  # the target that cross_entropy leaves out

Batch = tuple[Tensor, Tensor]
Sampler = Callable[[int, torch.Generator], Batch]
"""Draws that many rows of inputs and targets on the generator's device. Its repr states all its settings."""

Scores = Mapping[str, Record]
"""What `scoring.score` gave for each test set."""


def generator(device: torch.device, purpose: str) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(purpose.encode()))


def integers(low: int, high: int, shape: Sequence[int], source: torch.Generator) -> Tensor:
    """From `low` up to and including `high`."""
    return torch.randint(low, high + 1, shape, generator=source, device=source.device)


@dataclass(frozen=True)
class Sample:
    """Rows to score a model on. The figures are kept for each `span` positions, or for whole rows."""

    draw: Sampler
    rows: int
    span: int | None = None


@dataclass(frozen=True)
class Variant:
    """One model on one task. Variants with the same `setting` are compared with each other."""

    layer: str
    model: Mapping[str, Any]  # the arguments of HybridConfig
    training: Sampler
    validation: Sample
    tests: Mapping[str, Sample]
    setting: str = ""

    @property
    def name(self) -> str:
        return ", ".join(filter(None, [self.layer, self.setting]))

    def draw(self, rows: int, source: torch.Generator, progress: float) -> Batch:
        """Rows to train on, once that share of the steps is over. Their shape never changes."""
        return self.training(rows, source)

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs)

    def taught(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The targets that count in training and validation. Tests count them all."""
        return targets

    def build(self, backend: str) -> seqmix.HybridLM:
        layers = [{**layer, "backend": backend} for layer in seqmix.HybridConfig(**self.model).mixer_types]
        return seqmix.HybridLM(seqmix.HybridConfig(**{**self.model, "layer_types": layers}))


@dataclass(frozen=True)
class Run:
    """One model's training. These fields decide every batch and every step."""

    variant: Variant
    batch_size: int
    steps: int
    rate: float
    seed: int
    is_tested: bool

    @property
    def name(self) -> str:
        purpose = f"seed {self.seed}" if self.is_tested else "search"
        return f"{self.variant.name}, {self.steps} steps, rate {self.rate:g}, {purpose}"


@dataclass(frozen=True)
class Presentation:
    """How the report shows an experiment."""

    task: str
    paper: str  # its finding, and how its scale differs
    columns: Mapping[str, Callable[[Scores], str]]
    curve: Callable[[Scores], Sequence[tuple[float, float]]]
    axes: Mapping[str, Any]  # matplotlib's properties
    published: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by column, then by variant


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """Every variant tries each of `rates` for `search_steps`, then trains for `steps` on each seed."""

    name: str
    variants: Sequence[Variant]
    batch_size: int
    steps: int
    search_steps: int
    rates: Sequence[float]
    seeds: int = 1
    side_by_side: int = 16  # runs on a GPU at once
    presentation: Presentation

    def scaled(self, budget: float) -> Self:
        steps, search_steps = (max(1, round(count * budget)) for count in (self.steps, self.search_steps))
        return replace(self, steps=steps, search_steps=search_steps)

    def search(self, variant: Variant) -> list[Run]:
        """If these are of full length, the winner is also the first of `finals`."""
        is_tested = self.search_steps == self.steps
        return [Run(variant, self.batch_size, self.search_steps, rate, 0, is_tested) for rate in self.rates]

    def finals(self, variant: Variant, done: Mapping[str, Record]) -> list[Run]:
        """The runs at the rate with the lowest validation loss. There are none until the search is done."""
        search = self.search(variant)
        if any(run.name not in done for run in search):
            return []
        losses = {run.rate: done[run.name]["validation_loss"] for run in search}
        rate = min(losses, key=lambda rate: float("inf") if losses[rate] is None else losses[rate])
        return [Run(variant, self.batch_size, self.steps, rate, seed, True) for seed in range(self.seeds)]

    def missing(self, done: Mapping[str, Record], layers: Sequence[str] = ()) -> list[Run]:
        """The runs that can start now, for `layers` or for all."""
        chosen = (variant for variant in self.variants if not layers or variant.layer in layers)
        runs = (run for variant in chosen for run in self.finals(variant, done) or self.search(variant))
        return [run for run in runs if run.name not in done]

    def setup(self) -> Record:
        """What the figures depend on, beside the code and the runs' names."""
        return {"batch_size": self.batch_size, **{variant.name: repr(variant) for variant in self.variants}}
