"""Reading text as people save it, into UTF-8 bytes with LF line ends."""

import codecs
import os
import sysconfig
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_HEAD_BYTES = 4096

# Installed packages are not the standard library, and only some builds of Python ship its tests.
_NOT_STANDARD = ("site-packages", "dist-packages", "test", "tests", "idle_test")


class NotTextError(ValueError):
    """A file that cannot be decoded."""


@dataclass(frozen=True)
class Text:
    """Files joined into one text, and a reason for each file that was left out."""

    data: bytes
    num_files: int
    skipped: list[str]


def read_text(paths: Sequence[Path]) -> Text:
    """Read files and, recursively, folders. A named file must be text; in a folder, others are skipped."""
    files: list[Path] = []
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist; give a text file or a folder of them")
        files += _walk(path) if path.is_dir() else [path]
    text = _join(files, required=set(paths))
    if not text.data:
        reason = f" ({text.skipped[0]})" if text.skipped else ""
        raise ValueError(f"{', '.join(map(str, paths))} is empty: it holds no text to train on{reason}")
    return text


def read_standard_library() -> Text:
    """Read the sources of the running Python's standard library."""
    root = Path(sysconfig.get_path("stdlib"))
    text = _join([path for path in _walk(root, _NOT_STANDARD) if path.suffix == ".py"], required=())
    if not text.data:
        raise FileNotFoundError(f"this Python has no standard-library sources in {root}; use --text")
    return replace(text, skipped=[])  # its few repeated files are nothing for the user to act on


def read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        encoding = _encoding(head)
        binary = encoding == "utf-8" and b"\0" in head
        raw = head if binary else head + file.read()  # a large binary file is never read whole
    try:
        text = "\0" if binary else raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding).count("\n") + 1
        raise NotTextError(
            f"{path} is not {encoding.upper()} text: line {line} has the byte {raw[error.start]:#04x}; "
            "save it as UTF-8"
        ) from error
    if "\0" in text:
        raise NotTextError(f"{path} is a binary file, with zero bytes; if it is text, save it as UTF-8")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").encode()


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of each space, line end, digit and Latin letter.
    if b"\0" in head:
        for encoding in ("utf-16-le", "utf-16-be"):
            sample = head.decode(encoding, errors="ignore")
            plain = "".join(char for char in sample if char.isascii())
            visible = "".join(plain.split())
            if len(plain) > len(sample) / 10 and visible != plain and visible.isprintable():
                return encoding
    return "utf-8"


def _walk(root: Path, excluded: Collection[str] = ()) -> Iterator[Path]:
    """Yield the files under `root` in a fixed order, passing over hidden ones."""

    def fail(error: OSError) -> None:
        raise error

    for folder, folders, names in os.walk(root, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in excluded)
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file())


def _join(files: Sequence[Path], required: Collection[Path]) -> Text:
    contents: dict[bytes, Path] = {}
    skipped = []
    for path in files:
        try:
            content = read_file(path)
        except (NotTextError, PermissionError) as error:
            if path in required:
                raise
            skipped.append(str(error))
            continue
        if not content.strip():
            continue
        if not content.endswith(b"\n"):
            content += b"\n"
        if content in contents:  # a second copy would put held-out text into training
            skipped.append(f"{path} repeats {contents[content]}")
        else:
            contents[content] = path
    return Text(b"".join(contents), len(contents), skipped)
