"""Long windows that no model trains on, and two scores: loss by position, and passkey retrieval."""

import io
import random
from collections.abc import Iterable, Sequence
from itertools import pairwise, takewhile
from operator import eq
from pathlib import Path

import torch
from torch import Tensor

from seqmix.integrations.tokenizer import Tokenizer
from seqmix.training import loop
from seqmix.training.saved import Model
from seqmix.training.text import read_text
from seqmix.training.vocabulary import Vocabulary

_FIRST_SPAN = 256
_TOKENS_AT_ONCE = 16384

_TASK = "There is a pass key hidden in this text. Remember it.\n"
_FILLER = " The grass is green. The sky is blue. The sun is yellow. Here we go. There and back again."
_NEEDLE = " The pass key is {0}. Remember it. {0} is the pass key."
_QUESTION = "\nWhat is the pass key? The pass key is"

Trial = tuple[Tensor, int]  # tokens, and how many of the last are the answer


def tokens_of(text: bytes, vocabulary: Vocabulary) -> list[int]:
    """With no start token. A tokenizer gets only the characters that are whole."""
    if isinstance(vocabulary, Tokenizer):
        text = text.decode(errors="ignore").encode()
    file = vocabulary.encode_file(io.BytesIO(text), io.BytesIO())
    file.seek(0)
    stored = bytearray(file.read())
    return torch.frombuffer(stored, dtype=vocabulary.dtype).tolist() if stored else []


def set_aside(text: bytes, vocabulary: Vocabulary, count: int, width: int) -> tuple[Tensor, bytes]:
    """Cut `count` evenly spaced windows of `width` tokens out of `text`. Return them, and the rest."""
    stride, windows, rest = len(text) // count, [], []
    for index in range(count):
        part, size, tokens = text[index * stride : (index + 1) * stride], 0, []
        while len(tokens) < width:  # Bytes that hold enough tokens are found by trial.
            size = max(width, size + size // 4 + 1)
            if 2 * size > stride:
                raise ValueError(
                    f"the text is too short: {count} windows of {width:,} tokens would take over half of "
                    f"its {len(text):,} bytes"
                )
            tokens = tokens_of(part[-size:], vocabulary)
        windows.append(_window(tokens, vocabulary, width))
        rest.append(part[:-size])
    return torch.tensor(windows), b"".join(rest).decode(errors="ignore").encode()


def file_starts(
    paths: Sequence[Path], vocabulary: Vocabulary, ends: Sequence[int], *, trained_on: bytes
) -> dict[str, Tensor]:
    """By name, the start of each file, as far as it fills whole spans."""
    windows = {}
    for path in paths:
        read_text([path], text := io.BytesIO())
        tokens = _window(tokens_of(text.getvalue(), vocabulary), vocabulary, None)
        if filled := [end for end in ends if end < len(tokens)]:
            if text.getvalue() in trained_on:
                raise ValueError(f"{path} is part of the text to train on; score on other files")
            windows[str(path)] = torch.tensor(tokens[: filled[-1] + 1])
    if not any(len(window) > ends[-1] for window in windows.values()):
        raise ValueError(f"no file to score on has {ends[-1] + 1:,} tokens; lower --length")
    return windows


def span_ends(context: int, length: int) -> list[int]:
    """Spans of positions double in size, and start afresh past the context, where RoPE soon fails."""
    ends = {context, *(context + (context >> shift) for shift in (3, 2, 1))}
    ends |= {_FIRST_SPAN << power for power in range(length.bit_length())}
    return [*sorted(end for end in ends if end < length), length]


def span_names(ends: Sequence[int]) -> list[str]:
    return [f"{start} to {end - 1}" for start, end in pairwise([0, *ends])]


@torch.no_grad()
def token_losses(model: Model, windows: Tensor) -> Tensor:
    """In nats, `[windows, width - 1]`."""
    device, losses = model.eval().lm_head.weight.device, []
    for batch in windows.to(device).split(max(1, _TOKENS_AT_ONCE // windows.shape[1])):
        with loop.autocast(device):
            losses.append(model(batch[:, :-1], targets=batch[:, 1:]))
    if not (joined := torch.cat(losses)).isfinite().all():
        raise FloatingPointError("the loss is not finite on the held-out text")
    return joined


def span_losses(model: Model, windows: Iterable[Tensor], ends: Sequence[int]) -> list[list[float]]:
    """For each span, the mean loss of each window that reaches its end."""
    losses = [token_losses(model, window[None])[0] for window in windows]
    return [[x[a:b].mean().item() for x in losses if len(x) >= b] for a, b in pairwise([0, *ends])]


def perplexities(losses: Sequence[Sequence[float]]) -> list[float]:
    """Of each span of `span_losses`."""
    return [loop.perplexity(sum(span) / len(span)) for span in losses]


def passkey_trials(vocabulary: Vocabulary, length: int, count: int) -> list[Trial]:
    """Texts of `length` tokens, the same at every call. The key moves evenly from start to end."""

    def encode(text: str) -> list[int]:
        return tokens_of(text.encode(), vocabulary)

    rng, trials = random.Random(length), []
    task, filler, question = _window(encode(_TASK), vocabulary, None), encode(_FILLER), encode(_QUESTION)
    for index in range(count):
        key = rng.randrange(10_000, 100_000)
        needle, end = encode(_NEEDLE.format(key)), encode(f"{_QUESTION} {key}")
        if (room := length - len(task) - len(needle) - len(end)) < 0:
            raise ValueError(f"a passkey needs {length - room} tokens, got {length}; raise --context")
        hay = (filler * (room // len(filler) + 1))[:room]
        depth = int((index + rng.random()) / count * room) // len(filler) * len(filler)  # between sentences
        answer = len(end) - sum(takewhile(bool, map(eq, question, end)))  # all after the tokens they share
        trials.append((torch.tensor([*task, *hay[:depth], *needle, *hay[depth:], *end]), answer))
    return trials


@torch.no_grad()
def retrieves(model: Model, trial: Trial) -> bool:
    """Whether greedy decoding would give the answer: each of its tokens is the likeliest one."""
    device = model.eval().lm_head.weight.device
    tokens, answer = trial[0].to(device), trial[1]
    with loop.autocast(device):
        logits = model.lm_head(model.backbone(tokens[None, :-1])[0, -answer:])
    return torch.equal(logits.argmax(-1), tokens[-answer:])


def _window(tokens: list[int], vocabulary: Vocabulary, width: int | None) -> list[int]:
    return (tokens if vocabulary.start_token is None else [vocabulary.start_token, *tokens])[:width]
