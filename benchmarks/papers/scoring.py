"""Scoring a model on fixed rows, and the figures that follow from a score."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.results import Record
from benchmarks.papers.experiment import UNSCORED, Sample, generator
from seqmix.training.loop import autocast

_TOKENS_AT_ONCE = 65536


@torch.no_grad()
def score(
    model: Callable[[Tensor], Tensor],
    sample: Sample,
    purpose: str,
    device: torch.device,
    counted: Callable[[Tensor, Tensor], Tensor] = lambda logits, targets: targets,
) -> Record:
    """Count targets, wrong answers and summed loss in each span. Every model gets the same rows."""
    inputs, targets = sample.draw(sample.rows, generator(device, purpose))
    length = inputs.shape[1]
    span, rows = sample.span or length, max(1, _TOKENS_AT_ONCE // length)
    sums = torch.zeros(3, length, dtype=torch.float64, device=device)
    wrong_rows = torch.zeros((), dtype=torch.int64, device=device)
    for ids, expected in zip(inputs.split(rows), targets.split(rows), strict=True):
        with autocast(device):
            logits = model(ids).float()
        expected = counted(logits, expected)
        loss = F.cross_entropy(logits.flatten(0, 1), expected.flatten(), reduction="none").view_as(expected)
        scored = expected != UNSCORED
        wrong = scored & ((logits.argmax(-1) != expected) | loss.isnan())
        sums += torch.stack([scored, wrong, loss]).double().sum(1)
        wrong_rows += wrong.any(1).sum()
    counts, errors, losses = F.pad(sums, (0, -length % span)).view(3, -1, span).sum(-1).tolist()
    return {
        "rows": sample.rows,
        "wrong_rows": int(wrong_rows),
        "span": span,
        "targets": [int(count) for count in counts],
        "wrong": [int(count) for count in errors],
        "loss": [storable(loss) for loss in losses],
    }


def storable(loss: float) -> float | None:
    """JSON has no NaN, so a run that diverged has None."""
    return float(f"{loss:.6g}") if math.isfinite(loss) else None


def error(scores: Record, spans: slice = slice(None)) -> float:
    return sum(scores["wrong"][spans]) / sum(scores["targets"][spans])


def mean_loss(scores: Record, spans: slice = slice(None)) -> float:
    losses = scores["loss"][spans]
    return math.nan if None in losses else sum(losses) / sum(scores["targets"][spans])


def by_position(scores: Record) -> list[tuple[int, slice]]:
    """Where each span that holds a target ends, and its slice for `error` or `mean_loss`."""
    return [((i + 1) * scores["span"], slice(i, i + 1)) for i, count in enumerate(scores["targets"]) if count]
