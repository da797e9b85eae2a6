"""The word problem of A5: the running product of even permutations of five things."""

import functools
from dataclasses import dataclass
from itertools import combinations, permutations, takewhile

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.papers.experiment import (
    UNSCORED,
    Batch,
    Experiment,
    Presentation,
    Sample,
    Scores,
    Variant,
    integers,
)
from benchmarks.papers.scoring import by_position, error

ELEMENTS = [p for p in permutations(range(5)) if sum(a > b for a, b in combinations(p, 2)) % 2 == 0]
START = len(ELEMENTS)


@functools.cache
def _products(device: torch.device) -> Tensor:
    """`[a, b]` is the element that does a, then b."""
    index = {element: i for i, element in enumerate(ELEMENTS)}
    return torch.tensor([[index[tuple(b[i] for i in a)] for b in ELEMENTS] for a in ELEMENTS], device=device)


@dataclass(frozen=True)
class Words:
    """A start mark, then `length` elements drawn from the whole group."""

    length: int

    def __call__(self, rows: int, source: torch.Generator) -> Batch:
        elements, table = integers(0, START - 1, (rows, self.length), source), _products(source.device)
        products = elements.clone()
        for i in range(1, self.length):
            products[:, i] = table[products[:, i - 1], elements[:, i]]
        return F.pad(elements, (1, 0), value=START), F.pad(products, (1, 0), value=UNSCORED)


class SelfPaced(Variant):
    """Learns from each word up to its first mistake. Later products are out of reach, and add only noise."""

    def logits(self, model: nn.Module, inputs: Tensor) -> Tensor:
        """The words are packed into one row: the kernels would pad each to six times its length."""
        boundaries = torch.arange(0, inputs.numel() + 1, inputs.shape[1], device=inputs.device)
        return model(inputs.reshape(1, -1), cu_seqlens=boundaries).view(*inputs.shape, -1)

    def taught(self, logits: Tensor, targets: Tensor) -> Tensor:
        wrong = ((logits.argmax(-1) != targets) & (targets != UNSCORED)).long()
        return targets.masked_fill(wrong.cumsum(1) > wrong, UNSCORED)


_LAYERS = {
    "rope": {},
    "fox": {},
    "path": {},
    "deltanet": {"allow_neg_eigval": True},
    "delta_product": {"allow_neg_eigval": True, "num_steps": 2},
}


def _variant(layer: str, depth: int) -> Variant:
    model = {"vocab_size": 64, "hidden_size": 256, "num_heads": 8, "num_layers": depth}
    model["layer_types"] = [{"type": layer, **_LAYERS[layer]}]
    words = Words(20)
    return SelfPaced(
        layer, model, words, Sample(words, 4096), {"words": Sample(words, 8192, 1)}, f"depth {depth}"
    )


def _right(tests: Scores) -> dict[int, float]:
    """The percentage at each length, which does not count the start mark."""
    return {end - 1: 100 - 100 * error(tests["words"], at) for end, at in by_position(tests["words"])}


def _solved(tests: Scores) -> int:
    return len(list(takewhile(lambda percent: percent > 90, _right(tests).values())))


EXPERIMENT = Experiment(
    name="a5",
    variants=[_variant(layer, depth) for depth in (1, 2, 3, 4) for layer in _LAYERS],
    batch_size=256,
    steps=9500,
    search_steps=800,
    rates=(5e-4, 1e-3, 2e-3),
    side_by_side=20,
    presentation=Presentation(
        task="Give the running product of 20 random elements of A5. The figures are the percentage of words "
        "whose product is right at that length; chance is 1.7, and over 90 counts as solved. Both delta "
        "types have `allow_neg_eigval`, and `delta_product` takes two steps a token. In training and "
        "validation, each word counts only up to the model's first mistake, which speeds learning.",
        paper="In the PaTH paper, PaTH solves it with fewer layers than RoPE or FoX. In the DeltaProduct "
        "paper, one layer with two steps solves it. Their budgets are not compared with ours.",
        columns={
            **{f"length {n}": lambda tests, n=n: f"{_right(tests)[n]:.1f}" for n in (5, 10, 15, 20)},
            "solved up to": lambda tests: str(_solved(tests)),
        },
        curve=lambda tests: list(_right(tests).items()),
        axes={"xlabel": "length", "ylabel": "right products, %", "xticks": (1, 5, 10, 15, 20)},
    ),
)
