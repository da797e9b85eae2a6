"""Addition, with every number written from its lowest digit."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.results import Record
from benchmarks.papers.experiment import UNSCORED, Batch, Experiment, Presentation, Sample, Variant, integers
from benchmarks.papers.scoring import error

PLUS, EQUALS, END = 10, 11, 12


@dataclass(frozen=True)
class Sums:
    """`a + b = c` and end marks; a and b have `fewest` to `most` digits. The answer is c and one mark."""

    fewest: int
    most: int

    def __call__(self, rows: int, source: torch.Generator) -> Batch:
        place = torch.arange(self.most + 1, device=source.device)
        (a, a_size), (b, b_size) = self._number(rows, place, source), self._number(rows, place, source)
        c = a + b
        for i in range(self.most):
            c[:, i + 1] += c[:, i] // 10
        c %= 10
        c_size = (place * (c > 0)).amax(1, keepdim=True) + 1

        position = torch.arange(3 * self.most + 4, device=source.device)
        text, start = torch.full((rows, len(position)), END, device=source.device), 0
        for digits, size, mark in (a, a_size, PLUS), (b, b_size, EQUALS), (c, c_size, END):
            offset = (position - start).expand_as(text)
            written = F.pad(digits, (0, 1)).scatter(1, size, mark).gather(1, offset.clamp(0, self.most + 1))
            is_inside = (offset >= 0) & (offset <= size)
            text, start = torch.where(is_inside, written, text), start + size + 1
        return text[:, :-1], text.masked_fill(~is_inside, UNSCORED)[:, 1:]

    def _number(self, rows: int, place: Tensor, source: torch.Generator) -> tuple[Tensor, Tensor]:
        """Digits, of which the highest is not 0, and how many there are."""
        size = integers(self.fewest, self.most, (rows, 1), source)
        digits = integers(0, 9, (rows, len(place)), source) * (place < size)
        return digits.scatter(1, size - 1, integers(1, 9, (rows, 1), source)), size


_DIGITS = 10
_MIXED = {"1 to 10 digits": Sums(1, _DIGITS), "1 to 20": Sums(1, 2 * _DIGITS)}
_EQUAL = {str(n): Sums(n, n) for n in range(2, 2 * _DIGITS + 1)}


def _variant(
    layer: str, spec: object, trained: Sums, mixed: dict[str, Sums], equal: dict[str, Sums]
) -> Variant:
    model = {"vocab_size": 16, "hidden_size": 256, "num_heads": 4, "num_layers": 4, "layer_types": spec}
    tests = {name: Sample(sums, 4096) for name, sums in mixed.items()}
    tests |= {name: Sample(sums, 512) for name, sums in equal.items()}
    return Variant(layer, model, trained, Sample(trained, 4096), tests)


def _right(scores: Record) -> float:
    """If each token is the likeliest after the right ones before it, greedy decoding gives the answer."""
    return 100 - 100 * scores["wrong_rows"] / scores["rows"]


EXPERIMENT = Experiment(
    name="addition",
    variants=[_variant(x, x, Sums(1, _DIGITS), _MIXED, _EQUAL) for x in ("rope", "nope", "tape", "path")],
    batch_size=256,
    steps=6000,
    search_steps=800,
    rates=(3e-4, 1e-3, 3e-3),
    side_by_side=12,
    presentation=Presentation(
        task="Add two numbers, written from the lowest digit. In training each has 1 to 10 digits. The "
        "figures are the percentage of sums that are wholly right. A quarter of the sums of 1 to 20 digits "
        "are of trained lengths.",
        paper="The TAPE paper trains on 40 digits and tests on 80, four times ours. Its figures are no pass "
        "mark, since its public code for this task drops the rotated queries and keys.",
        columns={
            name: lambda tests, name=name: f"{_right(tests[name]):.1f}" for name in (*_MIXED, "12", "20")
        },
        published={"1 to 20": {"rope": "26.3", "tape": "32.8"}},
        curve=lambda tests: [(int(name), _right(tests[name])) for name in _EQUAL],
        axes={"xlabel": "digits in both numbers", "ylabel": "right sums, %", "xticks": (2, 5, 10, 15, 20)},
    ),
)

_TRAINED, _BEYOND = Sums(1, 20), Sums(21, 40)
_LONG_MIXED = {"1 to 20 digits": _TRAINED, "1 to 40": Sums(1, 40), "21 to 40": _BEYOND}
_LONG_EQUAL = {str(n): Sums(n, n) for n in (4, 8, 12, 16, 20, 21, 22, 24, 26, 28, 32, 36, 40)}

_FIRST_DIGITS, _GROWTH = 2, 0.6  # the share of the steps

# The defaults suit rows of thousands of tokens, and these have 63. Tests take consecutive positions, which a
# draw out of 8192 would hardly ever hold. FIRE scales distances by the position only beyond its threshold.
_OPTIONS = {"randpe": {"max_positions": 128}, "fire": {"threshold": 16.0}}


class Growing(Variant):
    """Its numbers start short. On long ones a model must find both digits before it can learn their sum."""

    def draw(self, rows: int, source: torch.Generator, progress: float) -> Batch:
        most = round(_FIRST_DIGITS * (_TRAINED.most / _FIRST_DIGITS) ** min(progress / _GROWTH, 1))
        (inputs, targets), spare = Sums(1, most)(rows, source), (0, 3 * (_TRAINED.most - most))
        return F.pad(inputs, spare, value=END), F.pad(targets, spare, value=UNSCORED)


LONG = Experiment(
    name="addition_long",
    variants=[
        Growing(**vars(_variant(x, [{"type": x, **_OPTIONS.get(x, {})}], _TRAINED, _LONG_MIXED, _LONG_EQUAL)))
        for x in ("rope", "nope", "tape", "path", "fire", "t5", "xpos", "randpe")
    ],
    batch_size=128,
    steps=3000,
    search_steps=3000,
    rates=(2e-3,),  # between the two that won on 10 digits
    seeds=2,
    side_by_side=8,
    presentation=replace(
        EXPERIMENT.presentation,
        task="Add two numbers of 1 to 20 digits, written from the lowest digit. Over the first 60% of "
        "training, the longest grow from 2 digits to 20. The figures are the percentage of sums that are "
        'wholly right, and a quarter of those of 1 to 40 digits are of trained lengths. Under "tokens", each '
        "token of an answer counts, given the right ones before. `randpe` draws from 128 positions, which "
        "cover the longest test, and `fire`'s threshold starts at 16, a quarter of a trained row.",
        paper="The TAPE paper trains on 40 digits and tests on 80, twice ours. Its figures are no pass mark, "
        "since its public code for this task drops the rotated queries and keys.",
        columns={
            **{
                name: lambda tests, name=name: f"{_right(tests[name]):.1f}"
                for name in ("1 to 20 digits", "1 to 40", "21", "24")
            },
            "tokens, 21 to 40": lambda tests: f"{100 - 100 * error(tests['21 to 40']):.1f}",
        },
        published={"1 to 80": EXPERIMENT.presentation.published["1 to 20"]},
        curve=lambda tests: [(int(name), _right(tests[name])) for name in _LONG_EQUAL],
        axes={**EXPERIMENT.presentation.axes, "xticks": (4, 10, 20, 30, 40)},
    ),
)
