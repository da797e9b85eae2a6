"""A model's cache is keyed by layer, and is saved without the model."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import seqmix
from tests.cache.support import assert_untouched

IDS = torch.randint(11, (2, 9), generator=torch.Generator().manual_seed(0))


def make_model(pattern="gated_deltanet,gated_deltanet,path_fox", hidden_size=16):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 11,
        "hidden_size": hidden_size,
        "num_heads": 2,
        "num_layers": pattern.count(",") + 1,
    }
    return seqmix.HybridLM(seqmix.HybridConfig(**sizes, layer_types=pattern)).double().requires_grad_(False)


def prefilled(model, **options):
    cache = model.new_cache(2, **options)
    model(IDS[:, :6], cache=cache)
    return cache


def assert_continues(model, cache):
    torch.testing.assert_close(model(IDS[:, 6:], cache=cache), model(IDS)[:, 6:])


def test_a_layer_that_is_left_out_leaves_the_others_their_own_states():
    model = make_model()
    first = model.layers[0]
    first.mixer.o_proj.weight.zero_()  # The block then adds nothing, so leaving it out must change nothing.
    first.mlp.down_proj.weight.zero_()
    cache, layers = prefilled(model), model.layers
    model.layers = layers[1:]
    assert_continues(model, cache)
    assert not any(name.startswith("layers.0.") for name in cache.state_dict())

    model.layers = layers
    with pytest.raises(RuntimeError, match=r"layers\.0\.mixer\.conv0 has missed tokens of this cache"):
        model(IDS[:, :1], cache=cache)
    cache.reset()
    torch.testing.assert_close(model(IDS, cache=cache), model(IDS))


def test_a_block_may_be_replaced_by_one_with_no_mixer():
    class Skip(torch.nn.Module):
        def forward(self, x, stream, *_):
            return x, stream

    model = make_model()
    model.layers[0] = Skip()
    assert_continues(model, prefilled(model))
    torch.testing.assert_close(model(IDS, attention_mask=torch.ones_like(IDS)), model(IDS))


def test_a_layer_that_was_not_there_at_first_is_refused():
    model = make_model()
    cache = prefilled(model)
    model.layers[0] = copy.deepcopy(model.layers[0])
    with pytest.raises(ValueError, match="this GatedDeltaNet joined the model after the cache's first call"):
        model(IDS[:, :1], cache=cache)


def test_a_block_that_runs_twice_has_two_states():
    model = make_model()
    model.layers[1] = model.layers[0]
    assert_continues(model, prefilled(model))


def test_a_state_dict_is_plain_tensors_named_by_layer():
    model = make_model()
    cache = prefilled(model, max_rollback=2)
    tensors = cache.state_dict()
    assert {"lengths", "layers.1.mixer.delta_rule0.state", "layers.2.mixer.path_attention0.keys"} < set(
        tensors
    )
    assert_continues(model, cache)  # which must leave the copies alone

    twin = make_model()
    twin.layers[0] = checkpoint_wrapper(twin.layers[0])
    loaded = twin.new_cache(2, max_length=100, max_rollback=2)
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(tensors)))
    assert_continues(twin, loaded)

    addresses = [x.data_ptr() for x in cache._states.flat().values()]
    cache.load_state_dict(tensors)
    assert [x.data_ptr() for x in cache._states.flat().values()] == addresses
    assert_continues(model, cache)


def test_torch_save_of_a_prompts_cache_is_small_and_continues_the_prompt():
    model, file = make_model("rope,gated_deltanet", hidden_size=128), io.BytesIO()
    cache = prefilled(model)
    torch.save(cache, file)
    assert file.tell() < sum(x.nbytes for x in cache.state_dict().values()) + 8192
    assert file.tell() < sum(x.nbytes for x in model.parameters()) / 8
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_continues(make_model("rope,gated_deltanet", hidden_size=128), loaded)
    with pytest.raises(ValueError, match="got that of another module"):
        model(IDS, cache=loaded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: list(t.values()), "must be a dict of tensors, got list"),
        (lambda t: make_model().state_dict(), "must come from Cache.state_dict"),
        (lambda t: {name: x[:1] for name, x in t.items()}, "must have the cache's 2 rows"),
        (lambda t: t | {"max_rollback": t["max_rollback"] + 1}, "has max_rollback=1, but this one has 0"),
        (lambda t: t | {"fed": t["fed"] + 9}, "has had 15 tokens, more than max_length=12"),
        (lambda t: t | {"committed": t["committed"] - 1}, "is damaged"),
        (lambda t: t | {"layers.3.mixer.conv0.x": t["fed"]}, "'layers.3.mixer.conv0' names no layer"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(change, message):
    cache = prefilled(make_model(), max_length=12)
    twin = cache.clone()
    with pytest.raises((TypeError, ValueError), match=message):
        cache.load_state_dict(change(cache.state_dict()))
    assert_untouched(cache, twin)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (
            lambda: make_model(hidden_size=32),
            r"of another model or dtype: layers\.0\.mixer\.conv0 holds x \[",
        ),
        (lambda: make_model().float(), r"in torch\.float64, but this call needs .* in torch\.float32"),
        (lambda: make_model("gated_deltanet,gated_deltanet,nope"), r"attention0 has missed tokens"),
    ],
)
def test_another_models_cache_is_refused(other, message):
    model = other()
    cache = model.new_cache(2)
    cache.load_state_dict(prefilled(make_model()).state_dict())
    with pytest.raises((ValueError, RuntimeError), match=message):
        model(IDS[:, 6:], cache=cache)
