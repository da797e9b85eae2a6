"""Text from a byte-level model, as it is produced."""

import codecs
import sys
import unicodedata
from collections.abc import Iterator

import torch

from seqmix.models import HybridLM, generation
from seqmix.training import loop

DEFAULT_TEMPERATURE = 0.8


def print_continuation(
    model: HybridLM, prompt: bytes, max_new_tokens: int, sampler: generation.Sampler
) -> None:
    """Print `prompt`, then each character as soon as its last byte is drawn, then a line end."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    try:
        with loop.autocast(model.lm_head.weight.device, model.lm_head.weight.dtype):
            for piece in _pieces(model, prompt, max_new_tokens, sampler):
                _show(decoder.decode(piece))
    finally:
        _show(decoder.decode(b"", final=True) + "\n")


def _pieces(
    model: HybridLM, prompt: bytes, max_new_tokens: int, sampler: generation.Sampler
) -> Iterator[bytes]:
    yield prompt
    input_ids = torch.tensor([list(prompt)], device=model.lm_head.weight.device)
    for token in generation.stream(model, input_ids, None, max_new_tokens, sampler):
        yield bytes([int(token)])


def _show(text: str) -> None:
    """A model may draw any byte, so control codes and what the terminal cannot encode are replaced."""
    text = "".join("\ufffd" if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, errors="replace").decode(encoding), end="", flush=True)
