"""The same code through NCCL with one rank, at sizes whose kernels other tests compile too."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import seqmix
from seqmix.distributed.ranks import joined
from seqmix.training import loop
from tests.distributed.groups import launcher_variables
from tests.distributed.support import check_model, command, losses_in, mesh_of, train

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("nccl")]

DEVICE = torch.device("cuda", 0)
FLAGS = (
    f"--device {DEVICE.type} --hidden-size 64 --num-layers 4 --seq-len 32 --batch-size 8 "
    "--steps 4 --checkpoint-every 2"
)


@pytest.fixture(scope="module", autouse=True)
def one_rank():
    """Join as the command does. Port 0 is any free one, which a rank that is alone need not know."""
    variables = launcher_variables(0, 1) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with mock.patch.dict("os.environ", variables), joined(DEVICE, None):
        assert dist.get_backend() == "nccl"
        yield
    mesh_of.cache_clear()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_context_parallel_model_equals_a_plain_one(wrapper):
    layers = list(seqmix.layer_types())
    options = {"device": DEVICE.type, "bf16": True, "meta": True, "recompute": True}
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
        check_model(layers, wrapper, 1, heads=(2, 64), shape=(2, 70), **options)
    assert all_to_all.call_count >= 8 * len(layers)  # q, k, v and the output, forward and backward


def test_the_command_shards_resumes_and_exports(text, tmp_path):
    sharded, out = f"{FLAGS} --shard --context-parallel 1", tmp_path / "out"
    expected = train(text, tmp_path / "unbroken", sharded)
    with mock.patch.object(loop, "held_out_loss", side_effect=KeyboardInterrupt):
        status, printed = command("train --text", text, "--out", out, sharded)
    assert (status, "1 under FSDP2" in printed) == (130, True), printed
    # Under DDP the weights stay in float32, so the two runs round differently from here on.
    losses = losses_in(printed) | train(text, out, f"{FLAGS} --resume")
    assert losses == pytest.approx(expected, rel=2**-7)

    assert command("export", tmp_path / "unbroken", "--out", tmp_path / "model")[0] == 0
    exported, saved = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("model", "unbroken"))
    assert exported == saved
