"""HybridConfig and HybridLM."""

import dataclasses
import json

import numpy as np
import pytest
import torch

import seqmix
from seqmix import HybridConfig, HybridLM
from seqmix.models import parts
from tests.layers.support import every_type, unusual_options


def make_config(**changes):
    fields = {
        "vocab_size": 11,
        "hidden_size": 16,
        "num_heads": 2,
        "num_layers": 2,
        "layer_types": "deltanet,path",
    }
    return HybridConfig(**fields | changes)


def make_model(name, device):
    torch.manual_seed(0)
    config = make_config(layer_types=name, layer_options={name: {"backend": "torch"}})
    return HybridLM(config).to(device, torch.float64)


def test_a_pattern_repeats_to_fill_the_layers():
    model = HybridLM(make_config(layer_types=" GatedDeltaNet * 3, PaTH-FoX", num_layers=8))
    assert [type(block.mixer).__name__ for block in model.layers] == (
        ["GatedDeltaNet"] * 3 + ["PaTHFoXAttention"]
    ) * 2


@pytest.mark.parametrize(("num_layers", "expected"), [(1, "n"), (4, "nnpn"), (5, "nnpnn")])
def test_the_last_repeat_is_cut_short(num_layers, expected):
    config = make_config(layer_types="nope*2,path", layer_options={"path": {}}, num_layers=num_layers)
    assert "".join(spec["type"][0] for spec in config.mixer_types) == expected
    assert HybridConfig.from_dict(config.to_dict()) == config


def test_options_in_the_pattern_win_over_those_of_the_type():
    config = make_config(
        layer_types=["path*2", {"type": "PaTH", "window": 8, "num_heads": 4}],
        layer_options={"Path": {"window": 3, "num_kv_heads": 1}},
        num_layers=3,
    )
    mixers = [block.mixer for block in HybridLM(config).layers]
    assert [(m.window, m.num_heads, m.num_kv_heads) for m in mixers] == [(3, 2, 1), (3, 2, 1), (8, 4, 1)]
    assert config.mixer_types[0]["conv_size"] == 3


def test_layers_of_a_stored_config_still_follow_its_heads():
    config = make_config(layer_types=["path", {"type": "path", "num_heads": 1}])
    changed = dataclasses.replace(HybridConfig.from_dict(config.to_dict()), num_heads=4)
    assert [spec["num_heads"] for spec in changed.mixer_types] == [4, 1]


@every_type
def test_numpy_numbers_count_as_plain_ones(name):
    def as_numpy(values):
        kinds = {int: np.int64, float: np.float64}
        return {key: kinds[type(x)](x) if type(x) in kinds else x for key, x in values.items()}

    options, sizes = unusual_options(name), {"hidden_size": 16, "num_heads": 2}
    plain = make_config(layer_types=[{"type": name, **options}], norm_eps=0.5)
    config = make_config(
        layer_types=[{"type": name, **as_numpy(options)}], norm_eps=np.float32(0.5), **as_numpy(sizes)
    )
    assert json.dumps(config.to_dict()) == json.dumps(plain.to_dict())

    for given in (sizes, sizes | options):
        layer = seqmix.build(name, **as_numpy(given))
        assert not [key for key, value in vars(layer).items() if isinstance(value, np.generic)]
        assert layer(torch.ones(1, 3, 16)).shape == (1, 3, 16)
    drawn = as_numpy({"max_new_tokens": 2, "top_k": 2, "eos_token_id": 1}) | {"temperature": np.float32(1)}
    assert HybridLM(config).generate(torch.zeros(1, 1).long(), **drawn).shape[1] in (2, 3)


def test_configs_are_equal_when_their_models_are():
    assert make_config(layer_types="path*2") == make_config(layer_types=[{"type": "PaTH", "conv_size": 3}])
    assert make_config() != make_config(layer_options={"path": {"window": 4}})
    assert dataclasses.replace(make_config(), num_layers=4) == make_config(num_layers=4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_layers": 10**9}, "num_layers must be at most 4,096, got 1,000,000,000"),
        ({"vocab_size": 10**10}, "vocab_size must be at most 16,777,216"),
        ({"layer_types": "path*999999999"}, "pattern must have at most 4,096 layers"),
        ({"layer_types": ["path*4000"] * 4000}, "pattern must have at most 4,096 layers"),
        ({"layer_options": {"path": {"head_dim": 10**10}}}, "head_dim must be at most 131,072"),
        ({"mlp": "gleu"}, "unknown mlp 'gleu'.* The nearest is"),
        ({"mlp": None}, 'mlp must be a name or a dict with a "type"'),
        ({"mlp": {"type": "gelu", "bias": True}}, "gelu has no option 'bias'"),
        ({"norm": ["rms"]}, "norm must be 'rms' or 'layer'"),
        ({"extra": {"num_layers": 3}}, "extra must be a dict with none of the keys"),
        ({"vocab_size": 0}, "vocab_size must be a positive integer, got 0"),
        ({"layer_types": "deltanet,pth"}, "unknown layer type 'pth'. The nearest is 'path'"),
        ({"layer_types": ""}, "cannot read ''"),
        ({"layer_types": "path,,path"}, "cannot read '' in the layer pattern 'path,,path'"),
        ({"layer_types": "path*0"}, r"cannot read 'path\*0'"),
        ({"layer_types": "2*path"}, r"TYPE\*COUNT"),
        ({"layer_types": []}, "at least one layer"),
        ({"layer_types": {"type": "path"}}, "a string or a list"),
        ({"layer_types": [{"window": 4}]}, 'a dict with a "type"'),
        ({"layer_types": [{"type": "path", "windw": 4}]}, "no option 'windw'. The nearest is 'window'"),
        (
            {"layer_options": {"path_fox": {"window": 4}}},
            "'path_fox', but the model uses only deltanet, path",
        ),
        ({"layer_options": {"path": {}, "PaTH": {}}}, "names 'path' twice"),
        ({"layer_options": {"window": 4}}, "must map types to dicts"),
        ({"layer_options": {"path": {"dtype": "float16"}}}, "dtype belongs to the whole model"),
        ({"layer_options": {"path": {"window": torch.tensor(4)}}}, "window of path goes into config.json"),
    ],
)
def test_bad_configs(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_config(**changes)


@pytest.mark.parametrize(("mlp", "norm"), [("swiglu", "rms"), ("geglu", "rms"), ("gelu", "layer")])
def test_model_follows_its_equations(mlp, norm):
    model = HybridLM(make_config(layer_types="path_fox", mlp=mlp, norm=norm)).double()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(parameter)

    def normed(x, module):
        x, bias = (x - x.mean(-1, keepdim=True), module.bias) if norm == "layer" else (x, 0)
        return module.weight * x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() + bias

    def activated(x):
        return x * (x.sigmoid() if mlp == "swiglu" else torch.special.ndtr(x))

    ids = torch.randint(11, (2, 7))
    x = model.embed_tokens.weight[ids]
    for block in model.layers:
        x = x + block.mixer(normed(x, block.mixer_norm))
        h = normed(x, block.mlp_norm)
        up = h @ block.mlp.up_proj.weight.T
        h = activated(up) if mlp == "gelu" else activated(h @ block.mlp.gate_proj.weight.T) * up
        x = x + h @ block.mlp.down_proj.weight.T
    hidden = normed(x, model.norm)
    torch.testing.assert_close(model.backbone(ids), hidden)
    torch.testing.assert_close(model.backbone(inputs_embeds=model.embed_tokens(ids)), hidden)
    torch.testing.assert_close(model(ids), hidden @ model.lm_head.weight.T)


@every_type
def test_packed_and_padded_documents_get_their_own_logits(name, device):
    model = make_model(name, device).eval()
    first, second = torch.randint(11, (1, 5), device=device), torch.randint(11, (1, 3), device=device)
    padding, zeros = torch.full((1, 2), -100, device=device), torch.zeros(1, 2, 11, device=device)
    packed = model(torch.cat([first, second, padding], 1), cu_seqlens=torch.tensor([0, 5, 8], device=device))
    torch.testing.assert_close(packed, torch.cat([model(first), model(second), zeros], 1))
    ids = torch.cat([first, torch.cat([padding, second], 1)])
    expected = torch.cat([model(first), torch.cat([zeros, model(second)], 1)])
    torch.testing.assert_close(model(ids, attention_mask=ids >= 0), expected)


def test_a_model_compiles_as_one_graph(device):
    """That each type does so alone is a law of `check_layer`, so a CPU takes one, and one with a stream."""
    torch.compiler.reset()
    names = seqmix.layer_types() if device.type == "cuda" else ["nope", "tape"]
    model = HybridLM(make_config(layer_types=names, num_layers=len(names), hidden_size=128)).to(device).eval()
    ids, bounds = torch.randint(11, (1, 20), device=device), torch.tensor([0, 7, 18], device=device)
    compiler = "inductor" if ids.is_cuda else "eager"  # on a CPU, Inductor takes minutes
    results = []
    for call in (model, torch.compile(model, fullgraph=True, backend=compiler)):
        logits = call(ids, cu_seqlens=bounds)
        results.append([logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))])
    for expected, actual in zip(*results, strict=True):
        assert (actual - expected).norm() <= 1e-4 * expected.norm()


def test_reset_after_meta_initialises_everything():
    names = seqmix.layer_types()
    with torch.device("meta"):
        model = HybridLM(make_config(layer_types=names, num_layers=len(names)))
    model.to_empty(device="cpu").requires_grad_(False)
    for parameter in model.parameters():
        parameter.fill_(float("nan"))
    model.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model(torch.randint(11, (1, 5))).isfinite().all()


def test_reset_initialises_a_users_mlp_that_has_no_reset_parameters(monkeypatch, nan_buffers):
    monkeypatch.setattr(parts, "_MLPS", dict(parts._MLPS))

    @seqmix.register_mlp("shifted")
    class Shifted(parts.SwiGLU):
        def __init__(self, hidden_size, intermediate_size):
            super().__init__(hidden_size, intermediate_size)
            self.shift = torch.nn.Parameter(torch.tensor([3.0]))
            self.register_buffer("gain", torch.tensor([7.0]), persistent=False)

    with torch.device("meta"):
        model = HybridLM(make_config(mlp="shifted"))
    model.to_empty(device="cpu").reset_parameters()
    assert [(block.mlp.shift.item(), block.mlp.gain.item()) for block in model.layers] == [(3, 7)] * 2


@pytest.mark.parametrize(
    ("ids", "keywords", "message"),
    [
        ([[1, 2]], {}, "input_ids must be a tensor, got list"),
        (torch.zeros(1, 2), {}, "input_ids must have dtype .*got torch.float32"),
        (torch.tensor([1, 2]), {}, r"input_ids must have shape \[B, T\], got \[2\]"),
        (torch.tensor([[1, 11]]), {}, "input_ids must be in 0 to 10, got 11"),
        (torch.tensor([[1, 2]], device="meta"), {}, "input_ids must be on the model's device, cpu, got meta"),
        (torch.tensor([[1, 2]]), {"attention_mask": torch.ones(1, 3)}, "attention_mask must have shape"),
        (torch.tensor([[1, 2]]), {"cache": []}, "cache must be None"),
    ],
)
def test_bad_calls(ids, keywords, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        HybridLM(make_config())(ids, **keywords)


def test_layers_that_share_a_stream_must_agree_on_its_shape():
    layers = ["tape", "path", {"type": "tape", "num_heads": 4}]
    config = HybridConfig(vocab_size=11, hidden_size=16, num_heads=2, num_layers=3, layer_types=layers)
    with pytest.raises(ValueError, match=r"layers 0 and 2 share a side stream.*\[2, 8\] and \[4, 4\]"):
        HybridLM(config)
