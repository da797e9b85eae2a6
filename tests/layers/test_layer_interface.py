"""Naming and building layers, and the errors that bad input gets."""

import pytest
import torch

import seqmix
from seqmix import layers
from seqmix.layers import registry
from tests.layers.support import HIDDEN, every_type, make_layer


@pytest.mark.parametrize(
    ("spelling", "cls"),
    [
        ("path", layers.PaTHAttention),
        ("PaTH-FoX", layers.PaTHFoXAttention),
        ("Delta Net", layers.DeltaNet),
        ("GatedDeltaNet", layers.GatedDeltaNet),
    ],
)
def test_spelling_does_not_matter(spelling, cls):
    assert type(seqmix.build(spelling, hidden_size=HIDDEN, num_heads=2)) is cls


def test_an_unknown_type_names_the_nearest():
    with pytest.raises(ValueError, match=r"'gated_detlanet'.*nearest is 'gated_deltanet'.*path_fox"):
        seqmix.build("gated_detlanet", HIDDEN, 2)


@every_type
def test_a_misspelt_option_names_the_nearest(name):
    with pytest.raises(TypeError, match=r"no option 'head_dims'.*nearest is 'head_dim'"):
        seqmix.build(name, HIDDEN, 2, head_dims=4)
    with pytest.raises(TypeError, match=r"no option 'dtyp'.*nearest is 'dtype'"):
        type(make_layer(name))(HIDDEN, 2, dtyp=torch.float32)


@every_type
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be a positive integer, got 0"),
        ({"num_heads": 2.0}, "num_heads must be a positive integer, got 2.0"),
        ({"num_heads": 3}, "num_heads must divide hidden_size=16 unless head_dim is given, got 3"),
        ({"head_dim": True}, "head_dim must be a positive integer, got True"),
        ({"backend": "cuda"}, "backend must be one of .*'torch'.*got 'cuda'"),
    ],
)
def test_bad_common_options(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        seqmix.build(name, **{"hidden_size": HIDDEN, "num_heads": 2, **options})


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("path", "num_kv_heads", 3),
        ("path", "window", 0),
        ("path", "w_rank", 0),
        ("path", "qk_norm", "l2"),
        ("rope", "bias", "q"),
        ("rope", "scale", 0),
        ("nope", "softcap", -1.0),
        ("fox", "sinks", 1),
        ("tape", "prune", "yes"),
        ("path_fox", "scale_gate", 0.125),
        ("mla", "rope_dim", 3),
        ("mla", "rope_dim", 8),
        ("mla", "kv_lora_rank", 0),
        ("deltanet", "num_v_heads", 3),
        ("deltanet", "head_v_dim", -1),
        ("deltanet", "conv_size", 0),
        ("gated_deltanet", "allow_neg_eigval", "false"),
        ("gated_deltanet", "norm_eps", 0),
    ],
)
def test_bad_own_options(name, option, value):
    with pytest.raises((TypeError, ValueError), match=f"{option} must .*got {value!r}"):
        seqmix.build(name, HIDDEN, 2, **{option: value})


X = torch.zeros(1, 9, HIDDEN)


@every_type
@pytest.mark.parametrize(
    ("x", "keywords", "message"),
    [
        (X[0], {}, r"x must have shape \[B, T, hidden_size=16\], got \[9, 16\]"),
        (X[..., 1:], {}, r"x must have shape .*got \[1, 9, 15\]"),
        (X.long(), {}, "x must have dtype .*got torch.int64"),
        (X.double(), {}, "x must have the layer's dtype, torch.float32, got torch.float64"),
        (X.to("meta"), {}, "x must be on the layer's device, cpu, got meta"),
        (X, {"cu_seqlen": None}, "unexpected keyword argument 'cu_seqlen'"),
        (X, {"cu_seqlens": [0, 9]}, "cu_seqlens must be a tensor, got list"),
        (X, {"cu_seqlens": torch.tensor([0.0, 9.0])}, "cu_seqlens must have dtype .*got torch.float32"),
        (X, {"cu_seqlens": torch.tensor([0, 6, 5])}, "cu_seqlens must be sorted, got 5 after 6"),
        (X, {"cu_seqlens": torch.tensor([0, 10])}, "cu_seqlens must end .*got 10"),
        (X.expand(2, -1, -1), {"cu_seqlens": torch.tensor([0, 9])}, "batch size of 1.*got 2"),
        (
            X,
            {"attention_mask": torch.ones(1, 8)},
            r"attention_mask must have shape \[B=1, T=9\], got \[1, 8\]",
        ),
        (X, {"attention_mask": torch.ones(1, 9, device="meta")}, "attention_mask must be on .*got meta"),
        (X, {"attention_mask": torch.zeros(1, 9).log()}, "attention_mask must hold 1 .*got -inf"),
        (X, {"attention_mask": torch.ones(1, 9), "cu_seqlens": torch.tensor([0, 9])}, "not both"),
        (X, {"cache": {}}, "cache must be None"),
    ],
)
def test_bad_calls(name, x, keywords, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        seqmix.build(name, HIDDEN, 2)(x, **keywords)


def test_register_refuses_what_it_could_not_build(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))
    before = seqmix.layer_types()

    class Narrow(layers.DeltaNet):
        def __init__(self, width):
            super().__init__(width, 1)

    with pytest.raises(ValueError, match=r"'PaTH' is taken by seqmix\.layers\.path\.PaTHAttention"):
        seqmix.register("PaTH")(layers.DeltaNet)
    with pytest.raises(ValueError, match="name must be letters and digits"):
        seqmix.register("mine*2")
    with pytest.raises(TypeError, match="name must be a string"):
        seqmix.register(Narrow)
    with pytest.raises(TypeError, match="subclass of SequenceMixer"):
        seqmix.register("mine")(torch.nn.Linear)
    with pytest.raises(TypeError, match="must take hidden_size and num_heads"):
        seqmix.register("mine")(Narrow)
    assert seqmix.layer_types() == before
