"""The families of transformers models whose mixers seqmix reproduces, and how to read their attention.

Options are read from the parsed config, and only those that the family's own code reads.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from seqmix.layers import RotaryEmbedding
from seqmix.layers.options import positive_float
from seqmix.models.pattern import LayerSpec


class Family(NamedTuple):
    """How a family's attention differs from Llama's. `import_layer` reads its other kinds of mixer.

    Attributes:
        title: Its usual name.
        prefix: Of its classes, as in `LlamaAttention` and `LlamaForCausalLM`.
        options: Those of the seqmix layer. A function is given the config.
        sliding: Which layers have the config's `sliding_window`. `"typed"` goes by its `layer_types`.
        rotates: Whether the layer with this config and index has RoPE.
        is_partial: Whether RoPE heeds `partial_rotary_factor`.
        key_mapping: What `from_pretrained` needs to read the text model out of a checkpoint that sees images.
    """

    title: str
    prefix: str
    options: Mapping[str, Any] = {}
    sliding: Literal["none", "all", "typed"] = "none"
    rotates: Callable[[Any, int], object] = lambda config, index: True
    is_partial: bool = False
    key_mapping: Mapping[str, str] | None = None


_BIAS = {"bias": lambda config: bool(config.attention_bias)}
_QWEN3 = _BIAS | {"qk_norm": True}
_OLMO = _BIAS | {"qk_norm": "full"}
_GEMMA = _BIAS | {"scale": lambda config: config.query_pre_attn_scalar**-0.5}
_CAPPED = {"softcap": lambda config: config.attn_logit_softcapping}
_CENTERED = {"qk_norm": True, "zero_centered_norm": True}
_GATED = _BIAS | _CENTERED | {"output_gate": True}


def _has_theta(config: Any, index: int) -> bool:
    return (config.rope_parameters or {}).get("rope_theta") is not None


#: By `model_type`.
FAMILIES = {
    "llama": Family("Llama", "Llama", _BIAS),
    "mistral": Family("Mistral", "Mistral", sliding="all"),
    "mixtral": Family("Mixtral", "Mixtral", sliding="all"),
    "qwen2": Family("Qwen2, Qwen2.5", "Qwen2", {"bias": "qkv"}, "typed"),
    "qwen3": Family("Qwen3", "Qwen3", _QWEN3, "typed"),
    "qwen3_moe": Family("Qwen3 MoE", "Qwen3Moe", _QWEN3, "all"),
    "smollm3": Family("SmolLM3", "SmolLM3", _BIAS, "typed", lambda config, i: config.no_rope_layers[i]),
    "olmo2": Family("OLMo 2", "Olmo2", _OLMO),
    "olmo3": Family("OLMo 3", "Olmo3", _OLMO, "typed"),
    "gemma2": Family("Gemma 2", "Gemma2", _GEMMA | _CAPPED, "typed"),
    "gemma3_text": Family(
        "Gemma 3", "Gemma3", _GEMMA | _CENTERED, "typed", key_mapping={"^language_model.": ""}
    ),
    "gpt_oss": Family("gpt-oss", "GptOss", _BIAS | {"sinks": True}, "typed"),
    "qwen3_next": Family("Qwen3-Next", "Qwen3Next", _GATED, is_partial=True),
    "qwen3_5_text": Family("Qwen3.5", "Qwen3_5", _GATED, is_partial=True),
    "qwen3_5_moe_text": Family("Qwen3.5 MoE", "Qwen3_5Moe", _GATED, is_partial=True),
    "olmo_hybrid": Family("OLMo-hybrid", "OlmoHybrid", _OLMO, rotates=_has_theta),
    "kimi_linear": Family("Kimi Linear", "KimiLinear"),
}

# The only value of each option that seqmix layers reproduce.
_FIXED = {
    "attention_dropout": 0,
    "is_causal": True,
    "use_bidirectional_attention": False,
    "is_heterogeneous": False,
}
_LENGTH = "original_max_position_embeddings"
# The numbers that transformers reads for each type of RoPE. It ignores any others.
_ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", _LENGTH, "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", _LENGTH, "beta_fast", "beta_slow", "attention_factor", "truncate"),
}


def check_option(source: object, name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        needed = " or ".join(map(repr, allowed))
        raise ValueError(f"{source} has {name}={value!r}, which seqmix cannot reproduce; it needs {needed}")


def check_fixed(source: object, config: Any, fixed: Mapping[str, object] = _FIXED) -> None:
    """Raise unless each of the `fixed` options that the family reads has its one value."""
    for name, value in fixed.items():
        is_read = name == "is_causal" or hasattr(type(config), name)  # Any family's masks heed the first.
        if is_read and getattr(config, name, None) is not None:
            check_option(source, name, getattr(config, name), value)


def attention_spec(source: object, config: Any, index: int) -> LayerSpec:
    """The seqmix layer that computes what the attention of block `index` does. Errors name `source`."""
    family, heads = FAMILIES[config.model_type], config.num_attention_heads
    kind = config.layer_types[index] if family.sliding == "typed" else None
    if kind is not None:
        check_option(source, "layer_types", kind, "full_attention", "sliding_attention")
    spec = {
        "type": "nope",
        "num_heads": heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "num_kv_heads": config.num_key_value_heads,
        "window": config.sliding_window if family.sliding == "all" or kind == "sliding_attention" else None,
        "norm_eps": config.rms_norm_eps,
        **{name: value(config) if callable(value) else value for name, value in family.options.items()},
    }
    if family.rotates(config, index):
        spec |= {"type": "rope", **_rope_options(source, config, kind, spec["head_dim"], family.is_partial)}
    return spec


def _rope_options(
    source: object, config: Any, layer_type: str | None, head_dim: int, is_partial: bool
) -> dict[str, Any]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    # As their model does when it is built. Only then have the keys at the top of config.json been applied.
    config.standardize_rope_params()
    layer_type = layer_type if layer_type in config.rope_parameters else None
    given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, fraction = given.get("rope_type"), given.get("partial_rotary_factor") or 1.0
    check_option(source, "rope_type", kind, *_ROPE_KEYS)
    if not is_partial and kind != "default":  # Their frequencies would heed it, and not fit the heads.
        check_option(source, "partial_rotary_factor", fraction, 1)
    if is_partial and int(head_dim * fraction) % 2:
        raise ValueError(f"{source} has partial_rotary_factor={fraction}, which turns half a pair")
    # In the file's order and with no default added: a conversion's checkpoint has a digest of this spelling.
    read = ("rope_type", *_ROPE_KEYS[kind])
    scaling = {
        name: bool(value) if name == "truncate" else value
        for name, value in given.items()
        if name in read and (value or name == "truncate")
    }
    if kind == "yarn":
        try:
            gain = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)[1]
        except (ArithmeticError, LookupError, TypeError) as error:
            raise ValueError(f"cannot read the RoPE settings of {source}: {error}") from error
        scaling.setdefault("factor", config.max_position_embeddings / scaling[_LENGTH])
        if layer_type:  # Their YaRN reads this at the top, and never from a layer type's own settings.
            scaling["truncate"] = bool(config.rope_parameters.get("truncate", True))
        if not math.isclose(gain, RotaryEmbedding(head_dim, rope_scaling=scaling).gain):
            scaling["attention_factor"] = gain
    return {
        "rope_base": positive_float("rope_theta", given.get("rope_theta")),
        "rope_fraction": fraction if is_partial else 1.0,
        "rope_scaling": None if kind == "default" else scaling,
    }
