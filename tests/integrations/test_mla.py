"""Latent attention against transformers' own, and what its cache holds."""

import pytest
import torch
from torch import nn

import seqmix
from seqmix.testing.driver import Driver
from tests.integrations.peers import modeling_module
from tests.layers.support import HIDDEN, assert_same, make_layer, noise, outcome

pytestmark = pytest.mark.xdist_group("fla")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize(
    ("family", "name", "fields"),
    [
        ("kimi_linear", "KimiLinear", {"q_lora_rank": None}),
        ("deepseek_v3", "DeepseekV3", {"q_lora_rank": None, "rope_interleave": False}),
        (
            "deepseek_v3",
            "DeepseekV3",
            {"q_lora_rank": 5, "attention_bias": True, "rope_parameters": YARN | {"mscale_all_dim": 0.7}},
        ),
    ],
)
def test_it_computes_what_transformers_does(family, name, fields):
    module = modeling_module(family)
    sizes = {"kv_lora_rank": 7, "qk_rope_head_dim": 4, "qk_nope_head_dim": 6, "v_head_dim": 5}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "attn_implementation": "eager"}
    config = getattr(module, f"{name}Config")(hidden_size=HIDDEN, **sizes, **heads, **fields)
    torch.manual_seed(0)
    theirs = getattr(module, f"{name}Attention")(config, 0)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter, std=0.5)
    x, call, options = noise(2, 20, HIDDEN, like=theirs), {}, {"rope_base": None}
    if family == "deepseek_v3":
        call["position_embeddings"] = module.DeepseekV3RotaryEmbedding(config)(x, torch.arange(20)[None])
        options = {
            "rope_interleave": config.rope_interleave,
            "rope_scaling": YARN if "rope_parameters" in fields else None,
        }
    layer = seqmix.build(
        *("mla", HIDDEN, 2),
        **{"head_dim": 10, "rope_dim": 4, "head_v_dim": 5, "kv_lora_rank": 7, "norm_eps": 1e-6},
        **{"q_lora_rank": config.q_lora_rank, "bias": config.attention_bias, "scale": theirs.scaling},
        **options,
    )
    layer.load_state_dict(theirs.state_dict())
    causal = torch.full((1, 1, 20, 20), -torch.inf).triu(1)
    expected = outcome(theirs, x, lambda x: theirs(x, attention_mask=causal, **call)[0])
    assert_same(outcome(layer, x), expected, 1e-5)


def test_the_cache_holds_only_the_latent():
    layer = make_layer("mla", num_heads=4, head_dim=8, kv_lora_rank=7, rope_dim=2)
    cache = layer.new_cache(3, max_length=50)
    layer(noise(3, 5, HIDDEN, like=layer), cache=cache)
    assert [x.shape for x in cache.state_dict().values() if x.ndim > 1] == [(3, 50, 1, 7 + 2)]


def test_an_adapter_on_the_up_projection_counts_in_decoding():
    class Adapted(nn.Linear):
        def forward(self, x):
            return super().forward(x) + super().forward(x.flip(-1))

    layer = make_layer("mla")
    layer.kv_b_proj.__class__ = Adapted
    driver = Driver(layer)
    driver.feed(5)
    driver.feed(2)
