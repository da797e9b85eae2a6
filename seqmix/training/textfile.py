"""One file, as people save it, in pieces of UTF-8 with LF line ends."""

import io
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_HEAD_BYTES = 4096
_PIECE_CHARACTERS = 128 * 1024
_PARQUET_ROWS = 256
# A legacy code page can only be guessed, and a wrong guess would go unnoticed.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}
_JSON_LINES = (".jsonl", ".ndjson", ".jsonlines")

_Records = Iterable[tuple[str, object]]  # each with its place in the file, such as "line 3"


class NotTextError(ValueError):
    """A file that cannot be read as text."""


class Record(bytes):
    """A piece that is the whole text of one record."""


def read_pieces(path: Path, text_field: str, raw_json: list[Path]) -> Iterator[bytes]:
    """Yield the text of `path`, or the `text_field` of each of its records, and never an empty piece.

    A .json file without records is plain text, and is added to `raw_json`.
    """
    suffix = (path.with_suffix("") if path.suffix.lower() in _COMPRESSIONS else path).suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _texts(_parquet_rows(path, text_field), text_field)
        elif suffix == ".json":
            yield from _json(path, text_field, raw_json)
        else:
            with _open(path) as file:
                yield from _texts(_json_lines(file), text_field) if suffix in _JSON_LINES else _plain(file)
    except Exception as error:  # each decompressor has error classes of its own
        raise NotTextError(f"cannot read {path}: {error}") from error


@contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    import chardet
    from fsspec.compression import compr

    decompress = compr[_COMPRESSIONS.get(path.suffix.lower())]
    with path.open("rb") as stored, io.BufferedReader(decompress(stored, mode="rb"), _HEAD_BYTES) as raw:
        found = chardet.detect(raw.peek(), include_encodings=_ENCODINGS, no_match_encoding="utf-8")
        yield io.TextIOWrapper(raw, found["encoding"] or "utf-8", errors="surrogateescape")


def _plain(file: IO[str]) -> Iterator[bytes]:
    line = 1
    while piece := file.read(_PIECE_CHARACTERS):
        yield _encoded(piece, line)
        line += piece.count("\n")


def _encoded(text: str, first_line: int) -> bytes:
    """A byte that could not be decoded is in `text` as a surrogate, so that its line can be named."""
    if "\0" in text:
        raise ValueError("it is a binary file, with zero bytes; if it is text, save it as UTF-8")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line, byte = first_line + text.count("\n", 0, error.start), ord(text[error.start]) & 0xFF
        raise ValueError(f"it is not UTF-8: line {line} has the byte {byte:#04x}; save it as UTF-8") from None


def _json_lines(lines: Iterable[str]) -> _Records:
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff")  # files that were joined keep their marks
        if line.strip():
            try:
                yield f"line {number}", json.loads(_encoded(line, number))
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not valid JSON ({error.msg})") from None


def _json(path: Path, text_field: str, raw_json: list[Path]) -> Iterator[bytes]:
    """Data sets give this ending to JSON Lines as well as to one document, which is read whole."""
    with _open(path) as file:
        first, second = (next(filter(str.strip, file), "") for _ in range(2))
    with _open(path) as file:
        if second and isinstance(_parsed(first), dict):
            yield from _texts(_json_lines(file), text_field)
            return
        text = file.read()
    records = document if isinstance(document := _parsed(text), list) else [document]
    if any(isinstance(record, dict) and text_field in record for record in records):
        yield from _texts(((f"record {n}", record) for n, record in enumerate(records, 1)), text_field)
    elif text:
        yield _encoded(text, 1)
        raw_json.append(path)


def _parsed(text: str) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _parquet_rows(path: Path, text_field: str) -> _Records:
    try:
        from pyarrow import parquet
    except ModuleNotFoundError:
        raise ValueError('parquet needs an extra: pip install "seqmix[parquet]"') from None

    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
        # Without the field, all the columns are read, for the message that lists them.
        columns = [text_field] if text_field in table.schema_arrow.names else None
        rows = (
            row for batch in table.iter_batches(_PARQUET_ROWS, columns=columns) for row in batch.to_pylist()
        )
        yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _texts(records: _Records, text_field: str) -> Iterator[bytes]:
    for place, record in records:
        if not isinstance(record, dict):
            raise ValueError(f"{place} holds a {type(record).__name__}, not an object")
        if text_field not in record:
            raise ValueError(
                f"{place} has no field {text_field!r}; choose from {[*record]} with --text-field"
            )
        if not isinstance(text := record[text_field], str | None):
            raise ValueError(f"{place} has a {type(text).__name__} in {text_field!r}, not a string")
        try:
            piece = (text or "").encode().replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        except UnicodeEncodeError as error:
            raise ValueError(f"{place} has half of a surrogate pair, {error.object[error.start]!a}") from None
        if piece.strip():
            yield Record(piece if piece.endswith(b"\n") else piece + b"\n")
