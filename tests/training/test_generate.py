"""`seqmix generate`, and the sample that ends `seqmix train`."""

import contextlib
import io
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import safetensors.torch
import torch

from seqmix import HybridConfig, HybridLM
from seqmix.cli import main
from tests.training.support import train

LINE = "naïve café: 日本語\n"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folder of a model that has learnt one line by heart, and what training printed."""
    folder = tmp_path_factory.mktemp("trained")
    (folder / "line.txt").write_text(LINE * 200, encoding="utf-8")
    flags = "--device cpu --layers deltanet,path --num-layers 2 --hidden-size 32 --seq-len 32 --batch-size 4"
    sample = mock.patch("seqmix.cli.train._SAMPLE_TOKENS", 5 * len(LINE.encode()))
    with sample, contextlib.redirect_stdout(io.StringIO()) as printed:
        assert train(folder / "line.txt", folder, f"{flags} --steps 50 --lr 2e-2") == 0
    return folder, printed.getvalue()


def generate(folder, *flags):
    return main(["generate", str(folder), "--device", "cpu", *flags])


def save_untrained(folder, vocab_size=256, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": vocab_size, "hidden_size": 8, "num_heads": 1, "num_layers": 1}
    HybridLM(HybridConfig(**sizes, layer_types=[{"type": "path", **options}])).save(folder)


def test_training_ends_with_a_sample(trained):
    assert trained[1].partition("\nsample:")[2].count(LINE) >= 4


def test_a_model_folder_needs_no_export(tmp_path, capsys):
    save_untrained(tmp_path)
    assert main(["export", str(tmp_path), "--out", str(tmp_path / "exported")]) == 1
    assert "is a model folder already" in capsys.readouterr().err


def test_it_continues_the_prompt_in_whole_characters(trained, capsys):
    count = len((LINE * 2).encode()) - len("naï".encode()) - 2
    assert generate(trained[0], "--prompt", "naï", "--temperature", "0", "--max-new-tokens", str(count)) == 0
    assert capsys.readouterr() == (f"{LINE}naïve café: 日本\ufffd\n", "")


def test_a_seed_repeats_a_sample_and_no_control_code_is_printed(tmp_path, capsys):
    save_untrained(tmp_path)
    samples = []
    for seed in (["--seed", "1"], ["--seed", "1"], ["--seed", "2"], [], []):
        assert generate(tmp_path, "--prompt", "a", "--max-new-tokens", "10", *seed) == 0
        samples.append(capsys.readouterr().out)
    assert samples[0] == samples[1]
    assert len(set(samples)) == 4
    assert not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "".join(samples))


def test_it_streams_and_stops_quietly_when_the_reader_leaves(trained, capsys):
    reader, writer = os.pipe()
    with ThreadPoolExecutor() as pool, open(writer, "w") as pipe, contextlib.redirect_stdout(pipe):
        read = pool.submit(lambda: (os.read(reader, 1), os.close(reader)))
        assert generate(trained[0], "--prompt", "na", "--max-new-tokens", "1000000000") == 141
    assert (read.result()[0], capsys.readouterr().err) == (b"n", "")


def assert_one_line(message, capsys):
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch(f"seqmix generate: error: .*{message}.*\n", err)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mixer_types": [{"type": "path", "window": "8"}]}, "window"),
        ({"mixer_types": [{"type": "path", "qk_norm": "false"}]}, "qk_norm"),
        ({"mixer_types": "path*999999999"}, "at most 4,096 layers"),
        ({"num_layers": 10**9}, "num_layers must be at most"),
        ({"vocab_size": 10**10}, "vocab_size must be at most"),
        ({"hidden_size": [8]}, "hidden_size"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_config_is_one_line(change, message, tmp_path, capsys):
    save_untrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(
        change if isinstance(change, str) else json.dumps(json.loads(config.read_text()) | change)
    )
    assert generate(tmp_path, "--prompt", "a") == 1
    assert_one_line(message, capsys)


def test_integer_weights_are_one_line(tmp_path, capsys):
    save_untrained(tmp_path)
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(
        {k: x.to(torch.int8) for k, x in safetensors.torch.load_file(path).items()}, path
    )
    assert generate(tmp_path, "--prompt", "a") == 1
    assert_one_line("int8", capsys)


@pytest.mark.parametrize(
    ("folder", "flags", "message"),
    [
        ("absent", [], "absent does not exist"),
        ("words", [], "vocabulary of 1000 but no tokenizer"),
        ("wide", [], "backend='triton' cannot run"),
        ("bytes", ["--prompt", ""], "--prompt is empty"),
        ("bytes", ["--temperature", "-1"], "temperature must be 0 or a positive number"),
        ("bytes", ["--top-p", "0"], "top_p must be above 0"),
        ("bytes", ["--device", "gpu"], "--device: there is no device 'gpu' here"),
    ],
)
def test_mistakes_are_explained(folder, flags, message, tmp_path, capsys):
    made = {"bytes": {}, "words": {"vocab_size": 1000}, "wide": {"head_dim": 512, "backend": "triton"}}
    if folder in made:
        save_untrained(tmp_path / folder, **made[folder])
    assert generate(tmp_path / folder, "--prompt", "a", *flags) == 1
    assert_one_line(message, capsys)
