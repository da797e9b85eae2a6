"""The same code on one GPU, at sizes whose kernels other tests compile too.

NCCL takes one rank for each GPU. So states cross between two ranks that share the GPU, on gloo.
"""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from seqmix.distributed import context_parallel
from seqmix.distributed.ranks import joined
from seqmix.training import loop
from tests.distributed.groups import Group, launcher_variables
from tests.distributed.support import (
    check_generation,
    check_model,
    command,
    losses_in,
    mesh_of,
    sliced_outcome,
    train,
)
from tests.layers.support import CORE, HIDDEN, assert_same, make_layer, noise, outcome

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("nccl")]

DEVICE = torch.device("cuda", 0)
BUDGET = 2**-6  # a few roundings of bf16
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


@pytest.fixture(scope="module")
def two_ranks():
    group = Group(2, sees_gpu=True)
    yield group
    group.close()


@pytest.mark.parametrize(("wrapper", "tensor_size"), [("ddp", None), ("fsdp", None), ("fsdp", 1)])
def test_a_parallel_model_equals_a_plain_one(wrapper, tensor_size):
    options = {"device": DEVICE.type, "bf16": True, "meta": True, "recompute": True}
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
        check_model(CORE, wrapper, 1, tensor_size, heads=(2, 64), shape=(2, 70), **options)
    assert all_to_all.call_count >= 8 * len(CORE)  # q, k, v and the output or the state, both ways


def test_tensor_parallel_generation_replays_as_a_graph():
    check_generation(["gated_deltanet", "path_fox", "tape"], DEVICE.type, heads=(2, 64), dtype=torch.bfloat16)


def check_states(name, device=DEVICE, backend="triton"):
    whole = make_layer(name, device, head_dim=64, dtype=torch.bfloat16, backend=backend)
    layer = context_parallel(copy.deepcopy(whole), dist.group.WORLD)
    x, bounds = noise(2, 300, HIDDEN, like=whole), torch.tensor([0, 5, 230, 298], device=device)
    for rows, keywords in [(x, {"attention_mask": x[..., 0] > -0.5}), (x[:1], {"cu_seqlens": bounds})]:
        expected = outcome(whole, rows, **keywords)
        assert_same(sliced_outcome(layer, rows, **keywords), expected, BUDGET)
    x[:, 5] = torch.nan
    actual = sliced_outcome(layer, x[:1], cu_seqlens=bounds)
    assert_same(
        *({key: found[key][:, 230:] for key in ("output", "x")} for found in (actual, expected)), BUDGET
    )


@pytest.mark.parametrize("name", ["gated_deltanet", "delta_product"])
def test_states_pass_between_the_kernels_of_two_ranks(name, two_ranks):
    two_ranks.run(check_states, name)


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
