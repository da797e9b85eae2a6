"""A transformers tokenizer, as the commands use it."""

import filecmp
import json
import os
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import torch

from seqmix.integrations.extras import import_transformers
from seqmix.integrations.pretrained import is_hub_name
from seqmix.models import storage

END_OF_DOCUMENT = b"\xff"  # in a file of text, as UTF-8 never has this byte

_CONFIG = "tokenizer_config.json"
_PIECE_BYTES = 64 * 1024
_PIECES_AT_ONCE = 32  # the tokenizer shares them out among the cores
_CONTEXT = 8  # tokens; some decoders drop or add a space according to what came before


def tokenizer_files(folder: Path) -> list[Path]:
    """What `Tokenizer.save` may have written there."""
    names = (
        "tokenizer*",
        "*chat_template*",
        "*_tokens*.json",
        "generation_config.json",
        "vocab.*",
        "merges.txt",
    )
    return [path for name in names for path in folder.glob(name)] if holds_tokenizer(folder) else []


def holds_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (_CONFIG, "tokenizer.json"))


class Tokenizer:
    """The tokenizer of `source`, a name on the Hub or a folder. It must fit a model's `vocab_size`."""

    dtype = torch.int32

    def __init__(self, source: str | os.PathLike[str], vocab_size: int | None = None) -> None:
        transformers = import_transformers()
        problem = f"cannot load the tokenizer of {source}"
        if is_hub_name(source):
            problem += ": there is no such folder, and it could not be read from the Hugging Face Hub"
        elif not Path(source).is_dir():
            found = "it is not a folder" if Path(source).exists() else "there is no such folder"
            raise FileNotFoundError(f"{problem}: {found}; give a folder, or a name on the Hugging Face Hub")
        # A seqmix model's config says nothing about its tokenizer, and transformers may not know its type.
        config = {"config": transformers.PreTrainedConfig()} if storage.holds_model(Path(source)) else {}
        try:
            self._inner = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False, **config
            )
        except Exception as error:  # tokenizers raises the bare class
            raise ValueError(f"{problem}: {error}") from error
        self.size: int = max(self._inner.get_vocab().values(), default=0) + 1
        if len(self._inner) <= len(self._inner.all_special_ids):
            raise ValueError(f"{source} has no tokenizer; put one there with its save_pretrained")
        if vocab_size is not None and self.size > vocab_size:
            raise ValueError(
                f"the tokenizer of {source} has {self.size:,} tokens, but the model has {vocab_size:,}"
            )
        self.separator: int | None = self._inner.eos_token_id
        start = self._inner.bos_token_id
        self.start_token: int | None = start if self._inner.encode("a")[:1] == [start] else None
        try:
            generation = transformers.GenerationConfig.from_pretrained(source)
        except (OSError, ValueError):
            generation = None
        # A model may end at several tokens, which only its generation config lists.
        self._marks = {
            name: getattr(self._inner, name) if (own := getattr(generation, name, None)) is None else own
            for name in ("bos_token_id", "eos_token_id", "pad_token_id")
        }
        ends = self._marks["eos_token_id"]
        listed = ends if isinstance(ends, list) else [ends]
        self.end_tokens: Collection[int] = {*listed, self._inner.eos_token_id} - {None}

    def encode(self, prompt: str) -> list[int]:
        [tokens] = self._encode([prompt.encode(errors="replace")])
        if not tokens:
            raise ValueError(f"the tokenizer finds no token in {prompt!r}")
        return tokens if self.start_token in (None, tokens[0]) else [self._inner.bos_token_id, *tokens]

    def encode_file(self, text: IO[bytes], into: IO[bytes]) -> IO[bytes]:
        """Return a file of the tokens of the UTF-8 `text`, in which `separator` ends a document."""
        text.seek(0)
        while pieces := [piece for _ in range(_PIECES_AT_ONCE) if (piece := _read_piece(text))]:
            split = [piece.split(END_OF_DOCUMENT) for piece in pieces]
            encoded = iter(self._encode([part for parts in split for part in parts]))
            for parts in split:
                ended = [token for _ in parts for token in (*next(encoded), self.separator)]
                into.write(np.array(ended[:-1], np.int32).tobytes())
        return into

    def decode(self, tokens: Iterable[int]) -> Iterator[str]:
        """Yield each piece of text as soon as its characters are whole."""
        shown: list[int] = []
        held: list[int] = []
        for token in tokens:
            held.append(token)
            piece = self._text_after(shown, held)
            if piece and not piece.endswith("\ufffd"):  # which may be the first bytes of a character
                yield piece
                shown, held = held if len(held) > _CONTEXT else (shown + held)[-_CONTEXT:], []
        yield self._text_after(shown, held)

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files, each whole or not at all, and never over different ones."""
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".tokenizer", dir=folder) as staged:
            self._inner.save_pretrained(staged)
            # Without this file, transformers would generate past the end of a text.
            (Path(staged) / "generation_config.json").write_text(json.dumps(self._marks, indent=2) + "\n")
            files = {
                new: folder / new.relative_to(staged) for new in Path(staged).rglob("*") if new.is_file()
            }
            for new, path in files.items():
                if path.exists() and not filecmp.cmp(new, path, shallow=False):
                    raise FileExistsError(
                        f"{folder} holds another tokenizer's {path.name}; choose another folder"
                    )
            for new, path in files.items():
                storage.flush(new)
                path.parent.mkdir(exist_ok=True)
                os.replace(new, path)

    def _encode(self, pieces: list[bytes]) -> list[list[int]]:
        texts = [piece.decode() for piece in pieces]
        return self._inner(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def _text_after(self, before: list[int], tokens: list[int]) -> str:
        known, whole = (
            self._inner.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            for ids in (before, before + tokens)
        )
        return whole[len(known) :]


def _read_piece(text: IO[bytes]) -> bytes:
    """Read up to a line end, or in a very long line up to the end of a character."""
    piece = text.read(_PIECE_BYTES) + text.readline(_PIECE_BYTES)
    while byte := text.read(1):
        if byte[0] & 0xC0 != 0x80:
            text.seek(-1, os.SEEK_CUR)
            break
        piece += byte
    return piece
