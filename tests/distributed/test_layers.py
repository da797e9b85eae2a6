"""Every registered type on several ranks, against one process."""

import copy

import pytest
import torch
import torch.distributed as dist

import seqmix
from seqmix.distributed import context_parallel
from tests.distributed.support import ALL_TYPES, EVERY_TYPE, check_model, mesh_of, sliced_outcome
from tests.layers.manual import manual
from tests.layers.support import (
    CORE,
    HIDDEN,
    assert_same,
    known_options,
    make_layer,
    noise,
    outcome,
    types_like,
    unusual_options,
)

pytestmark = pytest.mark.xdist_group("gloo")

USERS_TYPES = ["MyGLA", "CappedAttention", "RunningSum"]


def check_sliced_layer(name):
    length = 76
    if name in USERS_TYPES:
        whole = make_layer(getattr(manual(), name), num_heads=4)
    else:
        grouped = known_options(name, {"num_kv_heads": 4, "num_v_heads": 16, "conv_size": 4})
        whole = make_layer(name, num_heads=8, **unusual_options(name) | grouped)
    layer = copy.deepcopy(context_parallel(copy.deepcopy(whole), dist.group.WORLD))
    mask = noise(2, length, like=whole, seed=3) > -0.5
    mask[1, : length // 2] = False  # a slice with no real token

    for batch, keywords in [
        (2, {}),
        (2, {"attention_mask": mask}),
        # Documents that are empty, end on a slice's edge, start just before one, and leave padding.
        (1, {"cu_seqlens": torch.tensor([0, 0, 19, 37, 71])}),
        (1, {"cu_seqlens": torch.tensor([0, 30])}),
    ]:
        x = noise(batch, length, HIDDEN, like=whole)
        if "attention_mask" in keywords:
            x[~mask] = float("nan")
        assert_same(sliced_outcome(layer, x, **keywords), outcome(whole, x, **keywords))


@pytest.mark.parametrize("name", ALL_TYPES + USERS_TYPES)
def test_context_parallel_equals_one_process(name, groups):
    groups[2].run(check_sliced_layer, name)


@types_like("path_fox", "delta_product")
def test_so_it_does_on_four_ranks(name, groups):
    groups[4].run(check_sliced_layer, name)


def check_second_derivative():
    def penalty_gradient(layer, x):
        x = x.detach().requires_grad_()
        (first,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)[0]

    whole, rank = make_layer("gated_deltanet"), dist.get_rank()
    layer, x = context_parallel(copy.deepcopy(whole), dist.group.WORLD), noise(1, 12, HIDDEN, like=whole)
    expected = penalty_gradient(whole, x).chunk(2, dim=1)[rank]
    torch.testing.assert_close(penalty_gradient(layer, x.chunk(2, dim=1)[rank]), expected)


def test_a_second_derivative_crosses_the_ranks(groups):
    groups[2].run(check_second_derivative)


@pytest.mark.parametrize(
    ("size", "wrapper", "context_size"),
    [
        *[(2, "ddp", None), (2, "fsdp", None), (4, "ddp", 2)],
        *[
            pytest.param(*layout, marks=pytest.mark.slow)
            for layout in [(4, "ddp", None), (4, "fsdp", None), (4, "hybrid", 2), (4, "fsdp", 4)]
        ],
    ],
)
def test_a_model_of_every_type_equals_one_process(size, wrapper, context_size, groups):
    groups[size].run(check_model, EVERY_TYPE, wrapper, context_size)


@types_like(*CORE, slow=["fire", "mamba2"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_mixed_precision_from_meta_with_recomputation(name, wrapper, groups):
    groups[2].run(check_model, [name], wrapper, bf16=True, meta=True, recompute=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrapper", "layers"), [("fsdp", ["path_fox", "delta_product"]), ("ddp", ["gated_deltanet", "tape"])]
)
def test_compiled_blocks_with_recomputation_on_sliced_documents(wrapper, layers, groups):
    """These reach every op under both methods. `check_layer` compiles each type alone."""
    groups[2].run(check_model, layers, wrapper, 2, compiled=True, recompute=True, packed=True, shape=(1, 8))


def check_mistakes():
    group, x = dist.group.WORLD, torch.zeros(1, 4, HIDDEN)
    with pytest.raises(ValueError, match="multiples of 2, but RoPEAttention has num_heads=1"):
        context_parallel(seqmix.build("rope", HIDDEN, 1), group)
    with pytest.raises(ValueError, match="multiples of 2, but PaTHAttention has num_kv_heads=1"):
        context_parallel(seqmix.build("path", HIDDEN, 2, num_kv_heads=1), group)
    with pytest.raises(ValueError, match="this Linear has none"):
        context_parallel(torch.nn.Linear(1, 1), group)
    layer = context_parallel(seqmix.build("path", HIDDEN, 2), group)
    with pytest.raises(TypeError, match=r"such as mesh.get_group\(name\), got DeviceMesh"):
        context_parallel(layer, mesh_of("cpu", 2))
    with pytest.raises(ValueError, match=r"the same \[batch, time\], got \[\[1, 3\], \[1, 4\]\]"):
        layer(x[:, : 3 + dist.get_rank()])
    with pytest.raises(ValueError, match="cu_seqlens must end at or before the length, 8, got 9"):
        layer(x, cu_seqlens=torch.tensor([0, 9]))
    cache = layer.new_cache(1)
    with pytest.raises(ValueError, match="a cache needs whole sequences"):
        layer(x, cache=cache)
    assert context_parallel(layer, None)(x, cache=cache).shape == x.shape

    context_parallel(layer, group).project_in = lambda x, context: {"shared": x[:, :, None]}
    with pytest.raises(ValueError, match="has heads of shared=1"):
        layer(x)
    layer.project_in = lambda x, context: context.cu_seqlens
    with pytest.raises(NotImplementedError, match="only mix may look along time"):
        layer(x)


def test_mistakes_are_explained(groups):
    groups[2].run(check_mistakes)
