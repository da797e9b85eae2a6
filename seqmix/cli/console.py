"""Printing: a run's report, and text from a model as it is produced."""

import sys
import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from seqmix.models import HybridLM, generation
from seqmix.training import loop, saved
from seqmix.training.report import Report
from seqmix.training.vocabulary import Vocabulary

DEFAULT_TEMPERATURE = 0.8


@dataclass(frozen=True)
class Console(Report):
    """Labelled lines on standard output, and a progress bar on standard error."""

    is_silent: bool = False  # as are all ranks but the leader

    def say(self, label: str, value: str) -> None:
        if not self.is_silent:
            with tqdm.external_write_mode():
                _show(f"{label + ':':<15}{value}\n")

    @contextmanager
    def progress(self, plan: loop.Plan, done: int) -> Iterator[Callable[[float], None]]:
        with tqdm(
            initial=done,
            total=plan.steps,
            desc=plan.name,
            unit="step",
            mininterval=0.5,
            dynamic_ncols=True,
            disable=self.is_silent,
        ) as bar:

            def advance(loss: float) -> None:
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                bar.update()

            yield advance


def print_continuation(
    model: saved.Model,
    vocabulary: Vocabulary,
    prompt: list[int],
    max_new_tokens: int,
    sampler: generation.Sampler,
) -> None:
    """Print `prompt`, then each character as soon as its last token is drawn, then a line end."""
    ends = [*vocabulary.end_tokens, model.config.extra.get("eos_token_id")]
    tokens = _tokens(model, prompt, max_new_tokens, sampler, ends)
    weight = model.lm_head.weight
    try:
        with loop.autocast(weight.device) if weight.dtype == torch.float32 else nullcontext():
            for piece in vocabulary.decode(tokens):
                _show(piece)
    finally:
        _show("\n")


def _tokens(
    model: Any,
    prompt: list[int],
    max_new_tokens: int,
    sampler: generation.Sampler,
    ends: Collection[object],
) -> Iterator[int]:
    yield from prompt
    input_ids = torch.tensor([prompt], device=model.lm_head.weight.device)
    graphed = isinstance(model, HybridLM)  # Other people's experts may read values on the host.
    for token in generation.generate_tokens(model, input_ids, None, max_new_tokens, sampler, None, graphed):
        if int(token) in ends:
            return
        yield int(token)


def _show(text: str) -> None:
    """A model may draw any byte, and a file may have any name.

    So control codes and what the terminal cannot encode are replaced.
    """
    text = "".join("\ufffd" if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, errors="replace").decode(encoding), end="", flush=True)
