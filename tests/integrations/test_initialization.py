"""Every way in which transformers initialises a model gives it the start values of a new `HybridLM`."""

import pytest
import safetensors.torch
import torch

import seqmix
from seqmix import HybridLM
from seqmix.layers import PaTHAttention, registry
from seqmix.models import parts
from tests.integrations.support import assert_freshly_initialised, hf, make_model, transformers

pytestmark = pytest.mark.xdist_group("fla")

load = transformers.AutoModelForCausalLM.from_pretrained
EVERY_TYPE = ",".join(seqmix.layer_types())


def emptied(config):
    with torch.device("meta"):
        model = hf.SeqmixForCausalLM(config)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    return model


def by_apply(config, folder):
    model = emptied(config)
    return model.apply(model._init_weights)


def by_init_weights(config, folder):
    model = emptied(config)
    model.init_weights()
    return model


def by_loading_nothing(config, folder):
    config.save_pretrained(folder)
    # For any model, transformers needs one side of a tie.
    tensors = {"lm_head.weight": torch.nn.Linear(16, 11).weight} if config.tie_word_embeddings else {}
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return load(folder)


@pytest.mark.parametrize(
    ("pattern", "tied"), [(EVERY_TYPE, False), ("nope", True)], ids=["every type", "tied"]
)
@pytest.mark.parametrize("route", [by_apply, by_init_weights, by_loading_nothing])
def test_every_route_initialises_everything(route, pattern, tied, tmp_path, nan_buffers):
    config = make_model(pattern, tie_word_embeddings=tied).config
    model = route(config, tmp_path)
    assert_freshly_initialised(model.state_dict(), config)
    assert (model.lm_head.weight is model.embed_tokens.weight) == tied


@pytest.mark.parametrize("route", [by_apply, by_init_weights, by_loading_nothing])
def test_values_that_only_a_constructor_sets_are_initialised(route, tmp_path, monkeypatch, nan_buffers):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))
    monkeypatch.setattr(parts, "_MLPS", dict(parts._MLPS))

    @seqmix.register("buffered")
    class Buffered(PaTHAttention):
        def __init__(self, hidden_size, num_heads, **options):
            super().__init__(hidden_size, num_heads, **options)
            self.register_buffer("gain", torch.arange(3.0) + 7, persistent=False)

    @seqmix.register_mlp("shifted")
    class Shifted(parts.SwiGLU):
        def __init__(self, hidden_size, intermediate_size):
            super().__init__(hidden_size, intermediate_size)
            self.shift = torch.nn.Parameter(torch.full((2,), 3.0))
            torch.nn.init.zeros_(self.down_proj.weight)

    config = make_model("buffered", mlp="shifted", norm="layer").config
    model = route(config, tmp_path)
    assert_freshly_initialised(model.state_dict(), config)
    assert model.layers[0].mixer.gain.tolist() == [7, 8, 9]


def test_from_config_draws_what_a_hybrid_lm_draws():
    config = make_model().config
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    torch.manual_seed(0)
    torch.testing.assert_close(model.state_dict(), HybridLM(config._as_hybrid()).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
def test_missing_tensors_are_initialised_and_loaded_ones_kept(shard_size, tmp_path, nan_buffers):
    model = make_model(norm="layer").float()
    missing = ("dt_bias", "conv1d.weight", "norm.bias", "g_proj.bias", "lm_head.weight")
    kept = {name: x + 1 for name, x in model.state_dict().items() if not name.endswith(missing)}
    model.save_pretrained(tmp_path, state_dict=dict(kept), max_shard_size=shard_size)
    loaded = load(tmp_path)
    tensors = loaded.state_dict()
    torch.testing.assert_close({name: tensors[name] for name in kept}, kept, rtol=0, atol=0)
    fresh = HybridLM(model.config._as_hybrid()).state_dict()
    assert_freshly_initialised(tensors | {name: fresh[name] for name in kept}, model.config)
    assert loaded.layers[0].mixer.A_log._no_weight_decay


@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
def test_a_config_far_beyond_its_weights_is_refused_before_it_is_allocated(shard_size, tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert len(load(tmp_path, num_layers=3).layers) == 3
    assert load(tmp_path, vocab_size=12, ignore_mismatched_sizes=True).lm_head.out_features == 12
    with pytest.raises(
        RuntimeError, match=r"embed_tokens.weight has shape \[11, 16\] instead of \[16777216,"
    ):
        load(tmp_path, vocab_size=2**24, hidden_size=2**17)

    model.config.num_layers = 4096
    model.config.save_pretrained(tmp_path)
    for read in (load, hf.SeqmixModel.from_pretrained):
        with pytest.raises(ValueError, match="it holds fewer layers than num_layers, 4,096"):
            read(tmp_path)
        assert len(read(tmp_path, num_layers=2).layers) == 2


def test_a_subclass_may_add_a_head(tmp_path, nan_buffers):
    class WithValue(hf.SeqmixForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            self.value = torch.nn.Linear(config.hidden_size, 4)
            self.post_init()

    make_model().save_pretrained(tmp_path / "plain")
    model = WithValue.from_pretrained(tmp_path / "plain")
    assert 0.1 < model.value.weight.std() < 0.2
    model.save_pretrained(tmp_path / "tuned")
    assert torch.equal(WithValue.from_pretrained(tmp_path / "tuned").value.weight, model.value.weight)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scale", [1.0, 0.02])
def test_new_tokens_get_the_scale_of_the_old_ones(tied, scale):
    model = make_model(tie_word_embeddings=tied)
    old = model.embed_tokens.weight.detach().mul_(scale).clone()
    model.resize_token_embeddings(40, mean_resizing=False)
    assert torch.equal(model.embed_tokens.weight[:11], old)
    for weight in (model.embed_tokens.weight, model.lm_head.weight):
        assert 0.85 < weight[11:].std() / weight[:11].std() < 1.15
