"""A byte-level language model on the Python sources of the installed torch, scored far past its length."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.papers.experiment import Batch, Experiment, Presentation, Sample, Scores, Variant, integers
from benchmarks.papers.scoring import by_position, mean_loss
from seqmix.training.text import read_text, scratch_file

TRAINED, TESTED = 4096, 65536
_HELD_OUT_BLOCKS = 8  # of TESTED bytes, for validation and again for the test


def split(text: Tensor, block: int, held_out: int) -> dict[str, Tensor]:
    """Cut `text` into blocks, and give evenly spaced ones to validation and the test by turns."""
    blocks = text[: len(text) // block * block].view(-1, block)
    if len(blocks) < 4 * held_out:
        raise ValueError(f"the text has {len(text):,} bytes, and needs {4 * held_out * block:,}")
    held = [(2 * i + 1) * len(blocks) // (4 * held_out) for i in range(2 * held_out)]
    parts = {"training": sorted({*range(len(blocks))} - {*held}), "validation": held[::2], "test": held[1::2]}
    return {name: blocks[indices].flatten() for name, indices in parts.items()}


@functools.cache
def _parts(device: torch.device) -> dict[str, Tensor]:
    with scratch_file() as file:
        read_text(sorted(Path(torch.__file__).parent.rglob("*.py")), file)
        file.seek(0)
        text = torch.from_numpy(np.fromfile(file, dtype=np.uint8))
    return {name: part.to(device) for name, part in split(text, TESTED, _HELD_OUT_BLOCKS).items()}


@dataclass(frozen=True)
class Windows:
    """Windows on one part of the text, whose end joins its start. They begin at random, or `stride` apart.

    Once strided windows have gone round, each `stride` positions have been scored on the very same bytes.
    So a loss that changes with the position cannot come from easier or harder text.
    """

    part: str
    length: int
    stride: int | None = None

    def __call__(self, rows: int, source: torch.Generator) -> Batch:
        text = _parts(source.device)[self.part]
        if self.stride is None:
            starts = integers(0, len(text) - 1, (rows, 1), source)
        else:
            starts = self.stride * torch.arange(rows, device=source.device)[:, None]
        return _windows(text, starts, self.length)


@dataclass(frozen=True)
class Loop:
    """Strided windows for few rows: they go round a loop of test text that has `stride` bytes for each row.

    The loop is the start of each held-out block, so here too all spans of positions get the same bytes.
    """

    length: int
    stride: int

    def __call__(self, rows: int, source: torch.Generator) -> Batch:
        blocks, size = _parts(source.device)["test"].view(_HELD_OUT_BLOCKS, -1), rows * self.stride
        text = blocks[:, : -(-size // _HELD_OUT_BLOCKS)].flatten()[:size]
        return _windows(text, self.stride * torch.arange(rows, device=source.device)[:, None], self.length)


def _windows(text: Tensor, starts: Tensor, length: int) -> Batch:
    windows = text[(starts + torch.arange(length + 1, device=text.device)) % len(text)].long()
    return windows[:, :-1], windows[:, 1:]


def _variant(layer: str) -> Variant:
    model = {"vocab_size": 256, "hidden_size": 256, "num_heads": 4, "num_layers": 4, "layer_types": layer}
    rows = _HELD_OUT_BLOCKS * TESTED // TRAINED
    validation = Sample(Windows("validation", TRAINED, TRAINED), rows)
    tests = {"long": Sample(Windows("test", TESTED, TRAINED), rows, TRAINED)}
    return Variant(layer, model, Windows("training", TRAINED), validation, tests)


def _bits(tests: Scores, end: int) -> float:
    """Bits a byte over the TRAINED positions before `end`."""
    return mean_loss(tests["long"], dict(by_position(tests["long"]))[end]) / math.log(2)


_LAYERS = ("rope", "fox", "path", "path_fox", "gated_deltanet", "gated_deltanet*3,path_fox")

EXPERIMENT = Experiment(
    name="code",
    variants=[_variant(layer) for layer in _LAYERS],
    batch_size=8,
    steps=2000,
    search_steps=250,
    rates=(1e-3, 3e-3, 1e-2),
    side_by_side=6,
    presentation=Presentation(
        task="Predict the next byte of torch's Python sources, trained at length 4096. The figures are bits "
        "a byte over the 4096 positions that end at the one named. Each is taken on the same 512 KiB of "
        "held-out text, so only the length of the context differs.",
        paper="In the PaTH paper RoPE collapses at once past 4096, PaTH holds to about 32K, and FoX and "
        "PaTH-FoX hold to 64K. Its models have 760M parameters and train on 50B tokens.",
        columns={
            str(end): lambda tests, end=end: f"{_bits(tests, end):.3f}"
            for end in (4096, 8192, 16384, 32768, 65536)
        },
        curve=lambda tests: [(end, _bits(tests, end)) for end, _ in by_position(tests["long"])],
        axes={"xlabel": "position", "ylabel": "bits a byte", "ylim": (0.75, 1.25)},
    ),
)
