"""Saving and loading a HybridLM."""

import json
import os

import pytest
import safetensors.torch
import torch

import seqmix
from seqmix import HybridLM
from seqmix.layers import PaTHAttention, registry
from seqmix.layers.stream import StreamMixer
from seqmix.models import parts
from tests.layers.manual import manual
from tests.layers.support import every_type, unusual_options
from tests.models.support import FORMAT_1, FORMAT_1_TRANSFORMERS, IDS, assert_same_model, make_model


@every_type
def test_a_saved_model_loads_as_it_was(name, tmp_path):
    unusual = {"type": name, **unusual_options(name)}
    # Layers that share a side stream must agree on its shape.
    usual = unusual if isinstance(seqmix.build(name, 16, 2), StreamMixer) else name
    model = make_model([usual, unusual], intermediate_size=24, norm_eps=1e-3)
    model.save(str(tmp_path / "new" / "model"))
    assert sorted(os.listdir(tmp_path / "new" / "model")) == [
        "config.json",
        "model.safetensors",
        "modeling_seqmix.py",
    ]
    assert_same_model(HybridLM.load(str(tmp_path / "new" / "model")), model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_each_tensor_keeps_its_dtype(dtype, tmp_path, device):
    model = make_model().to(device, dtype)
    model.layers[0].mixer.A_log.data = torch.rand(2, device=device)
    model.save(tmp_path)
    random_state = torch.get_rng_state()
    loaded = HybridLM.load(tmp_path, device=device)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.layers[0].mixer.A_log._no_weight_decay
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_1_TRANSFORMERS], ids=lambda folder: folder.name)
def test_format_1_still_loads_and_gives_its_logits(folder, tmp_path):
    expected = json.loads((folder / "expected.json").read_text())
    HybridLM.load(folder).save(tmp_path)
    for model in (HybridLM.load(folder), HybridLM.load(tmp_path)):
        logits = model.double()(torch.tensor([expected["input_ids"]]))[0]
        torch.testing.assert_close(
            logits, torch.tensor(expected["logits"], dtype=torch.float64), rtol=0, atol=1e-8
        )
        assert model.config.extra.get("eos_token_id") == (None if folder == FORMAT_1 else 3)


def test_config_json_spells_out_every_option(tmp_path):
    make_model("PaTH-FoX", layer_options={"path_fox": {"window": 5}}).save(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["model_type"], stored["format_version"]) == ("seqmix", 1)
    assert "layer_types" not in stored  # transformers reserves it
    expected = {"type": "path_fox", "window": 5, "scale_gate": False, "w_rank": 32, "head_dim": None}
    assert [layer.items() >= expected.items() for layer in stored["mixer_types"]] == [True, True]
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


@pytest.fixture
def private_registry(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))


def test_the_manuals_own_type_builds_saves_and_loads(private_registry, tmp_path):
    registry._TYPES.update(manual().types)
    model = make_model("capped,MyGLA", layer_options={"capped": {"cap": 0.5}})
    model.save(tmp_path)
    loaded = HybridLM.load(tmp_path)
    assert_same_model(loaded, model)
    assert loaded.layers[0].mixer.cap == 0.5
    mask = torch.tensor([[0, 1, 1, 0, 1, 1], [1] * 6], dtype=torch.bool)
    logits = loaded(IDS, attention_mask=mask)
    torch.testing.assert_close(logits[0, mask[0]], loaded(IDS[:1, mask[0]])[0])
    torch.testing.assert_close(logits[1], loaded(IDS[1:])[0])
    cache = loaded.new_cache(2)
    torch.testing.assert_close(
        torch.cat([loaded(part, cache=cache) for part in IDS.split(4, 1)], 1), loaded(IDS)
    )

    del registry._TYPES["my_gla"]
    with pytest.raises(ValueError, match=r"config\.json: unknown layer type 'my_gla'"):
        HybridLM.load(tmp_path)


def test_a_registered_mlp_builds_saves_and_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "_MLPS", dict(parts._MLPS))

    @seqmix.register_mlp("powered")
    class Powered(parts.GELUMLP):
        def __init__(self, hidden_size, intermediate_size, power=2, shift=0.5):
            super().__init__(hidden_size, intermediate_size)
            self.power, self.shift = power, shift

        def forward(self, x):
            return self.down_proj(self.up_proj(x).relu() ** self.power - self.shift)

    with pytest.raises(ValueError, match="'gelu' is taken"):
        seqmix.register_mlp("gelu")(Powered)
    model = make_model(mlp={"type": "powered", "power": 3}, norm="layer")
    model.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)
    assert model.layers[1].mlp.power == 3
    stored = json.loads((tmp_path / "config.json").read_text())
    assert stored["mlp"] == {"type": "powered", "power": 3, "shift": 0.5}
    del parts._MLPS["powered"]
    with pytest.raises(ValueError, match=r"config\.json: unknown mlp 'powered'; register it"):
        HybridLM.load(tmp_path)


@pytest.mark.parametrize("fields", [{"mlp": "geglu"}, {"norm": "layer"}])
def test_blocks_that_format_1_cannot_describe_are_marked_as_newer(fields):
    assert make_model(**fields).config.to_dict()["format_version"] == 2


def test_a_subclass_may_fix_require_and_add_options(private_registry, tmp_path):
    @seqmix.register("local")
    class Local(PaTHAttention):
        def __init__(self, hidden_size, num_heads, *, reach, gains=(1, 2), squash=torch.tanh, **options):
            super().__init__(hidden_size, num_heads, window=reach, **options)
            self.register_buffer("gain", squash(torch.tensor(sum(gains) / 10)), persistent=False)

        def project_out(self, mixed, x, context):
            return self.gain * super().project_out(mixed, x, context)

    with pytest.raises(TypeError, match="local needs the option 'reach'"):
        make_model("local")
    model = make_model("local", layer_options={"local": {"reach": 2, "gains": (3, 4), "qk_norm": True}})
    model.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)
    assert model.layers[0].mixer.window == 2


def test_a_tied_weight_is_stored_once_and_read_under_either_name(tmp_path):
    model, path = make_model(tie_word_embeddings=True), tmp_path / "model.safetensors"
    model.save(tmp_path)
    tensors = safetensors.torch.load(path.read_bytes())
    assert "lm_head.weight" not in tensors
    shared = tensors.pop("embed_tokens.weight")
    for names in (["embed_tokens.weight"], ["lm_head.weight"], ["embed_tokens.weight", "lm_head.weight"]):
        safetensors.torch.save_file(tensors | {name: shared.clone() for name in names}, path)
        loaded = HybridLM.load(tmp_path)
        assert_same_model(loaded, model)
        assert loaded.lm_head.weight is loaded.embed_tokens.weight
    safetensors.torch.save_file(tensors | {"embed_tokens.weight": shared, "lm_head.weight": -shared}, path)
    with pytest.raises(ValueError, match=r"does not match .* lm_head\.weight differs from embed_tokens"):
        HybridLM.load(tmp_path)


@pytest.mark.parametrize("assign", [False, True])
def test_a_tie_survives_loading_into_a_model_built_on_meta(assign):
    source = make_model(tie_word_embeddings=True)
    with torch.device("meta"):
        model = HybridLM(source.config)
    if not assign:
        model.to_empty(device="cpu")
        assert model.embed_tokens.weight is model.lm_head.weight
    model.load_state_dict(source.state_dict(), assign=assign)
    assert model.embed_tokens.weight is model.lm_head.weight
    assert_same_model(model, source)


def test_a_tied_model_that_has_come_apart_is_not_saved(tmp_path):
    model = make_model(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(-model.lm_head.weight)
    with pytest.raises(ValueError, match=r"differs from its config.*tie_word_embeddings is set"):
        model.save(tmp_path)
    assert not os.listdir(tmp_path)
