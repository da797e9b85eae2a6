"""Small models from transformers' delta-rule families, on their plain PyTorch code."""

import sys
from importlib.util import find_spec

import pytest
import torch

transformers = pytest.importorskip("transformers")

_SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 3,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
}
_DENSE = {"intermediate_size": 16}
_EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "head_dim": 16,
    "experts_implementation": "eager",
}
_LATENT = {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
_KDA = (
    _DENSE | _LATENT | {"mlp_layer_types": ["dense", "dense"], "linear_num_heads": 2, "linear_head_dim": 16}
)
_INDEXED = {"q_lora_rank": 8, "qk_rope_head_dim": 0, "index_head_dim": 8, "index_n_heads": 32, "hc_mult": 2}
FAMILIES = {
    "qwen3_next": ("Qwen3NextForCausalLM", _EXPERTS),
    "qwen3_5": ("Qwen3_5ForCausalLM", _DENSE | {"head_dim": 16}),
    "qwen3_5_moe": ("Qwen3_5MoeForCausalLM", _EXPERTS),
    "olmo_hybrid": ("OlmoHybridForCausalLM", _DENSE),
    "kimi_linear": ("KimiLinearForCausalLM", _KDA),
    "bailing_hybrid": ("BailingHybridForCausalLM", _KDA | {"head_dim": 16}),
    "glm5_next": ("Glm5NextTextModel", _KDA | _INDEXED | {"index_topk": 4, "index_kpool": 2}),
}
# GLM-5-Next has no language model without images, and tests of its own.
every_family = pytest.mark.parametrize(
    "family", [*list(FAMILIES)[:-2], pytest.param("bailing_hybrid", marks=pytest.mark.slow)]
)


def modeling_module(family):
    """Imported with flash-linear-attention hidden, or the stock models would bind its kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "fla", None)
        return pytest.importorskip(f"transformers.models.{family}.modeling_{family}")


def modeling_modules():
    present = [family for family in FAMILIES if find_spec(f"transformers.models.{family}")]
    return {family: modeling_module(family) for family in present}


def make_peer(family, **changes):
    class_name, sizes = FAMILIES[family]
    model_class = getattr(modeling_module(family), class_name)
    torch.manual_seed(0)
    return shake(model_class(model_class.config_class(**_SIZES | sizes | changes)))


@torch.no_grad()
def shake(module):
    """Move norms and biases off 1 and 0 and weaken the decay, all of which would hide a wrong mapping."""
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
        if name.endswith("A_log"):
            parameter.sub_(4)
        elif name.endswith(("g_proj.bias", "f_proj.bias")):
            parameter.add_(2)
    return module
