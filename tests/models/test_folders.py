"""A model's folder: interrupted saves, and files that are edited, damaged or sharded."""

import json
import os
import shutil
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch

from seqmix import HybridLM
from seqmix.models import storage
from tests.models.support import FORMAT_1, assert_same_model, make_model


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
        assert sorted(os.listdir(remain)) == [
            "config.json",
            "model.safetensors",
            "modeling_seqmix.py",
            "notes.txt",
        ]
        assert_same_model(HybridLM.load(remain), old)
    assert survivors[0] is old
    assert survivors[-2] is new


def test_an_interrupted_save_leaves_the_earlier_model_and_no_litter(tmp_path, monkeypatch):
    def write_half(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise KeyboardInterrupt

    old = make_model()
    old.save(tmp_path)
    monkeypatch.setattr(safetensors.torch, "save_file", write_half)
    with pytest.raises(KeyboardInterrupt):
        make_model("path").save(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors", "modeling_seqmix.py"]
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
        ({"window": 8, "mixer_types": ["path"]}, "window at the top would be ignored"),
        ({"layer_types": "path"}, "layer_types at the top would be ignored"),
        ({"num_attention_heads": 4}, "num_attention_heads is 4, but num_heads is 2"),
        ({"model_type": "llama"}, "model_type must be 'seqmix', got 'llama'"),
        ({"vocab_size": 5}, r"embed_tokens.weight has shape \[11, 16\] instead of \[5, 16\]"),
        ({"mixer_types": ["deltanet"]}, "layers.0.mixer.A_log is not part of the model"),
        ({"norm": "layer"}, "layers.0.mixer_norm.bias is missing"),
        ({"num_layers": 4096}, "it holds fewer layers than num_layers, 4,096"),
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
    assert sorted(os.listdir(tmp_path)) == [
        "adapter.safetensors",
        "config.json",
        "model.safetensors",
        "modeling_seqmix.py",
    ]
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


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_full_disk_is_named_and_leaves_the_earlier_model(tmp_path):
    resource = pytest.importorskip("resource")
    old, limits = make_model(), resource.getrlimit(resource.RLIMIT_FSIZE)
    old.save(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match=r"\Acannot save in .*File too large.*\Z"):
            make_model("path").save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "model.safetensors", "modeling_seqmix.py"]
    assert_same_model(HybridLM.load(tmp_path), old)


def test_saves_at_the_same_time_take_turns(tmp_path, monkeypatch):
    first, second, save_file = make_model(), make_model("path"), safetensors.torch.save_file
    other = threading.Thread(target=second.save, args=[tmp_path])

    def start_the_other(*arguments, **keywords):
        monkeypatch.undo()
        save_file(*arguments, **keywords)
        other.start()
        other.join(0.2)

    monkeypatch.setattr(safetensors.torch, "save_file", start_the_other)
    first.save(tmp_path)
    other.join()
    assert_same_model(HybridLM.load(tmp_path), second)


def test_other_keys_of_the_config_survive_and_its_dtype_follows_the_weights(tmp_path):
    make_model().bfloat16().save(tmp_path)
    keys = {"eos_token_id": [1, 2], "notes": {"data": "mine"}}
    edit_config(tmp_path, dtype="bfloat16", **keys)
    HybridLM.load(tmp_path).float().save(tmp_path)
    assert HybridLM.load(tmp_path).config.extra == keys | {"dtype": "float32"}


def test_num_heads_at_the_top_of_the_config_is_honoured_or_refused(tmp_path):
    make_model(["rope", {"type": "rope", "num_heads": 1}]).save(tmp_path)
    edit_config(tmp_path, num_heads=4)
    assert [block.mixer.num_heads for block in HybridLM.load(tmp_path).layers] == [4, 1]
    make_model().save(tmp_path)
    edit_config(tmp_path, num_heads=4)
    with pytest.raises(ValueError, match=r"has shape \[2\] instead of \[4\]"):
        HybridLM.load(tmp_path)


def test_format_1_opens_with_the_heads_that_its_layers_have(tmp_path):
    """It wrote the model's number even if every layer had another, which looks the same as an edit."""
    edit_config(shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True), num_heads=4)
    with pytest.warns(UserWarning, match="every layer under mixer_types sets its own"):
        assert HybridLM.load(tmp_path).config.num_heads == 2


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantised_weights_are_named(dtype, tmp_path):
    model = make_model()
    model.save(tmp_path)
    tensors = {name: x.to(dtype) for name, x in model.state_dict().items()}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"weight is {dtype} instead of a float of 16 bits or more"):
        HybridLM.load(tmp_path)


def test_deeply_nested_json_is_explained(tmp_path):
    (tmp_path / "config.json").write_text('{"notes": ' + "[" * 100_000 + "]" * 100_000 + "}")
    with pytest.raises(ValueError, match=r"config\.json: it is nested too deeply$"):
        HybridLM.load(tmp_path)
