"""The study's models and its three experiments."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

import seqmix
from benchmarks.choosing.recall import Pairs
from benchmarks.papers.experiment import Experiment, Sample, Sampler, Scores, Variant
from benchmarks.papers.scoring import error, mean_loss
from benchmarks.papers.tasks import a5, code, nback
from benchmarks.papers.tasks.a5_words import GeneratorWords
from benchmarks.zoo import shape
from seqmix.layers.registry import _TYPES, type_options
from seqmix.models.pattern import parse_pattern

HYBRIDS = ("gated_deltanet*3,rope", "kda*3,mla", "gated_deltanet*3,path_fox")
CONTROL = "gated_deltanet (defaults)"  # shows what `allow_neg_eigval` gains and costs
DEPTH, HEADS, VOCAB = 4, 2, 256
STRETCH = 16  # the long test, in trained lengths
WORD = 31


@dataclass(frozen=True)
class Size:
    """The defaults are what a few minutes of one H100 allow."""

    name: str = "choosing"
    width: int = 128
    length: int = 256
    """Of text and recall. Longer rows make `fire` and `t5` recompute, or compile a backward."""
    rows: int = 16
    """In a step. State tracking takes more of its shorter ones."""
    steps: int = 1000
    """Of text. The other tasks take four fifths."""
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
    return [*(name for name in seqmix.layer_types() if _is_built_in(name)), *HYBRIDS, CONTROL]


def pattern_of(layer: str) -> str:
    """The `layer_types` of a row of the table."""
    return layer.partition(" ")[0]


def options(layer: str, trained: int, tested: int) -> dict[str, dict[str, object]]:
    """The `layer_options` of a row, where a default would lose a task with rows of these lengths."""
    wanted = {"allow_neg_eigval": True, "max_positions": tested, "threshold": trained / 4}
    names = [] if layer == CONTROL else [spec["type"] for spec in parse_pattern(layer)]
    return {name: {key: x for key, x in wanted.items() if key in type_options(name)} for name in names}


def experiments(size: Size, layers: Sequence[str]) -> dict[str, Experiment]:
    """By task. There is no time for a search, so all types share one rate."""
    length, words = size.length, GeneratorWords(WORD)
    lengths = {"text": (length, STRETCH * length), "recall": (length, length), "state": (WORD + 1, WORD + 1)}

    def experiment(
        task: str, like: Experiment, rate: float, rows: int, kind: type[Variant], *samples: object
    ) -> Experiment:
        steps = size.steps if task == "text" else math.ceil(size.steps * 4 / 5)
        return replace(
            like,
            name=f"{size.name}_{task}",
            variants=[kind(layer, _model(layer, size.width, *lengths[task]), *samples) for layer in layers],
            batch_size=rows,
            steps=steps,
            search_steps=steps,
            rates=(rate,),
            seeds=size.seeds,
            side_by_side=12,
        )

    def scored(training: Sampler, test: Sampler) -> tuple[Sampler, Sample, dict[str, Sample]]:
        return training, Sample(training, size.test_rows), {"all": Sample(test, 4 * size.test_rows)}

    text = (
        code.Windows("training", length),
        Sample(code.Windows("validation", length), size.test_rows),
        {"long": Sample(code.Loop(STRETCH * length, length), size.test_rows, length)},
    )
    pairs = Pairs(length, keys=length // 2)
    recall = scored(replace(pairs, halvings=min(4, pairs.keys.bit_length() - 2), hints=True), pairs)
    return {
        "text": experiment("text", code.EXPERIMENT, 3e-3, size.rows, Variant, *text),
        "recall": experiment("recall", nback.EXPERIMENT, 2e-3, size.rows, Variant, *recall),
        "state": experiment("state", a5.EXPERIMENT, 2e-3, 8 * size.rows, a5.Unpacked, *scored(words, words)),
    }


def mlp_width(layer: str, width: int, heads: int, multiple: int) -> int:
    """The `intermediate_size` that brings a model nearest to the parameters of `rope` with its default."""
    (wanted, usual), (count, _) = _parameters("rope", width, heads), _parameters(layer, width, heads)
    per_unit = 3 * width * DEPTH  # SwiGLU's three matrices
    return multiple * max(1, round((usual + (wanted - count) / per_unit) / multiple))


def _model(layer: str, width: int, trained: int, tested: int) -> dict[str, object]:
    sizes = {**_sizes(layer, width, HEADS), "intermediate_size": mlp_width(layer, width, HEADS, 8)}
    return {**sizes, "layer_options": options(layer, trained, tested)}


def _sizes(layer: str, width: int, heads: int) -> dict[str, object]:
    sizes = {"vocab_size": VOCAB, "hidden_size": width, "num_heads": heads, "num_layers": DEPTH}
    return {**sizes, "layer_types": pattern_of(layer)}


@functools.cache
def _parameters(layer: str, width: int, heads: int) -> tuple[int, int]:
    """Their number with the default MLP, and its width."""
    config = seqmix.HybridConfig(**_sizes(layer, width, heads))
    with torch.device("meta"):
        model = seqmix.HybridLM(config)
    return sum(weight.numel() for weight in model.parameters()), config.intermediate_size


def _is_built_in(name: str) -> bool:
    return _TYPES[name].__module__.startswith("seqmix.layers.")
