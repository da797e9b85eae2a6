"""No command replaces a user's work unasked, and stored runs keep resuming.

format_1.tar.xz holds what seqmix 0.1.0 wrote with `TRAIN` and `CONVERT`: the runs `finished` and
`converted`, and the same stopped after step 2, as `stopped`, `sharded` (two ranks, FSDP2) and `converting`.
"""

import errno
import json
import os
import re
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from seqmix import HybridLM
from seqmix.cli import main
from seqmix.training import loop
from seqmix.training.folder import locked
from tests.training.support import files_in, weights_file

SHARED = "--text text.txt --device cpu --seq-len 8 --batch-size 2 --checkpoint-every 2"
TRAIN = f"train {SHARED} --layers rope --num-layers 1 --hidden-size 4 --num-heads 1 --steps 4"
CONVERT = f"convert finished {SHARED} --match-steps 3 --distil-steps 1"


def seqmix(line):
    return main(line.split())


def interrupted(line):
    with mock.patch.object(loop, "held_out_loss", side_effect=KeyboardInterrupt):
        assert seqmix(line) == 130


def tune(source, target):
    model = HybridLM.load(source)
    model.norm.weight.data += 1
    model.save(target)


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """Those of format 1, with today's `new` and `unfinished` runs and a `tuned` model."""
    folder = tmp_path_factory.mktemp("samples")
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert seqmix(f"{TRAIN} --out new") == 0
        interrupted(f"{TRAIN} --out unfinished")
        tune("new", "tuned")
    return folder


@pytest.fixture(autouse=True)
def among_samples(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "here"))


@pytest.fixture
def refuses(capsys):
    def check(line, message):
        before = files_in(Path())
        capsys.readouterr()
        assert seqmix(line) == 1
        assert re.fullmatch(f"seqmix \\w+: error: .*{message}.*\n", capsys.readouterr().err)
        assert files_in(Path()) == before

    return check


def same_weights(first, second):
    return weights_file(Path(first)) == weights_file(Path(second))


@pytest.mark.parametrize("command", [TRAIN, CONVERT, "export new"], ids=["train", "convert", "export"])
def test_a_model_or_a_run_is_replaced_only_with_overwrite(command, refuses):
    refuses(f"{command} --out tuned", "tuned holds a model.*--overwrite")
    refuses(f"{command} --out unfinished", "unfinished holds an.* run.*--overwrite")
    with locked(Path("busy")):
        refuses(f"{command} --out busy --overwrite", "another run is writing to busy")
    assert seqmix(f"{command} --out busy") == seqmix(f"{command} --out tuned --overwrite") == 0
    assert same_weights("tuned", "busy")


def test_a_run_holds_its_lock_while_it_trains(monkeypatch, refuses):
    def train_beside_another(*arguments, train=loop.train, **keywords):
        refuses(f"{TRAIN} --out out --resume", "another run is writing to out")
        return train(*arguments, **keywords)

    monkeypatch.setattr(loop, "train", train_beside_another)
    assert seqmix(f"{TRAIN} --out out") == 0
    assert sorted(os.listdir("out")) == [
        "checkpoints",
        "config.json",
        "model.safetensors",
        "modeling_seqmix.py",
    ]


@pytest.mark.parametrize("run", ["new", "unfinished", "finished", "stopped"])
def test_resuming_keeps_a_model_that_the_run_did_not_write(run, refuses):
    tune("new", run)
    refuses(f"{TRAIN} --out {run} --resume", "holds a model that is not the one in .* is kept")
    refuses(f"export {run} --out {run}", "holds a model that is not the one in")


def test_resuming_keeps_an_unrelated_model_an_edited_config_and_another_run(refuses):
    refuses(f"{TRAIN} --out tuned --resume", "holds a model already, which is kept")
    refuses(f"{TRAIN} --out new --resume --seed 1", "was trained with --seed 0")
    refuses(f"{TRAIN} --out new", "holds a finished run")
    config = Path("new/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token_id": 10}))
    refuses(f"{TRAIN} --out new --resume", "holds a model that is not the one in")


def test_a_runs_own_model_does_not_stop_it():
    assert seqmix("export unfinished --out unfinished") == 0
    assert not same_weights("unfinished", "new")
    for _ in range(2):
        assert seqmix(f"{TRAIN} --out unfinished --resume") == seqmix("export unfinished --out copy") == 0
    assert same_weights("unfinished", "new") and same_weights("copy", "new")


def test_a_conversion_knows_its_own_model_whatever_dtype_its_teachers_config_names():
    config = Path("finished/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "bfloat16"}))
    assert seqmix(f"{CONVERT} --out out") == seqmix(f"{CONVERT} --out out --resume") == 0


def test_overwriting_loses_nothing_until_it_has_something_better_and_can_be_resumed(refuses):
    before = files_in(Path("new"))
    assert seqmix(f"{TRAIN} --out new --overwrite --lr 1e30 --checkpoint-every 9") == 1
    assert files_in(Path("new")) == before
    tune("new", "new")
    interrupted(f"{TRAIN} --out new --overwrite")
    assert os.listdir("new/checkpoints") == ["step-2"] and same_weights("new", "tuned")
    assert seqmix(f"{TRAIN} --out new --resume") == 0
    assert weights_file(Path("new")) == before[Path("new/model.safetensors")]
    tune("new", "new")  # the same model as was overwritten, but that leave has been used
    refuses(f"{TRAIN} --out new --resume", "is kept")


def test_a_model_that_is_saved_during_a_run_is_kept(monkeypatch, capsys):
    monkeypatch.setattr(loop, "held_out_loss", lambda *_: tune("new", "out") or 1.0)
    assert seqmix(f"{TRAIN} --out out") == 1
    assert "seqmix export out --out DIR" in capsys.readouterr().err
    assert seqmix("export out --out other") == 0
    assert same_weights("out", "tuned") and same_weights("other", "new")


def test_without_out_a_run_takes_the_next_free_folder(capsys):
    tune("new", "runs/model")
    with locked(Path("runs/model-2")):
        assert seqmix(TRAIN) == 0
    assert re.search(r"output: +runs.model-3\n.*saved: +runs.model-3\n", capsys.readouterr().out, re.S)
    assert same_weights("runs/model", "tuned") and same_weights("runs/model-3", "new")
    assert seqmix(f"{TRAIN} --overwrite") == 0
    assert same_weights("runs/model", "new")


def test_without_out_resume_finds_its_own_run(tmp_path, monkeypatch, refuses, capsys):
    """The text is the folder that holds the runs, and does not change as they are written."""
    (tmp_path / "project").mkdir()
    shutil.copy("text.txt", tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    command = TRAIN.replace("text.txt", ".")
    interrupted(f"{command} --resume")
    refuses(f"{command} --resume --seed 1", "runs.model.checkpoints.step-2 was trained with --seed 0")
    assert seqmix(f"{command} --seed 1") == seqmix(f"{command} --resume") == 0
    assert re.search(r"output: +runs.model\nresuming: +after step 2", capsys.readouterr().out)
    assert same_weights("runs/model", tmp_path / "here/new")
    assert seqmix(f"{command} --resume --seed 2") == 0
    assert sorted(os.listdir("runs")) == ["model", "model-2", "model-3"]


@pytest.mark.parametrize("run", ["new", "unfinished", "finished", "sharded"])
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "run.json"])
def test_zeros_in_a_checkpoint_are_named_as_damage(run, name, refuses):
    [path] = Path(run).glob(f"checkpoints/*/{name}")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
    refuses(f"{TRAIN} --out {run} --resume", r"step-\d is damaged")
    refuses(f"export {run} --out exported", r"step-\d is damaged")


@pytest.mark.parametrize("run", ["new", "finished"])
def test_one_wrong_bit_in_a_weight_is_found(run, refuses):
    path = Path(run, "checkpoints/step-4/__0_0.distcp")
    stored = bytearray(path.read_bytes())
    stored[stored.index(HybridLM.load(run).lm_head.weight.detach().numpy().tobytes()) + 400] ^= 1
    path.write_bytes(stored)
    refuses(f"{TRAIN} --out {run} --resume", "is damaged: __0_0.distcp does not match its checksum")


def test_a_checkpoint_that_cannot_be_read_is_explained_and_can_be_overwritten(refuses):
    record = Path("new/checkpoints/step-4/run.json")
    record.with_name("__0_0.distcp").unlink()
    refuses("export new --out exported", "is damaged: __0_0.distcp is missing")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 2}))
    refuses("export new --out exported", "format_version is 2, but this seqmix reads up to 1")
    record.write_text("{}")
    refuses("export new --out exported", "it lacks config, format_version")
    refuses("export new/checkpoints --out exported", "holds no checkpoint")
    assert seqmix(f"{TRAIN} --out new --overwrite") == 0


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch, capsys):
    before = files_in(Path("unfinished"))
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    assert seqmix(f"{TRAIN} --out unfinished --resume") == 1
    assert re.search("error: cannot write .* No space left on device\n$", capsys.readouterr().err)
    assert files_in(Path("unfinished")) == before


@pytest.mark.parametrize(
    ("command", "run", "unbroken"),
    [
        (TRAIN, "stopped", "finished"),
        (TRAIN, "sharded", "finished"),
        (TRAIN, "finished", "finished"),
        (CONVERT, "converting", "converted"),
    ],
    ids=["stopped", "sharded", "finished", "converting"],
)
def test_a_run_of_format_1_resumes_to_the_model_that_it_would_have_given(command, run, unbroken, capsys):
    expected = HybridLM.load(unbroken).state_dict()
    assert seqmix(f"{command} --out {run} --resume") == 0
    assert re.search("resuming: +after step", capsys.readouterr().out)
    torch.testing.assert_close(HybridLM.load(run).state_dict(), expected)
