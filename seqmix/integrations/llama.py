"""Llama-family checkpoints, as a `HybridLM` of `rope` layers."""

import os
from dataclasses import replace
from typing import Any

import torch

from seqmix.integrations.families import attention_spec, check_fixed
from seqmix.integrations.pretrained import Source, read_config, read_weights
from seqmix.models import HybridConfig, HybridLM

__all__ = ["load_llama"]

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")

_RENAMED = {"self_attn": "mixer", "input_layernorm": "mixer_norm", "post_attention_layernorm": "mlp_norm"}


def load_llama(source: str | os.PathLike[str], *, dtype: torch.dtype = torch.float32) -> HybridLM:
    """Read a Llama, Mistral, Qwen2, Qwen2.5, Qwen3 or SmolLM3 model into a `HybridLM`, on the CPU.

    Its layers are `rope`, or `nope` where SmolLM3 has no rotation.

    Args:
        source: A name on the Hugging Face Hub, or a folder that `save_pretrained` wrote.
        dtype: Of the weights, whatever they were saved in.

    Raises:
        ValueError: The model has an option or a tensor that a `HybridLM` cannot reproduce. Options are
            checked before any weights are fetched.
    """
    return from_config(source, read_config(source, MODEL_TYPES), dtype)


def from_config(source: Source, theirs: Any, dtype: torch.dtype) -> HybridLM:
    """`load_llama`, once the config has been read."""
    try:
        model = HybridLM._built_on("meta", _translate(source, theirs))
    except TypeError as error:
        raise ValueError(f"{source} has an option that seqmix cannot reproduce: {error}") from error
    loaded = read_weights(source, theirs, dtype)
    # A checkpoint that holds two different tensors is left untied, whatever its config says.
    if loaded.lm_head.weight is loaded.model.embed_tokens.weight:
        model.config = replace(model.config, tie_word_embeddings=True)
    model.load_state_dict(
        {_rename(name): x for name, x in loaded.state_dict(keep_vars=True).items()}, assign=True
    )
    return model


def _translate(source: Source, theirs: Any) -> HybridConfig:
    check_fixed(source, theirs)
    check_fixed(source, theirs, {"hidden_act": "silu", "mlp_bias": False})
    sizes = ("vocab_size", "hidden_size", "intermediate_size")
    return HybridConfig(
        **{name: getattr(theirs, name) for name in sizes},
        num_heads=theirs.num_attention_heads,
        num_layers=theirs.num_hidden_layers,
        norm_eps=theirs.rms_norm_eps,
        layer_types=[attention_spec(source, theirs, index) for index in range(theirs.num_hidden_layers)],
    )


def _rename(name: str) -> str:
    return ".".join(_RENAMED.get(part, part) for part in name.removeprefix("model.").split("."))
