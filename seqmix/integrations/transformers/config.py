"""A `HybridConfig` in the form that transformers reads, changes and saves."""

from dataclasses import fields
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from seqmix.models.config import MODEL_TYPE, HybridConfig

_ARGUMENTS = tuple(field.name for field in fields(HybridConfig) if field.init)


class SeqmixConfig(PreTrainedConfig):
    """Takes the keywords of `HybridConfig`, or the contents of config.json, and transformers' own keywords.

    Its attributes are the keys of config.json: the pattern is resolved into `mixer_types`.
    """

    model_type = MODEL_TYPE
    has_no_defaults_at_init = True
    attribute_map: ClassVar[dict[str, str]] = {
        "num_hidden_layers": "num_layers",
        "num_attention_heads": "num_heads",
    }

    def __init__(self, **keywords: Any) -> None:
        if "mixer_types" in keywords or "format_version" in keywords:
            for name in ("layer_types", "layer_options"):
                if name in keywords:
                    raise TypeError(f"{name} cannot be given beside the mixer_types of a stored config")
            config = HybridConfig.from_dict({"model_type": MODEL_TYPE} | keywords)
        else:
            config = HybridConfig(**{name: keywords.pop(name) for name in _ARGUMENTS if name in keywords})
        # `from_pretrained` overrides only the attributes that exist.
        token_ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
        super().__init__(**token_ids | keywords | config.to_dict())
        self.use_cache = keywords.get("use_cache", True)  # the default of `generate`

    def _as_hybrid(self) -> HybridConfig:
        """Checked afresh, since transformers sets attributes after construction."""
        return HybridConfig.from_dict(self.to_dict())
