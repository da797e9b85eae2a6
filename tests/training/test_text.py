"""Reading text, and splitting it."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import sysconfig
import tracemalloc
import zipfile
from pathlib import Path

import pytest
import torch
from fsspec.compression import compr
from hypothesis import given
from hypothesis import strategies as st

from seqmix.training import textfile
from seqmix.training.corpus import Corpus
from seqmix.training.text import read_standard_library, read_text, scratch_file

SAMPLE = "Déjà vu, 東京 🙂\n\tsecond line\n"


def read(path, **options):
    into = io.BytesIO()
    assert read_text([path], into, **options).size == len(into.getvalue())
    return into.getvalue()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_every_way_of_saving_gives_the_same_bytes(mark, encoding, line_end, tmp_path, monkeypatch):
    monkeypatch.setattr(textfile, "_PIECE_CHARACTERS", 7)  # so that pieces end inside CRLFs
    (tmp_path / "text").write_bytes(mark + (SAMPLE * 300).replace("\n", line_end).encode(encoding))
    assert read(tmp_path / "text") == (SAMPLE * 300).encode()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Это простой текст\n", "一つ一つの言葉と意味を書きました\n"])
def test_unmarked_utf_16_needs_no_latin_letters(encoding, text, tmp_path):
    (tmp_path / "text").write_bytes((text * 9).encode(encoding))
    assert read(tmp_path / "text") == (text * 9).encode()


def test_a_folder_gives_each_text_once_in_order_and_reports_the_rest(tmp_path):
    files = {
        "b.txt": b"two",
        "a.txt": b"one\n",
        "deep/c.md": b"three\n",
        "deep/copy.txt": b"one\r\n",
        "empty.txt": b"",
        "logo.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
        "old.txt": b"caf\xe9",
        ".git/HEAD": b"hidden",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    text = read_text([tmp_path], into := io.BytesIO())
    assert (into.getvalue(), text.num_files) == (b"one\ntwo\nthree\n", 3)
    for reason, words in zip(
        text.skipped,
        ["logo.png: it is a binary", "old.txt: it is not UTF-8", "copy.txt repeats"],
        strict=True,
    ):
        assert words in reason


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9\n", "is not UTF-8: line 2 has the byte 0xe9; save it as UTF-8"),
        pytest.param(b"fine\n" * 99_999 + b"caf\xc3", "line 100000 has the byte 0xc3", id="cut short"),
        (bytes(range(256)), "is a binary file"),
        (b"caf\xe9", "line 1 has the byte 0xe9"),  # which is valid UTF-16 too
        ("言葉と意味\n".encode("shift-jis") * 9, "save it as UTF-8"),
        (bytes(64), "is a binary file"),
        (codecs.BOM_UTF8, "is empty"),
        (b" \r\n", "is empty"),
    ],
)
def test_a_named_file_must_be_text(content, message, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / "text")


@pytest.mark.parametrize("name", ["a.jsonl", "a.NDJSON", "a.json"])
@pytest.mark.parametrize(
    ("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_json_lines_give_the_text_of_each_record(name, encoding, line_end, tmp_path):
    texts = [SAMPLE, "a\u2028b\r\nc", None, "", "long " * 99_999]
    lines = [json.dumps({"id": 1, "body": text}, ensure_ascii=False) for text in texts]
    (tmp_path / name).write_bytes(line_end.join([*lines[:2], "", *lines[2:]]).encode(encoding))
    assert read(tmp_path / name, text_field="body") == f"{SAMPLE}a\u2028b\nc\n{texts[-1]}\n".encode()


@pytest.mark.parametrize("content", ['{"name": "one"}\n', '[{"body": "a"},\n{"body": "b"}]\n', "// no\n"])
def test_other_json_is_plain_text_and_is_named(content, tmp_path):
    (tmp_path / "a.json").write_text(content)
    (tmp_path / "b.json").write_text('{"text": "c"}')
    assert read(tmp_path) == f"{content}c\n".encode()
    assert read_text([tmp_path], io.BytesIO()).raw_json == [tmp_path / "a.json"]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_the_text_of_each_record(indent, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": SAMPLE}, {"text": "b"}], indent=indent))
    assert read(tmp_path / "a.json") == f"{SAMPLE}b\n".encode()


def zstd(data):
    with compr["zstd"](packed := io.BytesIO(), mode="wb") as file:
        file.write(data)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("ending", "compress"),
    {"gz": gzip.compress, "zst": zstd, "bz2": bz2.compress, "XZ": lzma.compress}.items(),
)
@pytest.mark.parametrize("name", ["a[1].txt", "a.jsonl", "a.json"])
def test_a_compressed_file_is_read_whole_or_refused(name, ending, compress, tmp_path):
    content = SAMPLE if name.endswith("txt") else json.dumps({"text": SAMPLE}) + "\r\n"
    path, packed = tmp_path / f"{name}.{ending}", compress(content.encode())
    path.write_bytes(packed * 2)  # as `cat` joins them
    assert read(path) == SAMPLE.encode() * 2
    path.write_bytes((packed * 2)[:-9])
    with pytest.raises(ValueError, match=r"cannot read .* ended before"):
        read(path)


def test_an_archive_is_not_taken_for_its_first_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", SAMPLE)
    with pytest.raises(ValueError, match="is a binary file"):
        read(tmp_path / "a.zip")


def test_parquet_gives_the_text_of_each_row(tmp_path):
    pyarrow, parquet = map(pytest.importorskip, ("pyarrow", "pyarrow.parquet"))
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.table({"id": [1, 2, 3], "body": [SAMPLE, None, "b"]}), path, row_group_size=2)
    assert read(path, text_field="body") == f"{SAMPLE}b\n".encode()
    with pytest.raises(ValueError, match=r"row 1 has no field 'text'; choose from \['id', 'body'\]"):
        read(path)


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs a path for a pipe")
def test_a_pipe_is_read():
    reader, writer = os.pipe()
    os.write(writer, SAMPLE.encode())
    os.close(writer)
    assert read(Path(f"/dev/fd/{reader}")) == SAMPLE.encode()
    os.close(reader)


def test_linked_folders_are_read_once_and_other_links_are_named(tmp_path):
    for name in ("texts/a.txt", "elsewhere/b.txt", "unrelated/c.txt"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(name)
    links = {"linked": "../elsewhere", "twice": "../elsewhere", "up": "..", "gone": "no", "self": "self"}
    for name, target in links.items():
        (tmp_path / "texts" / name).symlink_to(target)
    (tmp_path / "elsewhere/back").symlink_to("../texts")
    text = read_text([tmp_path / "texts"], into := io.BytesIO())
    assert into.getvalue() == b"texts/a.txt\nelsewhere/b.txt\n"
    assert [Path(reason.split()[0]).name for reason in text.skipped] == [
        "gone",
        "self",
        "up",
        "back",
        "twice",
    ]


def test_records_without_the_field_are_not_taken_for_plain_text(tmp_path):
    (tmp_path / "a.json").write_text('{"body": "a"}\n\n{"body": "b"}\n')
    with pytest.raises(ValueError, match=r"line 1 has no field 'text'; choose from \['body'\]"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "cut', "is not valid JSON"),
        ("[1]", "holds a list, not an object"),
        ('{"body": "b"}', r"has no field 'text'; choose from \['body'\] with --text-field"),
        ('{"text": ["b"]}', "has a list in 'text', not a string"),
        (r'{"text": "\ud83d"}', "has half of a surrogate pair"),
    ],
)
def test_a_bad_record_is_named_by_its_line(line, message, tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n\n{line}\n')
    with pytest.raises(ValueError, match=f"cannot read .*a.jsonl: line 3 {message}"):
        read(tmp_path / "a.jsonl")
    (tmp_path / "b.txt").write_text("b")
    assert read(tmp_path) == b"b\n"  # in a folder, none of the file is used


def test_a_run_does_not_read_its_own_output(tmp_path):
    (tmp_path / "out").mkdir()
    for name in ("a.txt", "config.json", "out/run.json"):
        (tmp_path / name).write_text(name)
    assert read(tmp_path, outputs=[tmp_path / "out", tmp_path / "config.json"]) == b"a.txt\n"


@pytest.mark.parametrize("name", ["one line.txt", "records.jsonl"])
def test_memory_holds_little_of_a_large_text(name, tmp_path):
    record = json.dumps({"text": "word " * 2000}) + "\n" * name.endswith("jsonl")
    (tmp_path / name).write_text(record * 3000)
    (tmp_path / "small").write_text(SAMPLE)
    read(tmp_path / "small")  # which imports the libraries
    tracemalloc.start()
    try:
        with scratch_file() as copy:
            size = read_text([tmp_path / name], copy).size
            Corpus(copy, 512).sample(32, seed=0, step=1)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size > 30e6
    assert peak < 3e6


def test_the_default_text_is_the_standard_library_alone(tmp_path, monkeypatch):
    read_standard_library(into := io.BytesIO())
    assert b"def namedtuple(" in into.getvalue()
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "other.py").write_text("installed")
    (tmp_path / "LICENSE.txt").write_text("not a source")
    with pytest.raises(FileNotFoundError, match="no standard-library sources"):
        read_standard_library(io.BytesIO())


@given(seq_len=st.integers(1, 9), size=st.integers(20, 256))
def test_held_out_bytes_are_never_trained_on(seq_len, size):
    corpus = Corpus(io.BytesIO(bytes(range(size))), seq_len)  # each byte is its own position
    assert (corpus.held_out.diff() == 1).all()
    rest = torch.tensor(sorted(set(range(size)) - set(corpus.held_out.flatten().tolist())))
    assert corpus.train_size == len(rest)
    drawn = corpus.sample(4000, seed=0, step=1).unique(dim=0)
    assert drawn.tolist() == rest.unfold(0, seq_len + 1, 1).tolist()


def test_a_batch_follows_from_the_seed_and_the_step():
    corpus = Corpus(io.BytesIO(bytes(range(256))), seq_len=3)
    batch = corpus.sample(8, seed=1, step=2)
    assert torch.equal(corpus.sample(8, seed=1, step=2, rows=slice(4, 8)), batch[4:])
    assert not torch.equal(corpus.sample(8, seed=1, step=3), batch)
    assert not torch.equal(corpus.sample(8, seed=2, step=2), batch)


def test_held_out_text_samples_each_part_in_proportion():
    corpus = Corpus(io.BytesIO(b"a" * 100_000 + b"b" * 300_000), seq_len=99)
    assert corpus.held_out.numel() == 20_000
    assert (corpus.held_out == ord("a")).sum() == 5_000
