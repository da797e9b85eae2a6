"""`seqmix convert` and `convert`, on byte-level models."""

import logging
import math
import random
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from benchmarks import conversion as benchmark
from benchmarks.harness import results
from seqmix import HybridConfig, HybridLM
from seqmix.cli import main
from seqmix.cli.console import Console
from seqmix.training import loop
from seqmix.training.checkpoints import Checkpoint
from seqmix.training.conversion import convert
from seqmix.training.conversion.stages import Pair
from seqmix.training.conversion.student import build_student
from seqmix.training.corpus import Corpus
from seqmix.training.folder import RunFolder
from tests.training.support import files_in, weights_file

SIZES = {"device": "cpu", "seq_len": 16, "batch_size": 8, "held_out": 512}
SHORT = SIZES | {"match_steps": 3, "distil_steps": 3, "train_steps": 3, "checkpoint_every": 2}


def as_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def arguments(folder, out, *flags):
    return [
        "convert",
        str(folder / "teacher"),
        f"--text={folder / 'text'}",
        f"--out={out}",
        *as_flags(SHORT),
        *flags,
    ]


def tiny_model(layer_types, **fields):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 16, "num_heads": 2, "num_layers": len(layer_types)}
    return HybridLM(HybridConfig(layer_types=layer_types, **sizes | fields))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A text whose words differ only in the order of their letters, and a teacher that has learnt them."""
    folder = tmp_path_factory.mktemp("conversion")
    words = random.Random(0).choices(["aabbab", "bbaaba", "ccacca"], k=3000)
    (folder / "text").write_text(" ".join(words))
    flags = "--device cpu --layers rope --num-layers 2 --hidden-size 32 --seq-len 16 --steps 150 --lr 4e-3"
    assert main(["train", f"--text={folder / 'text'}", f"--out={folder / 'teacher'}", *flags.split()]) == 0
    return folder


@pytest.fixture(scope="module")
def unbroken(folder):
    return convert(folder / "teacher", folder / "text", folder / "unbroken", **SHORT)


@pytest.mark.parametrize("to", ["path", "PaTH-FoX"])
def test_the_student_recovers_what_its_teacher_knew(to, folder, tmp_path, capsys):
    settings = SIZES | {"to": to, "batch_size": 32}  # With fewer rows, rounding decides the outcome.
    settings |= {"match_steps": 100, "distil_steps": 100, "match_lr": 1e-2, "distil_lr": 3e-3}
    found = convert(
        folder / "teacher", [folder / "text"], tmp_path, report=Console(), **settings
    ).perplexities
    assert list(found) == ["teacher", "copied", "match", "distil"]
    assert found["copied"] > 1.2 * found["teacher"]
    assert found["match"] < found["copied"]
    assert found["distil"] < 1.03 * found["teacher"]
    out, err = capsys.readouterr()
    with (folder / "text").open("rb") as file:
        windows = Corpus(file, 16, max_held_out=512).held_out.long()
    for name, saved in {"teacher": folder / "teacher", "distil": tmp_path}.items():
        loss = F.cross_entropy(HybridLM.load(saved)(windows[:, :-1]).mT, windows[:, 1:])
        assert found[name] == pytest.approx(math.exp(loss.item()), rel=1e-3)
        assert re.search(rf"{name}: +held-out perplexity {found[name]:.3f}", out)
    assert "after 51,200 tokens" in out
    assert re.search(r"match: 100%.*distil: 100%", err, re.DOTALL)


@pytest.mark.parametrize("stage", ["match", "distil", "train"])
def test_a_stage_changes_only_its_own_weights(stage, folder, tmp_path):
    steps = {"match_steps": 0, "distil_steps": 0, f"{stage}_steps": 2}
    student = convert(folder / "teacher", folder / "text", tmp_path, layers=[1], **SIZES | steps).model
    assert [spec["type"] for spec in student.config.mixer_types] == ["rope", "path"]
    assert all(parameter.requires_grad for parameter in student.parameters())
    start = build_student(HybridLM.load(folder / "teacher"), "path", [1], seed=0).state_dict()
    changed = {name for name, x in student.state_dict().items() if not torch.equal(x, start[name])}
    assert changed == {name for name in start if stage == "train" or name.startswith("layers.1.mixer.")}


def test_the_student_is_its_teacher_but_for_position():
    """With beta at 0 it is the teacher's weights in `nope` layers, so no option and no tensor was lost."""
    options = {
        "num_heads": 4,
        "num_kv_heads": 2,
        "head_dim": 8,
        "window": 5,
        "qk_norm": True,
        "norm_eps": 0.1,
    }
    rope = {"type": "rope", "rope_fraction": 0.5, **options}
    teacher = tiny_model([rope, "deltanet"], tie_word_embeddings=True)
    plain = tiny_model([{"type": "nope", **options}, "deltanet"], tie_word_embeddings=True)
    for parameter in teacher.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    plain.load_state_dict(teacher.state_dict())
    student = build_student(teacher, "path", [0], seed=0)
    assert student.lm_head.weight is student.embed_tokens.weight
    torch.nn.init.constant_(student.layers[0].mixer.bt_proj.bias, -100)
    ids = torch.randint(256, (2, 12))
    torch.testing.assert_close(student(ids), plain(ids))


def test_the_losses_are_their_definitions():
    teacher, windows = tiny_model(["rope", "rope"]), torch.randint(256, (2, 9))
    student, ids = build_student(teacher, "path", [1], seed=0), windows[:, :-1]
    torch.nn.init.normal_(student.layers[0].mlp.up_proj.weight)  # which matching must not see
    pair = Pair(teacher, student, [1])
    seen = []
    with teacher.layers[1].mixer_norm.register_forward_hook(lambda _, inputs, x: seen.append(x)):
        teacher(ids)
    [x] = seen
    y, target = student.layers[1].mixer(x), teacher.layers[1].mixer(x)
    torch.testing.assert_close(pair.mismatch(windows), (y - target).norm() ** 2 / target.norm() ** 2)
    theirs, ours = (torch.distributions.Categorical(logits=model(ids)) for model in (teacher, student))
    torch.testing.assert_close(
        pair.divergence(windows), torch.distributions.kl_divergence(theirs, ours).mean()
    )


def test_from_python_it_logs_and_does_not_print(folder, tmp_path, caplog, capsys):
    with caplog.at_level(logging.INFO, "seqmix"):
        convert(folder / "teacher", folder / "text", tmp_path, **SIZES, match_steps=1, distil_steps=0)
    assert capsys.readouterr() == ("", "")
    assert "match: held-out perplexity" in caplog.text


def test_it_resumes_from_every_checkpoint(folder, unbroken, tmp_path, monkeypatch):
    save, steps = RunFolder.save_checkpoint, []

    def save_and_stop(self, *state, **record):
        save(self, *state, **record)
        steps.append(Checkpoint.latest(tmp_path).step)
        raise KeyboardInterrupt

    monkeypatch.setattr(RunFolder, "save_checkpoint", save_and_stop)
    assert [main(arguments(folder, tmp_path, "--resume")) for _ in range(6)] == [130] * 6
    assert steps == [2, 3, 5, 6, 8, 9]
    resumed = convert(folder / "teacher", folder / "text", tmp_path, resume=True, **SHORT)
    assert resumed.perplexities == unbroken.perplexities
    assert weights_file(tmp_path) == weights_file(folder / "unbroken")


def test_a_finished_conversion_can_be_given_its_last_stage(folder, unbroken, tmp_path):
    assert main(arguments(folder, tmp_path, "--train-steps=0", "--train-lr=1")) == 0
    with mock.patch.object(loop, "held_out_loss", side_effect=KeyboardInterrupt):
        assert main(arguments(folder, tmp_path, "--resume")) == 130  # the model is now of no checkpoint
    assert main(arguments(folder, tmp_path, "--resume")) == 0
    assert weights_file(tmp_path) == weights_file(folder / "unbroken")


def test_no_command_replaces_the_teacher_or_later_work(folder, unbroken, tmp_path, capsys):
    def refuses(message, kept, *command):
        before = weights_file(kept)
        assert main([str(word) for word in command]) == 1
        assert message in capsys.readouterr().err
        assert weights_file(kept) == before

    out = shutil.copytree(folder / "unbroken", tmp_path / "out")
    tiny_model(["rope"]).save(tmp_path / "teacher")
    refuses(
        "holds a model that is not the one in",
        tmp_path / "teacher",
        "export",
        out,
        "--out",
        tmp_path / "teacher",
    )
    refuses("holds another run", out, "export", folder / "unbroken", "--out", out)
    refuses("a run of `seqmix convert`", out, "train", "--text", folder / "text", "--out", out, "--resume")
    tuned = HybridLM.load(out)
    tuned.norm.weight.data += 1
    tuned.save(out)
    refuses("holds a model that is not the one in", out, *arguments(folder, out, "--resume"))


@pytest.fixture(scope="module")
def other_models(folder):
    tiny_model(["rope", "deltanet"]).save(folder / "mixed")
    tiny_model(["rope"], vocab_size=300).save(folder / "words")
    teacher = HybridLM.load(folder / "teacher")
    rescaled = HybridLM(replace(teacher.config, layer_types=[{"type": "rope", "rope_base": 99}]))
    rescaled.load_state_dict(teacher.state_dict())
    rescaled.save(folder / "rescaled")
    teacher.norm.weight.data += 1
    teacher.save(folder / "tuned")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("teacher", "--out mixed", "mixed holds a model already"),
        ("teacher", "--out mixed --resume", "mixed holds a model already"),
        ("teacher", "--out teacher --resume", "teacher holds a run of `seqmix train`"),
        ("teacher", "--out unbroken", "holds a finished run, at step 9; add --resume"),
        ("teacher", "--out unbroken --resume --match-steps 4", "was trained with --match-steps 3;"),
        ("teacher", "--out unbroken --resume --to path_fox --layers 1", "with --to path, --layers 0,1;"),
        ("tuned", "--out unbroken --resume", "another MODEL"),
        ("rescaled", "--out unbroken --resume", "another MODEL"),
        ("teacher", "--batch-size 1000000000000", "GiB of memory, .* lower --batch-size"),
        ("teacher", "--out text", "text is not a folder"),
        ("teacher", "--out . --text .", "cannot hold both the text and the model"),
        ("teacher", "--to fox", "converted to path or path_fox, got 'fox'"),
        ("teacher", "--layers 0-2", "there is no layer 2; the model has layers 0 to 1"),
        ("mixed", "--layers 1", "layer 1 is a deltanet layer"),
        ("unbroken", "", "no rope layer to convert, only path"),
        ("teacher", "--text absent", "absent does not exist"),
        ("teacher", "--seq-len 20000", "the text is too short"),
        ("words", "", "vocabulary of 300 but no tokenizer"),
        ("./absent/model", "", "absent/model does not exist"),
        ("text", "", "text is not a folder"),
        (".", "", "has no config.json"),
    ],
)
def test_mistakes_are_explained_and_change_nothing(
    model, flags, message, folder, unbroken, other_models, monkeypatch, capsys
):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(loop, "train", lambda *_, **__: pytest.fail("training began"))
    before, text = files_in(folder), [] if "--text" in flags else ["--text=text"]
    assert main(["convert", model, *text, "--out=new", *as_flags(SHORT), *flags.split()]) == 1
    assert re.fullmatch(f"seqmix convert: error: .*{message}.*\n", capsys.readouterr().err)
    assert files_in(folder) == before
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distill_steps": 1}, "no option 'distill_steps'. The nearest is 'distil_steps'"),
        ({"layers": "0"}, "layers must be a list"),
        ({"layers": 1}, "layers must be a list"),
        ({"layers": [-1]}, "each of layers must be an integer, 0 or more"),
        ({"match_lr": 0}, "match_lr must be a positive number"),
        ({"dtype": torch.float16}, "dtype must be float32 or bfloat16"),
    ],
)
def test_bad_settings_are_named(settings, message, folder, tmp_path):
    with pytest.raises((TypeError, ValueError), match=message):
        convert(folder / "teacher", folder / "text", tmp_path, **SHORT | settings)


@pytest.mark.parametrize("layers", ["", "1-0", "0,,1", "first", "-1"])
def test_a_malformed_list_of_layers_is_refused(layers, folder, tmp_path, capsys):
    assert main(arguments(folder, tmp_path, f"--layers={layers}")) == 1
    assert "must be indices and rising ranges" in capsys.readouterr().err


def test_a_stage_that_diverges_keeps_the_one_before_and_can_be_run_again(folder, unbroken, tmp_path, capsys):
    assert main(arguments(folder, tmp_path, "--distil-lr=1e30")) == 1
    assert re.search(r"try a lower rate.*step-3 is kept", capsys.readouterr().err)
    assert main(arguments(folder, tmp_path, "--resume")) == 0
    assert weights_file(tmp_path) == weights_file(folder / "unbroken")


def test_the_benchmark_records_and_plots_both_models(folder, tmp_path):
    pytest.importorskip("matplotlib")
    benchmark.main(["--size=tiny", f"--text={folder / 'text'}", f"--out={tmp_path / 'run.json'}"])
    run = results.load(tmp_path / "run.json")
    assert list(run["perplexities"]) == ["teacher", "copied", "match", "distil"]
    rope, path = (run["loss_by_position"][name] for name in ("rope", "path"))
    assert (
        len(rope) * run["bin_width"] == len(path) * run["bin_width"] == 8 * run["size"]["teacher"]["seq_len"]
    )
    assert rope != path
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
