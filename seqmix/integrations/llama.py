"""Llama-family checkpoints, as a `HybridLM` of `rope` layers."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from seqmix.integrations.extras import import_transformers
from seqmix.layers import RotaryEmbedding
from seqmix.layers.options import positive_float
from seqmix.models import HybridConfig, HybridLM
from seqmix.models.limits import checked_size

__all__ = ["load_llama"]

_MODEL_TYPES = ("llama", "mistral", "qwen3")
_LENGTH = "original_max_position_embeddings"
# The numbers that transformers reads for each type of RoPE. It ignores any others.
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _LENGTH, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _LENGTH, "beta_fast", "beta_slow", "attention_factor", "truncate"),
}

# The only value of each option that a HybridLM reproduces.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "is_causal": True,
    "is_heterogeneous": False,
    "quantization_config": None,
}
_NOT_FOUND = "there is no folder {}, and no model of that name could be read from the Hugging Face Hub"
_RENAMED = {"self_attn": "mixer", "input_layernorm": "mixer_norm", "post_attention_layernorm": "mlp_norm"}


def load_llama(source: str | os.PathLike[str], *, dtype: torch.dtype = torch.float32) -> HybridLM:
    """Read a Llama, Mistral or Qwen3 model into a `HybridLM` of `rope` layers, on the CPU.

    Args:
        source: A name on the Hugging Face Hub, or a folder that `save_pretrained` wrote.
        dtype: Of the weights, whatever they were saved in.

    Raises:
        ValueError: The model has an option or a tensor that a `HybridLM` cannot reproduce. Options are
            checked before any weights are fetched.
    """
    transformers = import_transformers()
    _check_folder(source)
    with _explained(
        f"cannot load the config of {source}" if Path(source).exists() else _NOT_FOUND.format(source)
    ):
        stored = {**transformers.PreTrainedConfig.get_config_dict(source)[0]}
    _check(source, "model_type", stored.get("model_type"), _MODEL_TYPES)
    with _explained(f"cannot load the config of {source}"):
        if isinstance(stored.get("num_hidden_layers"), int):  # Their config makes lists of this length.
            checked_size("num_layers", stored["num_hidden_layers"])
        # Its attention never runs, so one that needs another package is no obstacle.
        theirs = transformers.AutoConfig.from_pretrained(
            source, trust_remote_code=False, attn_implementation="eager"
        )
    try:
        model = HybridLM._built_on("meta", _translate(source, theirs))
    except TypeError as error:
        raise ValueError(f"{source} has an option that seqmix cannot reproduce: {error}") from error
    with _explained(f"cannot load the weights of {source}"):
        loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
            source, config=theirs, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
        )
    # transformers only warns of these, and starts a missing tensor at random.
    faults = [f"{name} is missing" for name in sorted(notes["missing_keys"])]
    faults += [f"{name} is not part of the model" for name in sorted(notes["unexpected_keys"])]
    faults += [f"{name} has shape {list(shape)}" for name, shape, _ in sorted(notes["mismatched_keys"])]
    if faults:
        raise ValueError(f"the weights of {source} do not match its config: {'; '.join(faults[:5])}")

    # A checkpoint that holds two different tensors is left untied, whatever its config says.
    if loaded.lm_head.weight is loaded.model.embed_tokens.weight:
        model.config = replace(model.config, tie_word_embeddings=True)
    model.load_state_dict(
        {_rename(name): x for name, x in loaded.state_dict(keep_vars=True).items()}, assign=True
    )
    return model


@contextlib.contextmanager
def _explained(problem: str) -> Iterator[None]:
    """On a damaged file, transformers raises whatever its parser does."""
    try:
        yield
    except Exception as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        raise kind(f"{problem}: {' '.join(str(error).split()) or type(error).__name__}") from error


def _check_folder(source: str | os.PathLike[str]) -> None:
    """Only what could be a name is looked for on the Hub."""
    folder = Path(source)
    is_name = (
        isinstance(source, str) and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source) and not folder.exists()
    )
    if not is_name and not (folder / "config.json").is_file():
        found = (
            "has no config.json"
            if folder.is_dir()
            else "is not a folder"
            if folder.exists()
            else "does not exist"
        )
        raise FileNotFoundError(
            f"{source} {found}; give a model's folder, or its name on the Hugging Face Hub"
        )


def _translate(source: object, theirs: Any) -> HybridConfig:
    for name, value in _FIXED.items():
        _check(source, name, getattr(theirs, name, value), (value,))
    options = {
        "type": "rope",
        "head_dim": theirs.head_dim,
        "num_kv_heads": theirs.num_key_value_heads,
        "qk_norm": theirs.model_type == "qwen3",
        "norm_eps": theirs.rms_norm_eps,
        **_rope_options(source, theirs),
    }
    return HybridConfig(
        vocab_size=theirs.vocab_size,
        hidden_size=theirs.hidden_size,
        num_heads=theirs.num_attention_heads,
        num_layers=theirs.num_hidden_layers,
        intermediate_size=theirs.intermediate_size,
        norm_eps=theirs.rms_norm_eps,
        layer_types=[options | {"window": window} for window in _windows(source, theirs)],
    )


def _rope_options(source: object, theirs: Any) -> dict[str, Any]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    # As their model does when it is built. Only then have the keys at the top of config.json been applied.
    theirs.standardize_rope_params()
    given, kind = theirs.rope_parameters, theirs.rope_parameters.get("rope_type")
    _check(source, "rope_type", kind, tuple(_ROPE_KEYS))
    # These models' own code rotates whole heads, whatever this says.
    _check(source, "partial_rotary_factor", given.get("partial_rotary_factor") or 1, (1,))
    _check(source, "rope_interleaved", getattr(theirs, "rope_interleaved", False), (False,))
    # In the file's order and with no default added: a conversion's checkpoint has a digest of this spelling.
    read = ("rope_type", *_ROPE_KEYS[kind])
    scaling = {
        name: bool(value) if name == "truncate" else value
        for name, value in given.items()
        if name in read and (value or name == "truncate")
    }
    base = positive_float("rope_theta", given.get("rope_theta"))
    if kind == "yarn":
        with _explained(f"cannot read the RoPE settings of {source}"):
            gain = ROPE_INIT_FUNCTIONS[kind](theirs)[1]
        scaling.setdefault("factor", theirs.max_position_embeddings / scaling[_LENGTH])
        if not math.isclose(gain, RotaryEmbedding(theirs.head_dim, rope_scaling=scaling).gain):
            scaling["attention_factor"] = gain
    return {"rope_base": base, "rope_scaling": None if kind == "default" else scaling}


def _windows(source: object, theirs: Any) -> list[int | None]:
    kinds = getattr(theirs, "layer_types", None)
    if theirs.model_type != "qwen3":
        _check(source, "layer_types", kinds, (None,))
        return [theirs.sliding_window if theirs.model_type == "mistral" else None] * theirs.num_hidden_layers
    for kind in theirs.layer_types:
        _check(source, "layer_types", kind, ("full_attention", "sliding_attention"))
    return [theirs.sliding_window if kind == "sliding_attention" else None for kind in theirs.layer_types]


def _check(source: object, name: str, value: object, allowed: tuple[object, ...]) -> None:
    if value not in allowed:
        needed = " or ".join(map(repr, allowed))
        raise ValueError(f"{source} has {name}={value!r}, which seqmix cannot reproduce; it needs {needed}")


def _rename(name: str) -> str:
    return ".".join(_RENAMED.get(part, part) for part in name.removeprefix("model.").split("."))
