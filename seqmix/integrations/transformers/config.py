"""A `HybridConfig` in the form that transformers reads, changes and saves."""

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from seqmix.layers.options import suggest
from seqmix.layers.registry import layer_types, type_options
from seqmix.models import remote_code
from seqmix.models.config import ALIASES, KEYS, MODEL_TYPE, HybridConfig, format_version

_ARGUMENTS = tuple(field.name for field in fields(HybridConfig) if field.init)

# How other models describe their architecture. transformers would store these, and nothing would read them.
_FOREIGN = (
    *("num_key_value_heads", "sliding_window", "rope_theta", "rope_parameters", "partial_rotary_factor"),
    *("rms_norm_eps", "hidden_act", "attention_bias", "mlp_bias", "attention_dropout"),
    "initializer_range",
)


class SeqmixConfig(PreTrainedConfig):
    """Takes the keywords of `HybridConfig`, or the contents of config.json, and transformers' own keywords.

    Its attributes are the keys of config.json: the pattern is resolved into `mixer_types`.
    """

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True
    attribute_map = ALIASES
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["past_key_values", "cache"]

    def __init__(self, **keywords: Any) -> None:
        if "mixer_types" in keywords or "format_version" in keywords:
            config = _read({"model_type": MODEL_TYPE} | keywords)
        else:
            config = HybridConfig(**{name: keywords.pop(name) for name in _ARGUMENTS if name in keywords})
            _refuse_unread(keywords)
        # `from_pretrained` overrides only the attributes that exist.
        token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        super().__init__(**token_ids | keywords | config.to_dict())
        self.use_cache = keywords.get("use_cache", True)  # the default of `generate`

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"format_version": format_version(self.mlp, self.norm)}

    def save_pretrained(self, save_directory: str | os.PathLike[str], *rest: Any, **keywords: Any) -> None:
        """Add what `trust_remote_code=True` needs. A model's `save_pretrained` comes through here too."""
        self.auto_map: dict[str, str] = remote_code.AUTO_MAP | (getattr(self, "auto_map", None) or {})
        super().save_pretrained(save_directory, *rest, **keywords)
        remote_code.write_module(Path(save_directory))

    @classmethod
    def register_for_auto_class(cls, auto_class: object = "AutoConfig") -> None:
        """`trust_remote_code` calls this, after which every save would copy seqmix's source to the folder."""
        if not cls.__module__.startswith("seqmix."):
            super().register_for_auto_class(auto_class)

    def _as_hybrid(self) -> HybridConfig:
        """Checked afresh, since transformers sets attributes after construction."""
        return _read(self.to_dict())


def _read(stored: Mapping[str, Any]) -> HybridConfig:
    """The other keys stay with transformers, and may have no form in JSON. Only their names are checked."""
    read = {key: value if key in KEYS or key in ALIASES else None for key, value in stored.items()}
    return replace(HybridConfig.from_dict(read), extra={})


def _refuse_unread(names: Iterable[str]) -> None:
    layer_options = {name for kind in layer_types() for name in type_options(kind)} - {"dtype"}
    for name in names:
        if name in _FOREIGN or name in layer_options:
            raise TypeError(f"SeqmixConfig would ignore {name}; a layer's options go in layer_options")
        if difflib.get_close_matches(name, _ARGUMENTS, cutoff=0.85):
            raise TypeError(f"SeqmixConfig has no option {name!r}. {suggest(name, _ARGUMENTS)}")
