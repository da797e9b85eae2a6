"""`seqmix train` on several ranks, killed, and resumed."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqmix
import seqmix.cli.train
from seqmix.training import loop
from seqmix.training.checkpoints import Checkpoint
from seqmix.training.folder import locked
from tests.distributed.groups import LOOPBACK, RankDied
from tests.distributed.support import command, losses_in, train
from tests.layers.support import assert_same

pytestmark = pytest.mark.xdist_group("gloo")

ROOT = Path(__file__).parents[2]
FLAGS = (
    "--device cpu --layers gated_deltanet,path_fox --num-layers 2 --hidden-size 16 --num-heads 2 "
    "--seq-len 16 --batch-size 4 --steps 4 --checkpoint-every 1"
)


@pytest.fixture(autouse=True)
def no_sample(monkeypatch):
    monkeypatch.setattr(seqmix.cli.train, "_sample", lambda *_: None)


@pytest.fixture(scope="module")
def unbroken(text, tmp_path_factory):
    """The folder and the losses of one process that nothing disturbed."""
    out = tmp_path_factory.mktemp("unbroken")
    return out, train(text, out, FLAGS)


def assert_same_run(out, losses, unbroken, steps):
    """Sums in another order move float32 results a little, and the printed losses by their last digit."""
    folder, expected = unbroken
    assert losses == pytest.approx({step: expected[step] for step in (*steps, "end")}, abs=1.5e-4)
    weights = [
        torch.nn.utils.parameters_to_vector(seqmix.HybridLM.load(f).parameters()) for f in (out, folder)
    ]
    assert_same({"output": weights[0]}, {"output": weights[1]}, 1e-5)


def weights_file(out):
    return (out / "model.safetensors").read_bytes()


def train_until_killed(text, out, flags):
    """The last rank dies inside the save of step 3, with half of its file written."""
    is_last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1

    def die(descriptor, fsync=os.fsync):
        if is_last and (out / "checkpoints/step-2").exists() and (out / "checkpoints/.saving").exists():
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    with mock.patch("os.fsync", die):
        command("train --text", text, "--out", out, flags)


@pytest.mark.parametrize(
    ("size", "flags"),
    [
        (2, "--shard"),
        (4, "--context-parallel 2"),
        pytest.param(4, "--shard --context-parallel 2", marks=pytest.mark.slow),
    ],
)
def test_ranks_train_as_one_process_does(size, flags, groups, text, unbroken, tmp_path):
    losses = groups[size].run(train, text, tmp_path, f"{FLAGS} {flags}")
    assert_same_run(tmp_path, losses, unbroken, steps=(1, 2, 3))


@pytest.mark.slow
def test_torchrun_trains_as_one_process_does(text, unbroken, tmp_path):
    launch = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    launcher = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
    result = subprocess.run(
        [*launcher, "-m", "seqmix", "train", "--text", text, *FLAGS.split()],
        cwd=tmp_path,
        env=os.environ
        | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("2 under DDP, 2 across the batch by 1 along the sequence") == 1
    assert os.listdir(tmp_path / "runs") == ["model"]
    assert_same_run(tmp_path / "runs/model", losses_in(result.stdout), unbroken, steps=(1, 2, 3))


def test_a_killed_process_resumes_bit_for_bit_or_on_more_ranks(groups, text, unbroken, tmp_path):
    out, copy = tmp_path / "out", tmp_path / "copy"
    with pytest.raises(RankDied, match=str(-signal.SIGKILL)):
        groups[None].run(train_until_killed, text, out, FLAGS)
    shutil.copytree(out, copy)
    assert_same_run(out, train(text, out, f"{FLAGS} --resume"), unbroken, steps=[3])
    assert weights_file(out) == weights_file(unbroken[0])
    assert_same_run(copy, groups[2].run(train, text, copy, f"{FLAGS} --resume --shard"), unbroken, steps=[3])


@pytest.mark.parametrize("flags", ["", pytest.param("--shard --context-parallel 2", marks=pytest.mark.slow)])
def test_killed_shards_resume_on_other_numbers_of_ranks(flags, groups, text, unbroken, tmp_path):
    out = tmp_path / "out"
    with pytest.raises(RankDied, match=str(-signal.SIGKILL)):
        groups[2].run(train_until_killed, text, out, f"{FLAGS} --shard")
    assert len(list(out.glob("checkpoints/step-2/*.distcp"))) == 2
    copy = shutil.copytree(out, tmp_path / "copy")
    assert_same_run(copy, groups[4].run(train, text, copy, f"{FLAGS} --resume {flags}"), unbroken, [3])
    assert_same_run(out, train(text, out, f"{FLAGS} --resume"), unbroken, steps=[3])

    assert command("export", copy, "--out", tmp_path / "model")[0] == 0
    assert weights_file(tmp_path / "model") == weights_file(copy)


def copy_at_every_change(text, out, flags):
    """Train, and keep each state of `out` that a kill could leave behind."""
    copies, watching = {}, [True]

    def watch(event, arguments):
        if watching and event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            watching.clear()
            state = frozenset((path, path.is_file() and path.stat().st_size) for path in out.rglob("*"))
            if state and state not in copies:
                copies[state] = shutil.copytree(out, out.with_name(f"copy-{len(copies)}"))
            watching.append(True)

    sys.addaudithook(watch)
    losses = train(text, out, flags)
    watching.clear()
    return losses, list(copies.values())


def test_a_kill_between_any_two_file_operations_loses_no_checkpoint(groups, text, tmp_path):
    out, flags = tmp_path / "out", f"{FLAGS} --layers deltanet --num-layers 1 --steps 2"
    expected, copies = groups[None].run(copy_at_every_change, text, out, flags)
    steps = [getattr(Checkpoint.latest(copy), "step", 0) for copy in copies]
    assert steps == sorted(steps)
    assert set(steps) == {0, 1, 2}
    for copy in copies:
        assert train(text, copy, f"{flags} --resume").items() <= expected.items()
        assert weights_file(copy) == weights_file(out)


@pytest.fixture
def unfinished(text, tmp_path):
    with mock.patch.object(loop, "held_out_loss", side_effect=KeyboardInterrupt):
        assert command("train --text", text, "--out", tmp_path, FLAGS)[0] == 130
    return tmp_path


def test_a_checkpoint_is_kept_from_other_runs(unfinished, text):
    for flags, message in {
        "": "holds an unfinished run, at step 3; add --resume",
        "--resume --lr 0.1 --seed 4": "was trained with --lr 0.004, --seed 0; resume with the same",
        f"--resume --text {ROOT / 'LICENSE'}": "was trained with other --text",
        "--resume --shard": "--shard needs a launcher: torchrun",
    }.items():
        status, printed = command("train --text", text, "--out", unfinished, FLAGS, flags)
        assert (status, message in printed) == (1, True), printed
    assert Checkpoint.latest(unfinished).step == 3


def test_ruined_weights_do_not_replace_a_checkpoint(unfinished, text, monkeypatch):
    record = unfinished / "checkpoints/step-3/run.json"
    record.write_text(record.read_text().replace('"steps": 4', '"steps": 9'))
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *_: torch.tensor(float("nan")))
    status, printed = command("train --text", text, "--out", unfinished, FLAGS, "--resume --steps 9")
    assert (status, "the gradient is nan at step 4" in printed, "step-3 is kept" in printed) == (
        1,
        True,
        True,
    )


def check_mistakes(text, out):
    for flags, message in {
        "--context-parallel 3": "--context-parallel: must divide the number of processes, 4, got 3",
        "--context-parallel 4": "multiples of 4, but PaTHFoXAttention has num_heads=2",
        "--context-parallel 2 --seq-len 15": "--seq-len must be a multiple of --context-parallel 2, got 15",
        "--batch-size 6": "--batch-size must be a multiple of 4",
        f"--seed {dist.get_rank()}": "the ranks have different flags or text",
        "--shard --lr 1e30 --checkpoint-every 9": "try a lower --lr. Nothing was saved.",
    }.items():
        status, printed = command("train --text", text, "--out", out, FLAGS, flags)
        assert (status, message in printed) == (1, True), printed


def check_refusals(text, out):
    def refuses(message, flags):
        status, printed = command("train --text", text, "--out", out, FLAGS, flags)
        assert (status, message in printed) == (1, True), printed
        dist.barrier()

    with locked(out) if dist.get_rank() == 1 else contextlib.nullcontext():
        dist.barrier()
        refuses("another run is writing", "")
    dist.barrier()
    train(text, out, f"{FLAGS} --steps 1 --shard")
    refuses("holds a finished run", "")
    train(text, out, f"{FLAGS} --steps 1 --shard --resume")
    if dist.get_rank() == 0:
        os.truncate(out / "checkpoints/step-1/__1_0.distcp", 9)
    refuses("is damaged: __1_0.distcp", "--steps 1 --resume")


def test_every_rank_keeps_to_the_folders_rules(groups, text, tmp_path):
    groups[2].run(check_refusals, text, tmp_path)


def test_every_rank_explains_a_mistake(groups, text, tmp_path):
    groups[4].run(check_mistakes, text, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "--shard --context-parallel 2"])
def test_ranks_pack_accumulate_and_record_as_one_process_does(layout, groups, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    text, flags = tmp_path / "text.jsonl", f"{FLAGS} --steps 2 --pack --eval-every 1 --tensorboard"
    text.write_text("".join(f'{{"text": "{number**3}"}}\n' for number in range(99)))
    train(text, tmp_path / "one", flags)
    groups[2].run(train, text, tmp_path / "two", f"{flags} --grad-accum 2 {layout}")
    one, two = (events.EventAccumulator(f"{tmp_path}/{name}/tensorboard").Reload() for name in ("one", "two"))
    for tag in ("loss", "grad_norm", "held_out_loss"):
        assert [x.value for x in two.Scalars(tag)] == pytest.approx(
            [x.value for x in one.Scalars(tag)], rel=1e-5
        )
