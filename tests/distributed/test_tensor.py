"""Tensor parallelism against one process: layers, models, training, checkpoints and generation."""

import contextlib
import copy
import functools
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from seqmix import HybridLM
from seqmix.distributed import context_parallel, state, tensor_parallel
from seqmix.inspection import attention_maps
from seqmix.layers import RoPEAttention
from tests.distributed.support import (
    ALL_TYPES,
    EVERY_TYPE,
    check_generation,
    check_model,
    make_model,
    mesh_of,
    whole_of,
)
from tests.layers.manual import manual
from tests.layers.support import (
    CORE,
    HIDDEN,
    assert_same,
    known_options,
    make_layer,
    noise,
    outcome,
    unusual_options,
)

pytestmark = pytest.mark.xdist_group("gloo")


def all_ranks():
    return mesh_of("cpu", 1, dist.get_world_size())["tensor"]


def examples(language):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text(encoding="utf-8")
    return "".join(re.findall(f"```{language}\n(.*?)```", page, re.S))


@functools.cache
def users_type():
    exec(examples("python"), names := {"__name__": __name__})
    return names["ScaledAttention"]


def check_layers(names):
    """With grouped heads, and 12 of them, which ALiBi's slopes do not divide evenly."""
    for name in names:
        if name in ALL_TYPES:
            grouped = known_options(name, {"num_kv_heads": 4, "num_v_heads": 24})
            whole = make_layer(name, num_heads=12, **unusual_options(name) | grouped)
        elif name == "norm across heads":
            whole = make_layer("path", num_heads=4, num_kv_heads=2, qk_norm="full", zero_centered_norm=True)
        else:
            whole = make_layer(users_type() if name == "users" else getattr(manual(), name), num_heads=4)
        layer = copy.deepcopy(tensor_parallel(copy.deepcopy(whole), all_ranks()))
        assert layer.o_proj.weight.to_local().numel() * dist.get_world_size() == whole.o_proj.weight.numel()
        x = noise(2, 9, HIDDEN, like=whole)
        for rows, keywords in [
            (x, {"attention_mask": x[..., 0] > -0.5}),
            (x[:1], {"cu_seqlens": torch.tensor([0, 3, 8])}),
        ]:
            actual = {key: whole_of(found) for key, found in outcome(layer, rows, **keywords).items()}
            assert_same(actual, outcome(whole, rows, **keywords))


@pytest.mark.parametrize(
    ("size", "names"),
    [
        (2, [*ALL_TYPES, "norm across heads", "users", "CappedAttention"]),
        pytest.param(4, ["alibi", "users"], marks=pytest.mark.slow),
    ],
)
def test_each_type_equals_one_process(size, names, groups):
    groups[size].run(check_layers, names)


@pytest.mark.parametrize(
    ("wrapper", "context_size", "tensor_size"),
    [(None, None, 4), ("fsdp", 2, 2), pytest.param("fsdp", None, 2, marks=pytest.mark.slow)],
)
def test_a_model_of_every_type_equals_one_process(wrapper, context_size, tensor_size, groups):
    groups[4].run(check_model, EVERY_TYPE, wrapper, context_size, tensor_size)


@pytest.mark.parametrize("name", ["path_fox", "gated_deltanet"])
def test_mixed_precision_from_meta_with_recomputation(name, groups):
    groups[2].run(check_model, [name], "fsdp", None, 2, bf16=True, meta=True, recompute=True)


@pytest.mark.slow
def test_compiled_blocks_with_recomputation(groups):
    options = {"compiled": True, "recompute": True, "packed": True, "shape": (1, 8)}
    groups[2].run(check_model, ["tape"], "fsdp", None, 2, **options)


def train_step(source, target, tensor_size, sharded):
    """Take a clipped step from the checkpoint in `source`, and save. Return the norm and the weights."""
    model = make_model(["tape", "gated_deltanet"], mlp="gelu", norm="layer", tie_word_embeddings=True)
    ids = torch.randint(11, (2, 9))
    if tensor_size:
        mesh = mesh_of("cpu", 1, tensor_size)
        tensor_parallel(model, mesh["tensor"])
        ids = ids.chunk(mesh.size(0))[mesh.get_local_rank("data")]
        for module in (*model.layers, model) if sharded else ():
            fully_shard(module, mesh=mesh["data"])
    assert model.lm_head.weight is model.embed_tokens.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)
    if source:
        state.read(source, model, optimizer)
    F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()
    state.write(target, model, optimizer)
    return {
        "output": whole_of(norm).numpy(),
        **{name: whole_of(x).numpy() for name, x in model.state_dict().items()},
    }


def test_clipped_training_goes_on_from_a_checkpoint_of_another_layout(groups, tmp_path):
    layouts = [(2, 2, False), (4, 2, True), (None, None, False)]
    for step, (size, tensor_size, sharded) in enumerate(layouts):
        moved, alone = ([step and tmp_path / f"{run}{step - 1}", tmp_path / f"{run}{step}"] for run in "ab")
        actual = groups[size].run(train_step, *moved, tensor_size, sharded)
        expected = train_step(*alone, None, False)
        assert expected["output"] > 0.1
        assert_same(*({name: torch.tensor(x) for name, x in found.items()} for found in (actual, expected)))


def test_generation_with_a_cache_equals_one_process(groups):
    groups[2].run(check_generation, [*CORE, "mla"])


def check_chunked_loss():
    """The fused loss reads the output layer's weight itself, and must not meet a DTensor."""
    whole = make_model(["rope"], tie_word_embeddings=True)
    model, ids = tensor_parallel(copy.deepcopy(whole), all_ranks()), torch.randint(11, (2, 9))

    def step(twin):
        losses = twin(ids, targets=ids)
        losses.sum().backward()
        return {"output": losses} | {name: whole_of(p.grad) for name, p in twin.named_parameters()}

    with mock.patch("seqmix.models.loss.MAX_LOGITS", 4 * 11):
        assert_same(step(model), step(whole))


def test_the_loss_of_a_large_batch_equals_one_process(groups):
    groups[2].run(check_chunked_loss)


def run_the_manuals_script(folder):
    script = examples("py").replace('"cuda"', '"cpu"').replace("(2, 513)", "(2, 9)")
    with contextlib.chdir(folder), mock.patch.object(dist, "destroy_process_group"):
        exec(script, names := {})
    assert all(whole_of(p.grad).isfinite().all() for p in names["model"].parameters())
    weights = {name: whole_of(x) for name, x in names["model"].state_dict().items()}
    if dist.get_rank() == 0:
        torch.testing.assert_close(HybridLM.load(folder / "runs/gathered").state_dict(), weights)


@pytest.mark.slow
def test_the_manuals_script_trains_and_saves(groups, tmp_path):
    groups[4].run(run_the_manuals_script, tmp_path)


def check_refusals(folder):
    class Squashed(RoPEAttention):
        def project_out(self, mixed, x, context):
            return super().project_out(mixed, x, context).tanh()

    def with_part(name, part):
        model = make_model(["deltanet", "rope"])
        model.layers[1].set_submodule(name, part)
        return model

    mesh = all_ranks()
    for model, message in [
        (make_model(["rope", {"type": "path", "num_kv_heads": 1}]), "PaTHAttention has num_kv_heads=1"),
        (
            make_model(["deltanet"], heads=(3, 4)),
            "tensor parallelism over 2 ranks .* DeltaNet has num_heads=3",
        ),
        (make_model(["rope"], intermediate_size=7), r"SwiGLU's gate_proj.weight, of shape \[7, 16\]"),
        (with_part("mixer", manual().MyGLA(16, 4)), "cannot shard MyGLA, which has no shard_plan"),
        (
            with_part("mixer", Squashed(16, 4)),
            "cannot shard Squashed, which redefines project_in or project_out",
        ),
        (with_part("mixer.extra", nn.Linear(2, 2)), "RoPEAttention.shard_plan must give extra.weight one of"),
        (with_part("mlp", nn.Linear(16, 16)), "cannot shard Linear, which has no shard_plan"),
        (
            context_parallel(make_model(["rope"], heads=(2, 4)), dist.group.WORLD),
            "with context parallelism over 2 ranks needs head counts that are multiples of 4",
        ),
    ]:
        before = [dict(vars(module)) for module in model.modules()]
        with pytest.raises(ValueError, match=message):
            tensor_parallel(model, mesh)
        assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())
        assert [vars(module) for module in model.modules()] == before

    model = make_model(["rope"], heads=(2, 4))
    with pytest.raises(TypeError, match="mesh must be a DeviceMesh, got ProcessGroup"):
        tensor_parallel(model, dist.group.WORLD)
    with pytest.raises(ValueError, match=r"mesh must have one axis, .* \[1, 1, 2\]"):
        tensor_parallel(model, mesh_of("cpu", 1, 2))
    tensor_parallel(model, mesh)
    with pytest.raises(ValueError, match="sharded already"):
        tensor_parallel(model, mesh)
    with pytest.raises(ValueError, match="multiples of 4, but RoPEAttention has num_heads=2"):
        context_parallel(model, dist.group.WORLD)
    with pytest.raises(ValueError, match="must pass the same input_ids"):
        model(torch.tensor([[1, 2]]).roll(dist.get_rank()))
    with pytest.raises(ValueError, match="attention maps need every head"):
        attention_maps(model, torch.tensor([[1, 2]]))
    with pytest.raises(ValueError, match="cannot save a sharded model"):
        model.save(folder)
    with pytest.raises(TypeError, match="must have the layer's dtype"):
        model.layers[0].mixer(torch.zeros(1, 2, 8))
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())


def test_what_cannot_be_sharded_is_refused_and_left_as_it_was(groups, tmp_path):
    groups[2].run(check_refusals, tmp_path)
