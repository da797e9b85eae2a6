"""Between text and a model's tokens: bytes, or the tokenizer that is saved beside the model."""

import codecs
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import torch

from seqmix.integrations.tokenizer import END_OF_DOCUMENT, Tokenizer, holds_tokenizer
from seqmix.training.corpus import MAX_HELD_OUT, VOCAB_SIZE, Corpus
from seqmix.training.text import filling


class Bytes:
    """The vocabulary of `seqmix train` without a tokenizer, with the members of `Tokenizer`."""

    size = VOCAB_SIZE
    dtype = torch.uint8  # of the tokens in a file
    start_token = None  # what the model expects before any text
    separator = END_OF_DOCUMENT[0]
    end_tokens = ()

    def encode(self, prompt: str) -> list[int]:
        # Bytes of an argument that were not text in the locale's encoding reach the model as they came.
        return list(prompt.encode(errors="surrogateescape" if os.name == "posix" else "replace"))

    def encode_file(self, text: IO[bytes], into: IO[bytes]) -> IO[bytes]:
        return text

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        return codecs.iterdecode((bytes([token]) for token in tokens), "utf-8", errors="replace")

    def save(self, folder: Path) -> None:
        check_no_tokenizer(folder)


Vocabulary = Bytes | Tokenizer


def tokenized(
    text: IO[bytes],
    scratch: IO[bytes],
    vocabulary: Vocabulary,
    seq_len: int,
    *,
    max_held_out: int = MAX_HELD_OUT,
    pack: bool = False,
) -> Corpus:
    """The corpus of the UTF-8 `text`. Its tokens are kept in `scratch`."""
    with filling(scratch):
        tokens = vocabulary.encode_file(text, scratch)
    return Corpus(
        tokens,
        seq_len,
        max_held_out=max_held_out,
        dtype=vocabulary.dtype,
        start_token=vocabulary.start_token,
        separator=vocabulary.separator if pack else None,
    )


def check_no_tokenizer(folder: Path) -> None:
    """A byte-level model that was saved beside a tokenizer would be read through it."""
    if holds_tokenizer(folder):
        raise FileExistsError(
            f"{folder} holds a tokenizer, but this model reads bytes; choose another folder"
        )


def saved_vocabulary(folder: Path, vocab_size: int) -> Vocabulary:
    """The tokenizer in `folder`, or else bytes."""
    if holds_tokenizer(folder):
        return Tokenizer(folder, vocab_size)
    if vocab_size != VOCAB_SIZE:
        raise FileNotFoundError(
            f"{folder} has a vocabulary of {vocab_size} but no tokenizer, and bytes need {VOCAB_SIZE}; "
            "put one there with its save_pretrained"
        )
    return Bytes()
