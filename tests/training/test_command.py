"""`seqmix train`, end to end."""

import contextlib
import io
import math
import re
import signal
import tempfile
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import seqmix
from seqmix.cli import main
from seqmix.training import loop
from seqmix.training.corpus import Corpus
from seqmix.training.sizes import GPU_SIZES, choose_sizes
from tests.training.support import TINY, train

ROOT = Path(__file__).parents[2]


def test_it_learns_reports_and_saves(text, tmp_path, device, capsys):
    flags = (
        f"--device {device} --hidden-size 32 --num-layers 4 --seq-len 32 --batch-size 8 --steps 40 --lr 2e-2"
    )
    assert train(text, tmp_path / "model", flags) == 0
    out, err = capsys.readouterr()
    nats, bits = map(float, re.search(r"held-out loss: +(\S+) nats a byte, (\S+) bits a byte", out).groups())
    assert 0.5 < bits < 1.5  # under 0.5 it has seen the answer; the byte before alone gives over 2
    assert bits == pytest.approx(nats / math.log(2), abs=2e-4)
    assert re.search(r"speed: +[1-9][\d,]* tokens a second", out)
    assert re.search(f"backend: +{'torch' if str(device) == 'cpu' else 'triton'}\n", out)
    assert "40/40" in err

    model = seqmix.HybridLM.load(tmp_path / "model")
    assert {spec["type"] for spec in model.config.mixer_types} == {
        "path",
        "path_fox",
        "deltanet",
        "gated_deltanet",
    }
    windows = Corpus(io.BytesIO(text.read_bytes()), 32).held_out.long()
    loss = F.cross_entropy(model(windows[:, :-1]).transpose(1, 2), windows[:, 1:])
    assert loss.item() == pytest.approx(nats, abs=1e-4 if str(device) == "cpu" else 1e-2)  # there it was bf16


def test_what_is_skipped_or_read_as_raw_json_is_pointed_out(text, tmp_path, capsys):
    text.rename(tmp_path / "words.json")
    (tmp_path / "logo.png").write_bytes(bytes(64))
    assert train(tmp_path, tmp_path / "model") == 0
    out = capsys.readouterr().out
    assert re.search(r"skipped: .*logo\.png: it is a binary.*\nraw JSON: .*words\.json: read as plain", out)


def test_the_seed_decides_the_model_and_the_backend_is_not_saved(text, tmp_path, capsys):
    weights = []
    for index, seed in enumerate((1, 1, 2)):
        assert train(text, tmp_path / str(index), f"{TINY} --seed {seed} --backend reference") == 0
        weights.append((tmp_path / str(index) / "model.safetensors").read_bytes())
    assert weights[0] == weights[1] != weights[2]
    assert re.search("backend: +reference\n", capsys.readouterr().out)
    assert seqmix.HybridLM.load(tmp_path / "0").layers[0].mixer.backend == "auto"


def test_text_takes_several_paths_and_may_be_repeated(text, tmp_path, capsys):
    for name in "ab":
        (tmp_path / name).write_text(name)
    assert train(text, tmp_path / "model", f"{TINY} --text {tmp_path}/a {tmp_path}/b") == 0
    assert "your text, 3 files" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text absent.txt", "--text: absent.txt does not exist"),
        ("--text empty.txt", "--text: empty.txt is empty"),
        ("--text nothing", "--text: nothing is empty"),
        ("--text short.txt", "too short: it has 6 bytes, and --seq-len 16 needs at least 34"),
        ("--out words.txt/model", "--out: cannot save in words.txt/model: .*words.txt is not a folder"),
        ("--out llama", "--out: cannot save in llama: it holds a config.json but no seqmix model"),
        ("--device gpu", "--device: there is no device 'gpu' here; choose from cpu"),
        ("--device cuda:99", "--device: there is no device 'cuda:99' here"),
        ("--layers path,gated_detlanet", "--layers: unknown layer type .* nearest is 'gated_deltanet'"),
        ("--layers path*999999999", "--layers: .* at most 4,096 layers"),
        ("--num-layers 1000000000", "--num-layers must be at most 4,096"),
        ("--hidden-size 1000000000000000000", "--hidden-size must be at most 131,072"),
        ("--hidden-size 131072 --num-layers 4096", "GiB of memory, and cpu has .*; lower --hidden-size"),
        ("--batch-size 1000000000000", "GiB of memory, and cpu has .*; lower --batch-size"),
        ("--seq-len 1000000000000", "GiB of memory, and cpu has .*; lower --batch-size or --seq-len"),
        ("--seed 99999999999999999999", "--seed: must be a whole number from 0 to"),
        ("--steps 0", "--steps: must be a whole number from 1"),
        ("--seq-len 1.5", "--seq-len: must be a whole number"),
        ("--lr nan", "--lr: must be a positive number"),
        ("--out=", "--out: must be a path, got an empty string"),
        ("--text", "--text: needs one or more values"),
        ("--layers rope --num-heads 16", "--layers: rope_fraction .* head_dim=1 "),
        ("--num-heads 3", "--num-heads must divide --hidden-size 16, got 3"),
        ("--backend triton --layers tape --hidden-size 256 --num-heads 1", "--backend: .*up to 256, got 512"),
        pytest.param(
            "--layers fla:gla", "--layers: fla:gla runs only on a CUDA device", marks=pytest.mark.slow
        ),
    ],
)
def test_mistakes_are_explained_before_training(flags, message, text, tmp_path, monkeypatch, capsys):
    if "fla:" in flags:
        pytest.importorskip("fla.layers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(loop, "train", lambda *_, **__: pytest.fail("training began"))
    Path("nothing").mkdir()
    Path("llama").mkdir()
    for name, content in {"empty.txt": "", "short.txt": "hello", "llama/config.json": "{}"}.items():
        Path(name).write_text(content)
    source = "" if "--text" in flags else "--text words.txt"
    assert main(f"train {TINY} {source} {flags}".split()) == 1
    assert re.fullmatch(f"seqmix train: error: .*{message}.*\n", capsys.readouterr().err)
    assert not Path("runs").exists()


@pytest.mark.parametrize("is_plain", [True, False], ids=["ascii", "terminal"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "seqmix: error: Expected one of {train, convert, generate, export, check}; see seqmix --help"),
        ("trian", "seqmix: error: Unrecognized options: trian; Available subcommands: train, convert"),
        (
            "train --stpes 3",
            "seqmix train: error: Unrecognized options: --stpes, 3; Perhaps you meant: --steps",
        ),
        ("train --steps", "seqmix train: error: Missing value for argument '--steps'"),
        (
            "train --backend x",
            "seqmix train: error: invalid choice 'x' for argument '--backend'. Expected one",
        ),
        (
            "generate",
            "seqmix generate: error: Missing from seqmix generate: DIR --prompt STR; see seqmix gen",
        ),
    ],
)
def test_a_usage_error_is_one_line(line, message, is_plain, capsys, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "ascii" if is_plain else "utf-8")
    monkeypatch.setattr(stdout, "isatty", lambda: not is_plain)
    monkeypatch.setenv("TERM", "xterm")
    with contextlib.redirect_stdout(stdout), pytest.raises(SystemExit, match="2"):
        main(line.split())
    assert re.fullmatch(f"{re.escape(message)}[ -~]*\n", capsys.readouterr().err)


@pytest.mark.skipif(not Path("/proc/self").is_dir(), reason="needs a folder that not even root can write to")
def test_an_unwritable_folder_is_found_before_training(text, capsys):
    assert train(text, "/proc/model") == 1
    out, err = capsys.readouterr()
    assert out == ""
    assert re.fullmatch("seqmix train: error: --out: cannot save in /proc/model: .* is not writable.*\n", err)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("size", [100, 100_000])  # within the file's buffer, and beyond it
def test_a_full_scratch_disk_is_one_line(size, text, tmp_path, monkeypatch, capsys):
    text.write_text("a" * size)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Path("/dev/full").open("r+b"))  # noqa: SIM115
    assert train(text, tmp_path / "model") == 1
    assert re.fullmatch(
        ".*--text: cannot keep a copy .*No space left.*set TMPDIR.*\n", capsys.readouterr().err
    )
    assert not (tmp_path / "model").exists()


def test_running_out_of_memory_is_one_line(text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Corpus, "sample", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    assert train(text, tmp_path / "model") == 1
    assert capsys.readouterr().err.endswith(
        "error: the device ran out of memory; lower --batch-size or --seq-len\n"
    )


def test_a_diverged_run_saves_nothing(text, tmp_path, capsys):
    assert train(text, tmp_path / "model", f"{TINY} --lr 1e30") == 1
    assert "try a lower --lr. Nothing was saved." in capsys.readouterr().err
    assert not (tmp_path / "model").exists()


def test_ctrl_c_ends_cleanly(text, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Corpus, "sample", lambda *_: signal.default_int_handler(signal.SIGINT, None))
    assert train(text, tmp_path / "model") == 130
    assert capsys.readouterr().err.endswith("\nseqmix train: interrupted\n")
    assert not (tmp_path / "model").exists()


def test_default_sizes_follow_the_given_ones():
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    sizes = choose_sizes(gpu, 3, {"hidden_size": 1024, "steps": None})
    assert (sizes.num_heads, sizes.num_layers, sizes.steps) == (16, 9, GPU_SIZES.steps)
    assert choose_sizes(cpu, 1, {"hidden_size": 200}).num_heads == 2
    assert choose_sizes(cpu, 1, {"num_heads": 3}).hidden_size == 129


def test_weight_decay_spares_norms_biases_and_decay_rates():
    config = seqmix.HybridConfig(
        vocab_size=4, hidden_size=8, num_heads=2, num_layers=1, layer_types="gated_deltanet"
    )
    model = seqmix.HybridLM(config)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    loop.make_optimizer(model, lr=0.1, fused=True).step()
    spared = {name for name, parameter in model.named_parameters() if torch.equal(parameter, before[name])}
    assert spared == {name for name in before if name.endswith(("norm.weight", "A_log", "dt_bias"))}


def test_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"seqmix {version}\n"


@pytest.mark.parametrize(
    ("command", "page"),
    [("train", "training"), ("convert", "conversion"), ("generate", "generation"), ("check", "accuracy")],
)
def test_the_help_has_every_flag_in_the_manuals_tables(command, page, capsys):
    rows = re.findall(r"^\| (`--.*?) \|", (ROOT / f"docs/{page}.md").read_text(encoding="utf-8"), re.M)
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    documented, offered = (
        set(re.findall(r"--[a-z][a-z-]*", x)) for x in (" ".join(rows), capsys.readouterr().out)
    )
    assert documented == offered - {"--help"}


def test_only_the_commands_print():
    sources = [path for path in (ROOT / "seqmix").rglob("*.py") if path.parent.name != "cli"]
    assert [path for path in sources if re.search(r"\bprint\(|tqdm", path.read_text(encoding="utf-8"))] == []
