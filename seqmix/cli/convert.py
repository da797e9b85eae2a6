"""`seqmix convert`."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

from tyro.conf import Positional

from seqmix.cli.console import Console
from seqmix.cli.flags import (
    Count,
    Folder,
    ModelName,
    Rate,
    RunFlags,
    Whole,
    by_device,
    default,
    flat,
    within_memory,
)
from seqmix.training.conversion import convert
from seqmix.training.conversion.settings import Settings, default_settings

_sized = partial(by_device, default_settings("cpu"), default_settings("cuda"))


@dataclass(frozen=True, kw_only=True)
class Convert(RunFlags):
    """Convert a trained model's RoPE layers to PaTH, by training on --text."""

    model: Positional[ModelName]
    """A seqmix folder, or the name or folder of a transformers model that swap_mixers knows."""
    out: Folder
    """Where to save."""
    to: str = Settings.to
    """path or path_fox."""
    layers: Annotated[str | None, default("every rope layer, else every nope and mla layer")] = None
    """The layers to convert, from 0, such as "0,4-7"."""
    dtype: Annotated[Literal["float32", "bfloat16"] | None, default("bfloat16 on a GPU that has it")] = None
    """To compute in."""
    seq_len: Annotated[Count | None, _sized("seq_len")] = None
    """Tokens a sequence."""
    batch_size: Annotated[Count | None, _sized("batch_size")] = None
    """Sequences a step."""
    held_out: Annotated[Count | None, _sized("held_out")] = None
    """The most tokens to hold out."""
    match_steps: Whole = Settings.match_steps
    """Steps to match each layer's output."""
    distil_steps: Annotated[Whole | None, _sized("distil_steps")] = None
    """Steps to match the teacher's predictions."""
    train_steps: Whole = Settings.train_steps
    """Steps of ordinary training, of every weight."""
    match_lr: Rate = Settings.match_lr
    distil_lr: Rate = Settings.distil_lr
    train_lr: Rate = Settings.train_lr

    def run(self) -> None:
        if not self.text:
            raise ValueError("--text is required: give files or folders to train on")
        layers = None if self.layers is None else _indices(self.layers)
        flags: dict[str, Any] = vars(self) | {"text": flat(self.text), "layers": layers}
        del flags["imports"]
        with within_memory("--batch-size or --seq-len"):
            convert(**flags, report=Console())


def _indices(text: str) -> list[int]:
    spans = [re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise ValueError(f'--layers must be indices and rising ranges, such as "0,4-7", got {text!r}')
    return [index for span in ranges for index in span]
