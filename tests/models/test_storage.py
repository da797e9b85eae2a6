"""Saving and loading a HybridLM."""

import copy
import itertools
import json
import os
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import seqmix
from seqmix import HybridConfig, HybridLM
from seqmix.layers import PaTHAttention, registry
from seqmix.layers.stream import StreamMixer
from seqmix.models import parts, storage
from tests.layers.support import every_type, unusual_options

# Written once, by the first release of the format. A change that needs it rewritten breaks users' models.
FORMAT_1 = Path(__file__).parent / "format_1"
IDS = torch.arange(12).view(2, 6) % 11


def make_model(layer_types="gated_deltanet", hidden_size=16, **fields):
    return HybridLM(
        HybridConfig(
            vocab_size=11,
            hidden_size=hidden_size,
            num_heads=2,
            num_layers=2,
            layer_types=layer_types,
            **fields,
        )
    )


def assert_same_model(actual, expected):
    assert actual.config == expected.config
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(actual(IDS), expected(IDS))


@every_type
def test_a_saved_model_loads_as_it_was(name, tmp_path):
    unusual = {"type": name, **unusual_options(name)}
    # Layers that share a side stream must agree on its shape.
    usual = unusual if isinstance(seqmix.build(name, 16, 2), StreamMixer) else name
    model = make_model([usual, unusual], intermediate_size=24, norm_eps=1e-3)
    model.save(str(tmp_path / "new" / "model"))
    assert sorted(os.listdir(tmp_path / "new" / "model")) == ["config.json", "model.safetensors"]
    assert_same_model(HybridLM.load(str(tmp_path / "new" / "model")), model)


def test_a_model_that_could_not_be_loaded_does_not_replace_one_that_can(tmp_path):
    model = make_model()
    model.save(tmp_path)
    changed = copy.deepcopy(model)
    changed.lm_head = torch.nn.Linear(model.config.hidden_size, 3, bias=False)
    with pytest.raises(ValueError, match=r"differs from its config.*lm_head\.weight has shape"):
        changed.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"type": "nope"}, {"type": "alibi"}, "the class 'ALiBiAttention' instead of 'NoPEAttention'"),
        ({"type": "path"}, {"type": "path", "window": 2}, "window 2 instead of None"),
        ({"type": "rope"}, {"type": "rope", "rope_base": 50}, "the frequencies .*50"),
        ({"type": "tape"}, {"type": "tape", "rope_base": 50}, "the frequencies .*50"),
        ({"type": "deltanet"}, {"type": "deltanet", "allow_neg_eigval": True}, "allow_neg_eigval True"),
        ({"type": "deltanet"}, {"type": "deltanet", "norm_eps": 0.5}, "eps 0.5 instead of 1e-05"),
    ],
)
def test_a_swapped_layer_is_saved_only_once_the_config_says_so(before, after, message, tmp_path):
    model, wanted = make_model([before]), make_model([before, after])
    model.layers[1].mixer = wanted.layers[1].mixer
    with pytest.raises(ValueError, match=f"differs from its config.*layers.1.mixer.* has {message}"):
        model.save(tmp_path)
    assert not os.listdir(tmp_path)
    model.config = wanted.config
    model.layers[0].mixer.backend = "torch"  # which changes no result
    model.save(tmp_path)
    model.layers[0].mixer.backend = "auto"
    assert_same_model(HybridLM.load(tmp_path), model)


def test_a_norm_counts_by_its_epsilon_wherever_it_is(tmp_path):
    model = make_model()
    model.layers[0].mlp_norm = torch.nn.RMSNorm(16, eps=model.config.norm_eps)
    model.save(tmp_path)
    model.norm.eps = 1.0
    with pytest.raises(ValueError, match=r": norm has eps 1\.0 instead of 1e-05"):
        model.save(tmp_path)


def test_a_change_is_found_inside_wrappers(tmp_path):
    model = make_model("path")
    mixer = model.layers[0].mixer
    model.layers[0].mixer = torch.compile(checkpoint_wrapper(mixer), backend="eager")
    model.layers[0] = checkpoint_wrapper(model.layers[0])
    model.save(tmp_path)
    mixer.window = 2
    with pytest.raises(ValueError, match=r"layers\.0\.mixer has window 2"):
        model.save(tmp_path)


def test_an_option_that_a_layer_fills_in_itself_does_not_stop_a_save(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))
    serials = itertools.count()

    @seqmix.register("numbered")
    class Numbered(PaTHAttention):
        def __init__(self, hidden_size, num_heads, *, serial=None, **options):
            super().__init__(hidden_size, num_heads, **options)
            self.serial = next(serials) if serial is None else serial

    model = make_model("numbered")
    model.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)


def test_compiled_parts_are_saved_under_their_plain_names(tmp_path):
    model = make_model()
    compiled = copy.deepcopy(model)
    compiled.layers[0] = torch.compile(compiled.layers[0], backend="eager")
    compiled.lm_head = torch.compile(compiled.lm_head, backend="eager")
    compiled.save(tmp_path)
    assert_same_model(HybridLM.load(tmp_path), model)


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


def test_format_1_still_loads_and_gives_its_logits():
    model = HybridLM.load(FORMAT_1)
    expected = json.loads((FORMAT_1 / "expected.json").read_text())
    logits = model.double()(torch.tensor([expected["input_ids"]]))[0]
    torch.testing.assert_close(
        logits, torch.tensor(expected["logits"], dtype=torch.float64), rtol=0, atol=1e-8
    )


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
    page = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
    (example,) = [
        code for code in re.findall(r"```python\n(.*?)```", page, re.S) if "@seqmix.register" in code
    ]
    exec(example, {"__name__": "example"})
    model = make_model("SmoothedValues,path", layer_options={"smoothed_values": {"decay": 0.5}})
    model.save(tmp_path)
    loaded = HybridLM.load(tmp_path)
    assert_same_model(loaded, model)
    assert loaded.layers[0].mixer.decay == 0.5
    mask = torch.tensor([[0, 1, 1, 0, 1, 1], [1] * 6], dtype=torch.bool)
    logits = loaded(IDS, attention_mask=mask)
    torch.testing.assert_close(logits[0, mask[0]], loaded(IDS[:1, mask[0]])[0])
    torch.testing.assert_close(logits[1], loaded(IDS[1:])[0])
    cache = loaded.new_cache(2)
    torch.testing.assert_close(
        torch.cat([loaded(part, cache=cache) for part in IDS.split(4, 1)], 1), loaded(IDS)
    )

    del registry._TYPES["smoothed_values"]
    with pytest.raises(ValueError, match=r"config\.json: unknown layer type 'smoothed_values'"):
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


def test_a_save_killed_at_any_step_leaves_a_whole_model(tmp_path, monkeypatch):
    """A copy of the folder, taken before each change to it, is what a kill at that moment would leave."""
    old, new, folder = make_model("path"), make_model("deltanet", hidden_size=8), tmp_path / "model"
    old.save(folder)
    (folder / "notes.txt").write_text("mine")
    remains = []

    def copying_first(function):
        def call(*arguments, **keywords):
            remains.append(shutil.copytree(folder, tmp_path / str(len(remains))))
            return function(*arguments, **keywords)

        return call

    with monkeypatch.context() as patch:
        for owner, name in [(os, "replace"), (os, "unlink"), (os, "rmdir"), (safetensors.torch, "save_file")]:
            patch.setattr(owner, name, copying_first(getattr(owner, name)))
        new.save(folder)

    survivors = []
    for remain in [*remains, folder]:
        loaded = HybridLM.load(remain)
        survivors.append(old if loaded.config == old.config else new)
        assert_same_model(loaded, survivors[-1])
        if (remain / "config.json").exists():  # as a reader that knows only the two files sees it
            width = safetensors.torch.load_file(remain / "model.safetensors")["norm.weight"].shape[0]
            assert width == json.loads((remain / "config.json").read_text())["hidden_size"]
        old.save(remain)
        assert sorted(os.listdir(remain)) == ["config.json", "model.safetensors", "notes.txt"]
        assert_same_model(HybridLM.load(remain), old)
    assert survivors[0] is old
    assert survivors[-2] is new


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError])
def test_a_failed_save_leaves_the_earlier_model_and_no_litter(failure, tmp_path, monkeypatch):
    def write_half(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise failure

    old = make_model()
    old.save(tmp_path)
    monkeypatch.setattr(safetensors.torch, "save_file", write_half)
    with pytest.raises(failure):
        make_model("path").save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors"]
    assert_same_model(HybridLM.load(tmp_path), old)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin"]
)
def test_any_part_of_a_model_counts_as_one(name, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert not any(map(storage.holds_any_model, [tmp_path, tmp_path / "absent", tmp_path / "notes.txt"]))
    (tmp_path / name).touch()
    assert storage.holds_any_model(tmp_path)
    assert not storage.holds_model(tmp_path)


def test_save_does_not_overwrite_another_kind_of_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(FileExistsError, match=r"holds a config\.json but no seqmix model"):
        make_model().save(tmp_path)
    assert (tmp_path / "config.json").read_text() == '{"model_type": "llama"}'


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 3}, "format_version is 3, but this seqmix reads up to 2: upgrade"),
        ({"num_layers": 10**9}, "config.json: num_layers must be at most"),
        ({"vocab_size": 10**10}, "config.json: vocab_size must be at most"),
        ({"mixer_types": "path*999999999"}, "config.json: the layer pattern must have at most"),
        ({"vocab_size": 2**24, "hidden_size": 2**17}, r"embed_tokens.weight has shape \[11, 16\] instead"),
        ({"mixer_types": [{"type": "path", "window": "8"}]}, "config.json: window must be .*'8'"),
        ({"mixer_types": [{"type": "path", "qk_norm": "false"}]}, "config.json: qk_norm must be .*'false'"),
        ({"model_type": "llama"}, "model_type must be 'seqmix', got 'llama'"),
        ({"vocab_size": 5}, r"embed_tokens.weight has shape \[11, 16\] instead of \[5, 16\]"),
        ({"mixer_types": ["deltanet"]}, "layers.0.mixer.A_log is not part of the model"),
        ({"num_layers": 4}, "layers.2.mixer_norm.weight is missing"),
        ({"num_heads": "two"}, "config.json: num_heads must be a positive integer, got 'two'"),
        ({"mixer_types": [{"type": "deltanet", "conv_size": 0}]}, "conv_size must be a positive integer"),
    ],
)
def test_a_config_that_does_not_fit_is_explained(changes, message, tmp_path):
    model = make_model()
    model.save(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | changes))
    with pytest.raises(ValueError, match=message):
        HybridLM.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"), [("config.json", "not valid JSON"), ("model.safetensors", "damaged")]
)
def test_missing_and_damaged_files_are_explained(name, message, tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        HybridLM.load(tmp_path / "absent")
    make_model().save(tmp_path)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"{name}: it is {message}"):
        HybridLM.load(tmp_path)
    (tmp_path / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {name}"):
        HybridLM.load(tmp_path)


def save_in_shards(model, folder):
    """As transformers does. Returns the index."""
    model.save(folder)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        safetensors.torch.save_file(
            {name: x for name, x in tensors.items() if files[name] == file}, folder / file
        )
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": files}))
    return index


def test_shards_load_and_a_save_replaces_them(tmp_path):
    old, new = make_model(), make_model("path")
    save_in_shards(old, tmp_path)
    assert_same_model(HybridLM.load(tmp_path), old)
    (tmp_path / "adapter.safetensors").write_text("mine")
    new.save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["adapter.safetensors", "config.json", "model.safetensors"]
    assert_same_model(HybridLM.load(tmp_path), new)


def test_a_missing_shard_is_named(tmp_path):
    save_in_shards(make_model(), tmp_path)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no model-00002-of-00002\.safetensors, which .* lists"):
        HybridLM.load(tmp_path)


@pytest.mark.parametrize("text", ["{", "{}", '{"weight_map": {"norm.weight": "../other.safetensors"}}'])
def test_a_damaged_index_is_explained_and_leads_to_no_deletion(text, tmp_path):
    model, folder = make_model(), tmp_path / "model"
    save_in_shards(model, folder).write_text(text)
    (tmp_path / "other.safetensors").write_text("mine")
    with pytest.raises(ValueError, match=r"cannot load .*index\.json"):
        HybridLM.load(folder)
    model.save(folder)
    assert_same_model(HybridLM.load(folder), model)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 4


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
