"""Reading text, and splitting it."""

import codecs
import sysconfig

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from seqmix.training.corpus import Corpus
from seqmix.training.text import read_standard_library, read_text

SAMPLE = "Déjà vu, 東京 🙂\n\tsecond line\n"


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
def test_every_way_of_saving_gives_the_same_bytes(mark, encoding, line_end, tmp_path):
    (tmp_path / "text").write_bytes(mark + (SAMPLE * 300).replace("\n", line_end).encode(encoding))
    assert read_text([tmp_path / "text"]).data == (SAMPLE * 300).encode()


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_unmarked_utf_16_needs_no_latin_letters(encoding, tmp_path):
    text = "Это простой текст\n"
    (tmp_path / "text").write_bytes((text * 9).encode(encoding))
    assert read_text([tmp_path / "text"]).data == (text * 9).encode()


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
    text = read_text([tmp_path])
    assert (text.data, text.num_files) == (b"one\ntwo\nthree\n", 3)
    for reason, words in zip(
        text.skipped, ["logo.png is a binary", "old.txt is not UTF-8", "copy.txt repeats"], strict=True
    ):
        assert words in reason


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9\n", "is not UTF-8 text: line 2 has the byte 0xe9; save it as UTF-8"),
        (bytes(range(256)), "is a binary file"),
        (("一つ一つの言葉と意味を書きました\n" * 9).encode("utf-16-be"), "if it is text, save it as UTF-8"),
        (bytes(64), "is a binary file"),
        (codecs.BOM_UTF8, "is empty"),
        (b" \r\n", "is empty"),
    ],
)
def test_a_named_file_must_be_text(content, message, tmp_path):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text([tmp_path / "text"])


def test_the_default_text_is_the_standard_library_alone(tmp_path, monkeypatch):
    assert b"def namedtuple(" in read_standard_library().data
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages" / "other.py").write_text("installed")
    (tmp_path / "LICENSE.txt").write_text("not a source")
    with pytest.raises(FileNotFoundError, match="no standard-library sources"):
        read_standard_library()


@given(seq_len=st.integers(1, 9), size=st.integers(20, 256))
def test_held_out_bytes_are_never_trained_on(seq_len, size):
    corpus = Corpus.split(bytes(range(size)), seq_len)  # each byte is its own position
    assert sorted(corpus.train.tolist() + corpus.held_out.flatten().tolist()) == list(range(size))
    assert (corpus.held_out.diff() == 1).all()
    batch = corpus.sample(50, torch.Generator().manual_seed(0))
    assert batch.shape == (50, seq_len + 1)
    assert not torch.isin(batch, corpus.held_out).any()


def test_held_out_text_samples_each_part_in_proportion():
    corpus = Corpus.split(b"a" * 100_000 + b"b" * 300_000, seq_len=99)
    assert corpus.held_out.numel() == 20_000
    assert (corpus.held_out == ord("a")).sum() == 5_000
