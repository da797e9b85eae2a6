"""A small model of every family that `swap_mixers` knows, with each option in use and every weight moved."""

import copy

import pytest
import torch

from tests.integrations.peers import modeling_module

transformers = pytest.importorskip("transformers")

VOCAB_SIZE = 32
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 24,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-2,
    "initializer_range": 0.2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_BIAS = {"attention_bias": True}
_SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_OPT_IN = _SLIDING | {"use_sliding_window": True}
_BY_TYPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    "full_attention": _YARN | {"truncate": False},
}
_GEMMA = _BIAS | _SLIDING | {"query_pre_attn_scalar": 3}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LOCAL_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_SHARED = _EXPERTS | {"shared_expert_intermediate_size": 8}
_HYBRID = _BIAS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "linear_conv_kernel_dim": 3,
}
_PARTIAL = {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}}
_LATENT = {"kv_lora_rank": 12, "qk_rope_head_dim": 2, "qk_nope_head_dim": 6, "v_head_dim": 5}
_KDA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_heads": 2,
    "linear_head_dim": 8,
    "num_key_value_heads": 4,
}

OPTIONS = {
    "llama": _BIAS | {"rope_parameters": _LLAMA3, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 4},
    "mixtral": _LOCAL_EXPERTS,
    "qwen2": _OPT_IN,
    "qwen3": _BIAS | _OPT_IN,
    "qwen3_moe": _EXPERTS | {"use_sliding_window": True, "sliding_window": 4},
    "smollm3": _OPT_IN | {"no_rope_layers": [1, 0]},
    "olmo2": _BIAS,
    "olmo3": _SLIDING | {"rope_parameters": _BY_TYPE},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _GEMMA | {"rope_parameters": _BY_TYPE},
    "gpt_oss": _SLIDING | _LOCAL_EXPERTS | {"rope_parameters": _YARN | {"truncate": False}},
    "qwen3_next": _HYBRID | _SHARED | _PARTIAL,
    "qwen3_5_text": _HYBRID | _PARTIAL,
    "qwen3_5_moe_text": _HYBRID | _SHARED | _PARTIAL,
    "olmo_hybrid": _HYBRID,
    "kimi_linear": _BIAS | _LOCAL_EXPERTS | _LATENT | _KDA | {"moe_intermediate_size": 8},
}


def make_stock(family, auto_class="AutoModelForCausalLM", **changes):
    """On transformers' plain PyTorch code."""
    modeling_module(family.removesuffix("_text"))
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_SIZES | OPTIONS[family] | changes))
    torch.manual_seed(0)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = getattr(transformers, auto_class).from_config(config, **eager)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
            if name.endswith("A_log"):  # Strong decay would hide a stale state.
                parameter.sub_(4)
    return model.eval()


def random_ids(*shape, seed=0):
    return torch.randint(1, VOCAB_SIZE, shape, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected, least=0.0):
    """Stock models round to float32 in their norms and rotations, so they cannot be compared in float64."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4 * max(expected.abs().max().item(), least))


def gradients(model, loss):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))
