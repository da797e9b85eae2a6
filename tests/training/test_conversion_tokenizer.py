"""Converting a transformers model: its tokenizer stays with it."""

import shutil

import pytest
import torch

from seqmix import HybridLM
from seqmix.cli import main
from seqmix.integrations.llama import load_llama
from seqmix.training.corpus import Corpus
from tests.integrations.llamas import LINE, save_llama, save_tokenizer, transformers

FLAGS = "--device cpu --dtype bfloat16 --seq-len 48 --batch-size 4 --match-steps 2 --distil-steps 2"
LENGTH = "original_max_position_embeddings"


def convert(model, text, out, flags=""):
    return main(["convert", str(model), "--text", str(text), "--out", str(out), *f"{FLAGS} {flags}".split()])


def generate(folder, capsys, prompt):
    capsys.readouterr()
    flags = ["--device", "cpu", "--temperature", "0", "--max-new-tokens", "40"]
    assert main(["generate", str(folder), "--prompt", prompt, *flags]) == 0
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """`out` has one layer converted, and has then learnt a line, and the mark that ends it, by heart."""
    folder = tmp_path_factory.mktemp("tokenizer")
    save_llama(folder / "llama", tie_word_embeddings=True)
    save_tokenizer(folder / "llama")
    (folder / "text").write_text(f"{LINE}</s>" * 100, encoding="utf-8")
    flags = "--layers 1 --train-steps 60 --train-lr 2e-2"
    assert convert(folder / "llama", folder / "text", folder / "out", flags) == 0
    return folder


def test_generate_uses_the_kept_tokenizer_and_stops_at_its_end_mark(folder, capsys):
    assert generate(folder / "out", capsys, "the naïve café sold") == f"{LINE}\n"
    kept, first = (transformers.AutoTokenizer.from_pretrained(folder / name) for name in ("out", "llama"))
    assert kept.encode(LINE) == first.encode(LINE)
    model = HybridLM.load(folder / "out")
    assert model.lm_head.weight is model.embed_tokens.weight


def test_generate_stops_at_each_end_token_of_the_generation_config(folder, tmp_path, capsys):
    out = shutil.copytree(folder / "out", tmp_path / "out")
    tokenizer, prompt = transformers.AutoTokenizer.from_pretrained(out), "the naïve café sold"
    following = tokenizer.encode(LINE)[len(tokenizer.encode(prompt))]
    transformers.GenerationConfig(eos_token_id=[tokenizer.eos_token_id, following]).save_pretrained(out)
    assert generate(out, capsys, prompt) == f"{prompt}\n"


def test_an_export_and_a_second_conversion_keep_it_too(folder, tmp_path):
    for out in (folder / "out", tmp_path / "exported", tmp_path / "exported"):
        assert main(["export", str(folder / "out"), "--out", str(out)]) == 0
    assert convert(tmp_path / "exported", folder / "text", tmp_path / "again", "--to path_fox") == 0
    specs = HybridLM.load(tmp_path / "again").config.mixer_types
    assert [spec["type"] for spec in specs] == ["path_fox", "path"]
    assert (tmp_path / "again/tokenizer.json").read_bytes() == (folder / "out/tokenizer.json").read_bytes()


def test_transformers_is_told_where_a_text_ends(folder):
    ours, teachers = (
        transformers.GenerationConfig.from_pretrained(folder / name) for name in ("out", "llama")
    )
    assert ours.eos_token_id == teachers.eos_token_id is not None


def test_resuming_restores_the_tokenizer_and_refuses_another(folder, tmp_path, capsys):
    flags = "--layers 1 --train-steps 60 --train-lr 2e-2 --resume"
    shutil.copytree(folder / "out/checkpoints", tmp_path / "out/checkpoints")
    assert convert(folder / "llama", folder / "text", tmp_path / "out", flags) == 0
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (folder / "out/tokenizer.json").read_bytes()
    changed = shutil.copytree(folder / "llama", tmp_path / "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(changed)
    tokenizer.add_tokens(["sold 日"])
    tokenizer.save_pretrained(changed)
    assert convert(changed, folder / "text", tmp_path / "out", flags) == 1
    assert "trained with another tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize(
    "stored",
    [
        {"factor": 2, "rope_type": "linear"},
        {"factor": 4.0, LENGTH: 64, "rope_type": "yarn"},
        {"factor": 8.0, "high_freq_factor": 4.0, "low_freq_factor": 1.0, LENGTH: 64, "rope_type": "llama3"},
    ],
    ids=lambda stored: stored["rope_type"],
)
def test_rope_scaling_is_spelt_as_the_teachers_digest_in_a_checkpoint_of_format_1_has_it(stored, tmp_path):
    save_llama(tmp_path, rope_parameters={"rope_theta": 1e4, **stored}, max_position_embeddings=256)
    assert repr(load_llama(tmp_path).config.mixer_types[0]["rope_scaling"]) == repr(stored)


def test_a_missing_or_foreign_tokenizer_is_explained(folder, tmp_path, capsys):
    bare = shutil.copytree(folder / "llama", tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    assert convert(bare, folder / "text", tmp_path / "out") == 1
    assert "tokenizer" in capsys.readouterr().err.partition("seqmix convert: error:")[2]
    (tmp_path / "tokenizer.json").write_text("mine")
    assert convert(folder / "llama", folder / "text", tmp_path) == 1
    assert "holds another tokenizer's tokenizer.json" in capsys.readouterr().err
    assert main(["train", "--device", "cpu", "--out", str(tmp_path)]) == 1
    assert "holds a tokenizer, but this model reads bytes" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bare", "tokenizer.json"]


def test_windows_of_wide_tokens_start_with_the_mark_and_avoid_the_held_out_ones(tmp_path):
    (torch.arange(400, dtype=torch.int32) + 70000).numpy().tofile(tmp_path / "tokens")
    with (tmp_path / "tokens").open("rb") as file:
        corpus = Corpus(file, 4, dtype=torch.int32)
        seen = corpus.sample(5000, seed=0, step=1)
        marked = Corpus(file, 4, dtype=torch.int32, start_token=7).sample(5000, seed=0, step=1)
    assert sorted([*seen.unique().tolist(), *corpus.held_out.flatten().tolist()]) == list(range(70000, 70400))
    assert (marked[:, 0] == 7).all() and torch.equal(marked[:, 1:], seen[:, 1:])
