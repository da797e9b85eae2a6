"""The study's models and its three experiments, which take their tasks from the papers'."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

import seqmix
from benchmarks.papers.experiment import Experiment, Sample, Sampler, Scores, Variant
from benchmarks.papers.scoring import error, mean_loss
from benchmarks.papers.tasks import a5, code, nback
from benchmarks.papers.tasks.a5_words import GeneratorWords
from benchmarks.zoo import shape
from seqmix.layers.registry import _TYPES

HYBRIDS = ("gated_deltanet*3,rope", "kda*3,mla", "gated_deltanet*3,path_fox")
DEPTH, HEADS, VOCAB = 4, 2, 256
STRETCH = 16  # the long test, in trained lengths
KEYS, WORD = 32, 31


@dataclass(frozen=True)
class Size:
    """The defaults are what about eight minutes of one H100 allow."""

    name: str = "choosing"
    width: int = 128
    length: int = 256
    """Of text; recall takes half. Longer rows make `fire` and `t5` recompute, or compile a backward."""
    rows: int = 32
    """Of text in a step. The other tasks take more of their shorter ones."""
    steps: int = 600
    test_rows: int = 256
    seeds: int = 2
    costs: shape.Shape = shape.Shape(head_dim=64, batch=16)  # noqa: RUF009 (it is frozen)
    """Timing the trained models would only measure the host. With their head size, these share kernels."""


TRIAL = Size("choosing_trial", 32, 8, 2, 2, 1, costs=replace(shape.TRIAL, layers=DEPTH))


@dataclass(frozen=True)
class Column:
    title: str
    task: str
    figure: Callable[[Scores], float]
    form: str


def columns(size: Size) -> list[Column]:
    def bits(span: int) -> Callable[[Scores], float]:
        return lambda tests: mean_loss(tests["long"], slice(span, span + 1)) / math.log(2)

    def right(tests: Scores) -> float:
        return 100 - 100 * error(tests["all"])

    return [
        Column(f"text at {size.length}, bits", "text", bits(0), ".3f"),
        Column(f"text at {STRETCH * size.length}, bits", "text", bits(STRETCH - 1), ".3f"),
        Column("recall, %", "recall", right, ".1f"),
        Column("state tracking, %", "state", right, ".1f"),
    ]


def patterns() -> list[str]:
    """Types that other packages register are left out."""
    return [*(name for name in seqmix.layer_types() if _is_built_in(name)), *HYBRIDS]


def experiments(size: Size, layers: Sequence[str]) -> dict[str, Experiment]:
    """By task. There is no time for a search: each rate is the one that won most in the papers' task."""

    def experiment(
        task: str, like: Experiment, rate: float, rows: int, kind: type[Variant], *samples: object
    ) -> Experiment:
        return replace(
            like,
            name=f"{size.name}_{task}",
            variants=[kind(layer, _model(layer, size.width), *samples) for layer in layers],
            batch_size=rows,
            steps=size.steps,
            search_steps=size.steps,
            rates=(rate,),
            seeds=size.seeds,
            side_by_side=8,
        )

    def scored(training: Sampler, test: Sampler) -> tuple[Sampler, Sample, dict[str, Sample]]:
        return training, Sample(training, size.test_rows), {"all": Sample(test, 4 * size.test_rows)}

    length, words = size.length, GeneratorWords(WORD)
    pairs = nback.NBack(1, length // 2, min(KEYS, length // 4))
    text = (
        code.Windows("training", length),
        Sample(code.Windows("validation", length), size.test_rows),
        {"long": Sample(code.Loop(STRETCH * length, length), size.test_rows, length)},
    )
    recall = scored(replace(pairs, halvings=pairs.keys.bit_length() - 2), pairs)
    return {
        "text": experiment("text", code.EXPERIMENT, 3e-3, size.rows, Variant, *text),
        "recall": experiment("recall", nback.EXPERIMENT, 1e-3, 2 * size.rows, Variant, *recall),
        "state": experiment("state", a5.EXPERIMENT, 2e-3, 4 * size.rows, a5.Unpacked, *scored(words, words)),
    }


def mlp_width(layer: str, width: int, heads: int, multiple: int) -> int:
    """The `intermediate_size` that brings a model nearest to the parameters of `rope` with its default."""
    (wanted, usual), (count, _) = _parameters("rope", width, heads), _parameters(layer, width, heads)
    per_unit = 3 * width * DEPTH  # SwiGLU's three matrices
    return multiple * max(1, round((usual + (wanted - count) / per_unit) / multiple))


def _model(layer: str, width: int) -> dict[str, object]:
    return {**_sizes(layer, width, HEADS), "intermediate_size": mlp_width(layer, width, HEADS, 8)}


def _sizes(layer: str, width: int, heads: int) -> dict[str, object]:
    sizes = {"vocab_size": VOCAB, "hidden_size": width, "num_heads": heads, "num_layers": DEPTH}
    return {**sizes, "layer_types": layer}


@functools.cache
def _parameters(layer: str, width: int, heads: int) -> tuple[int, int]:
    """Their number with the default MLP, and its width."""
    config = seqmix.HybridConfig(**_sizes(layer, width, heads))
    with torch.device("meta"):
        model = seqmix.HybridLM(config)
    return sum(weight.numel() for weight in model.parameters()), config.intermediate_size


def _is_built_in(name: str) -> bool:
    return _TYPES[name].__module__.startswith("seqmix.layers.")
