"""The word problem of A5: over generators, over the whole group, and a control for the kernels."""

from dataclasses import replace
from itertools import takewhile

import torch
from torch import Tensor, nn

import seqmix
from benchmarks.papers.experiment import UNSCORED, Experiment, Presentation, Sample, Scores, Variant
from benchmarks.papers.scoring import by_position, error
from benchmarks.papers.tasks.a5_words import GeneratorWords, Words


class SelfPaced(Variant):
    """Learns from each word up to its first mistake. Later products are out of reach, and add only noise."""

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """The words are packed into one row: the kernels would pad each to six times its length."""
        boundaries = torch.arange(0, inputs.numel() + 1, inputs.shape[1], device=inputs.device)
        return model(inputs.reshape(1, -1), cu_seqlens=boundaries).view(*inputs.shape, -1)

    def taught(self, logits: Tensor, targets: Tensor) -> Tensor:
        wrong = ((logits.argmax(-1) != targets) & (targets != UNSCORED)).long()
        return targets.masked_fill(wrong.cumsum(1) > wrong, UNSCORED)


class Unpacked(SelfPaced):
    """Each word has a row of its own."""

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        return model(inputs)


class OnTorch(Unpacked):
    """Its attention computes in float32, forward and backward, and shares no code with the kernels.

    On a GPU this backend spends as much on a packed row as on one long document.
    """

    def build(self, backend: str) -> seqmix.HybridLM:
        return super().build("torch")


_LAYERS = {
    "rope": {},
    "fox": {},
    "path": {},
    "deltanet": {"allow_neg_eigval": True},
    "delta_product": {"allow_neg_eigval": True, "num_steps": 2},
}


def _variant(layer: str, depth: int, words: Words) -> Variant:
    model = {"vocab_size": 64, "hidden_size": 256, "num_heads": 8, "num_layers": depth}
    model["layer_types"] = [{"type": layer, **_LAYERS[layer]}]
    return SelfPaced(
        layer, model, words, Sample(words, 4096), {"words": Sample(words, 8192, 1)}, f"depth {depth}"
    )


def _variants(words: Words) -> list[Variant]:
    return [_variant(layer, depth, words) for depth in (1, 2, 3, 4) for layer in _LAYERS]


def _right(tests: Scores) -> dict[int, float]:
    """The percentage at each length, which does not count the start mark."""
    return {end - 1: 100 - 100 * error(tests["words"], at) for end, at in by_position(tests["words"])}


def _solved(tests: Scores) -> int:
    return len(list(takewhile(lambda percent: percent > 90, _right(tests).values())))


EXPERIMENT = Experiment(
    name="a5",
    variants=_variants(GeneratorWords(20)),
    batch_size=256,
    steps=4000,
    search_steps=800,
    rates=(5e-4, 1e-3, 2e-3),
    seeds=3,
    side_by_side=20,
    presentation=Presentation(
        task="Give the running product of 20 permutations, each drawn from the cycles (1 2 3), (1 2 4) and "
        "(1 2 5) and their inverses, which generate A5. The figures are the percentage of words whose "
        "product is right at that length; over 90 counts as solved, and chance falls to 1.7. Both delta "
        "types have `allow_neg_eigval`, and `delta_product` takes two steps a token. In training and "
        "validation, each word counts only up to the model's first mistake, which speeds learning.",
        paper="In the PaTH paper, PaTH solves it with fewer layers than RoPE or FoX. Its text gives these "
        "generators as its example, asks only whether the product is the identity, and states no model size.",
        columns={
            **{f"length {n}": lambda tests, n=n: f"{_right(tests)[n]:.1f}" for n in (10, 20)},
            "solved up to": lambda tests: str(_solved(tests)),
        },
        curve=lambda tests: list(_right(tests).items()),
        axes={"xlabel": "length", "ylabel": "right products, %", "xticks": (1, 5, 10, 15, 20)},
    ),
)

WHOLE_GROUP = replace(
    EXPERIMENT,
    name="a5_group",
    variants=_variants(Words(20)),
    steps=9500,
    seeds=1,
    presentation=replace(
        EXPERIMENT.presentation,
        task="The same task, with each of the 20 permutations drawn from all 60 of A5.",
        paper="In the DeltaProduct paper, one layer with two steps solves it.",
    ),
)

_PATH = _variant("path", 2, Words(20))

BACKENDS = replace(
    WHOLE_GROUP,
    name="a5_backends",
    variants=[OnTorch(**{**vars(_PATH), "setting": "torch backend"}), replace(_PATH, setting="kernels")],
    search_steps=WHOLE_GROUP.steps,
    rates=(2e-3,),
    seeds=5,
    presentation=replace(
        WHOLE_GROUP.presentation,
        task="PaTH trains on the whole group again, at the rate that its search chose: on the kernels, and "
        "on the torch backend, whose attention is in float32. A seed gives both the same start and batches.",
        paper="",
    ),
)
