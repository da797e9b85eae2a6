"""Joining files and folders into one text, which is kept on the disk."""

import hashlib
import os
import sysconfig
import tempfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from seqmix.training.textfile import NotTextError, Record, read_pieces

DEFAULT_FIELD = "text"

# Installed packages are not the standard library, and only some builds of Python ship its tests.
_NOT_STANDARD = ("site-packages", "dist-packages", "test", "tests", "idle_test")


@dataclass(frozen=True)
class Text:
    """What was written into a file, and a reason for each source that was left out.

    `raw_json` are the .json files that hold no records, and so went in as they stand.
    """

    size: int
    digest: str
    num_files: int
    skipped: list[str]
    raw_json: list[Path]


@contextmanager
def scratch_file() -> Iterator[IO[bytes]]:
    """A file that vanishes with the process. /var/tmp is preferred, as /tmp is often in memory."""
    on_disk = "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK)
    file = tempfile.TemporaryFile(dir="/var/tmp" if on_disk else None)  # noqa: SIM115
    try:
        yield file
    finally:
        with suppress(OSError):  # on a full disk, closing tries the failed write again
            file.close()


@contextmanager
def filling(scratch: IO[bytes]) -> Iterator[None]:
    """Surrounds the writes to a `scratch_file`, and says what to do if they fail."""
    try:
        yield
        scratch.flush()
    except OSError as error:
        raise OSError(f"cannot keep a copy of the text ({error}); set TMPDIR to a larger disk") from error


def read_text(
    paths: Sequence[Path],
    into: IO[bytes],
    text_field: str = DEFAULT_FIELD,
    outputs: Collection[Path] = (),
    *,
    end: bytes = b"",
) -> Text:
    """Read files and, recursively, folders. A named file must be text; in a folder, others are skipped.

    `outputs` are what runs write. They are passed over, or the text would change as they ran.
    `end` is written after each document, which is a record or else a file.
    """
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist; give a text file or a folder of them")
    walk = _Walk(outputs=outputs)
    files = [file for path in paths for file in (walk.files(path) if path.is_dir() else [path])]
    text = _join(files, set(paths), into, text_field, end, walk.skipped)
    if not text.size:
        reason = f" ({text.skipped[0]})" if text.skipped else ""
        raise ValueError(f"{', '.join(map(str, paths))} is empty: it holds no text to train on{reason}")
    return text


def read_standard_library(into: IO[bytes], *, end: bytes = b"") -> Text:
    """Read the sources of the running Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    sources = [path for path in _Walk(excluded=_NOT_STANDARD).files(root) if path.suffix == ".py"]
    text = _join(sources, (), into, DEFAULT_FIELD, end, [])
    if not text.size:
        raise FileNotFoundError(f"this Python has no standard-library sources in {root}; use --text")
    return replace(text, skipped=[])  # its few repeated files are nothing for the user to act on


class _Walk:
    """Lists folders in a fixed order, without hidden names. It follows links, and enters a folder once."""

    def __init__(self, *, excluded: Collection[str] = (), outputs: Collection[Path] = ()) -> None:
        self.skipped: list[str] = []
        self._excluded, self._outputs = excluded, {path.resolve() for path in outputs}
        self._entered: dict[Path, Path] = {}

    def files(self, folder: Path) -> Iterator[Path]:
        here = folder.resolve()
        if here in self._entered:
            self.skipped.append(f"{folder} repeats {self._entered[here]}")
            return
        self._entered[here] = folder
        inner = []
        for name in sorted(os.listdir(folder)):
            path = folder / name
            if name.startswith(".") or name in self._excluded or here / name in self._outputs:
                continue
            if path.is_file():
                yield path
            elif not path.is_dir():
                self.skipped.append(f"{path} is neither a file nor a folder, nor a link to one")
            elif here.is_relative_to(path.resolve()):
                self.skipped.append(f"{path} is a link to a folder that it is in")
            else:
                inner.append(path)
        for path in inner:
            yield from self.files(path)


def _join(
    files: Iterable[Path],
    required: Collection[Path],
    into: IO[bytes],
    text_field: str,
    end: bytes,
    skipped: list[str],
) -> Text:
    first_with: dict[bytes, Path] = {}
    raw_json: list[Path] = []
    with filling(into):
        for path in files:
            start = into.tell()
            try:
                digest = _append(read_pieces(path, text_field, raw_json), into, end)
            except NotTextError as error:
                if path in required:
                    raise
                skipped.append(str(error))
                digest = None
            if digest in first_with:  # a second copy would put held-out text into training
                skipped.append(f"{path} repeats {first_with[digest]}")
            elif digest is not None:
                first_with[digest] = path
                continue
            into.truncate(into.seek(start))
    whole = hashlib.sha256(b"".join(first_with)).hexdigest()
    return Text(into.tell(), whole, len(first_with), skipped, raw_json)


def _append(pieces: Iterator[bytes], into: IO[bytes], end: bytes) -> bytes | None:
    """Write a file's text and a final line end. Return their digest, or None if the text is blank."""
    digest, is_blank, piece = hashlib.sha256(), True, b""

    def write(data: bytes) -> None:
        digest.update(data)
        into.write(data)

    for piece in pieces:
        write(piece + end if isinstance(piece, Record) else piece)
        is_blank = is_blank and piece.isspace()
    if not isinstance(piece, Record):
        write(end if piece.endswith(b"\n") else b"\n" + end)
    return None if is_blank else digest.digest()
