"""The classes of swapped models and their configs: subclasses of the stock ones, made when first needed.

In memory a config keeps its family's `model_type`, by which peft and tokenizers know it. Its file does not.
"""

import functools
import inspect
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from seqmix.integrations.families import FAMILIES, check_option
from seqmix.integrations.transformers.cache import OwnCacheGeneration
from seqmix.integrations.transformers.calls import check_sliced_labels, check_whole_rows
from seqmix.integrations.transformers.swap import blocks
from seqmix.integrations.transformers.swap.decoder import NoRotation, SwappedDecoder
from seqmix.models import rebuild, remote_code
from seqmix.models.config import SWAPPED_TYPE
from seqmix.models.pattern import LayerSpec, build_mixer, resolve_layers

_PREFIX = "Swapped"
_HEADS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification")
_BASES: dict[str, tuple[type, ...]] = {"": (SwappedDecoder,), "ForCausalLM": (OwnCacheGeneration,)}
_SAVED = {
    "model_type": SWAPPED_TYPE,
    "auto_map": {"AutoConfig": "modeling_seqmix.SwappedConfig"},
    # A stock class only warns of another `model_type`, but it refuses this text, and shows it.
    "attention_dropout": "This model has seqmix layers. Import seqmix.integrations.transformers, and load it "
    "with an Auto class.",
}


class SwappedConfig(PreTrainedConfig):
    """What `AutoConfig` finds for a swapped model's folder. It returns a config of that model's family."""

    model_type = SWAPPED_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **keywords: Any) -> Any:
        check_option("config.json", "family", config_dict.get("family"), *FAMILIES)
        return config_class(config_dict["family"]).from_dict(_as_in_memory(config_dict), **keywords)


class _Config:
    """The first base of a swapped config, which has one spec for each layer as `mixer_types`."""

    def to_json_string(self: Any, use_diff: bool = True) -> str:
        stored = (
            json.loads(PreTrainedConfig.to_json_string(self, use_diff)) | _SAVED | {"family": self.model_type}
        )
        return json.dumps(stored, indent=2, sort_keys=True) + "\n"

    @classmethod
    def get_config_dict(cls, *arguments: Any, **keywords: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        stored, unused = PreTrainedConfig.get_config_dict(*arguments, **keywords)
        return _as_in_memory(stored), unused

    def save_pretrained(
        self: Any, save_directory: str | os.PathLike[str], *rest: Any, **keywords: Any
    ) -> None:
        PreTrainedConfig.save_pretrained(self, save_directory, *rest, **keywords)
        remote_code.write_module(Path(save_directory))


def _as_in_memory(stored: dict[str, Any]) -> dict[str, Any]:
    if stored.get("model_type") != SWAPPED_TYPE:
        return stored
    rest = {key: value for key, value in stored.items() if key != "family"}
    return rest | {"model_type": stored.get("family"), "attention_dropout": 0.0}


class Swapped:
    """The first base of every swapped model's class."""

    config: Any
    _stock: Any  # the class that it extends
    _is_stateful = False  # which would rule out assisted decoding

    def __init__(self: Any, config: Any, *rest: Any, **keywords: Any) -> None:
        specs = mixer_specs(config)
        self._stock.__init__(self, config, *rest, **keywords)
        for index, spec in enumerate(specs):
            blocks.install(self.base_model, index, build_mixer(spec, config.hidden_size))
        adopt(self, config)

    def save_pretrained(
        self: Any,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        """Save as the stock model does, unless loading would build other layers from the config."""
        if not (getattr(self, "_hf_peft_config_loaded", False) or getattr(self, "hf_quantizer", None)):
            with torch.device("meta"):
                rebuilt = [build_mixer(spec, self.config.hidden_size) for spec in mixer_specs(self.config)]
            mixers = map(blocks.mixer_of, self.base_model.layers)
            rebuild.check_modules(nn.ModuleList(mixers), nn.ModuleList(rebuilt))
        # The names of the family's first checkpoints are converted for its stock classes only.
        keywords["save_original_format"] = False
        self._stock.save_pretrained(self, save_directory, is_main_process, state_dict, *rest, **keywords)

    def _get_name(self) -> str:
        """Trainer knows a causal model by this name."""
        return self._stock.__name__

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        """transformers looks for the answer in the source of the class's module."""
        return cls._stock._can_set_experts_implementation()


def mixer_specs(config: Any) -> tuple[LayerSpec, ...]:
    """The config's `mixer_types`, checked, and with the defaults of any options that it lacks."""
    specs, count = getattr(config, "mixer_types", None), config.num_hidden_layers
    if not isinstance(specs, list | tuple) or len(specs) < count:
        raise ValueError(
            f"a swapped model's config needs mixer_types for its {count} layers; "
            "to swap a stock model, load it with its own class and call swap_mixers"
        )
    return resolve_layers(specs, {}, count, config.num_attention_heads)


def adopt(model: Any, config: Any) -> None:
    """Give `model`, whose mixers are seqmix layers by now, and its decoder their classes and `config`."""
    old, decoder = model.config, model.base_model
    for module in model.modules():
        if vars(module).get("config") is old:
            module.config = config
    if getattr(decoder, "rotary_emb", None) is not None:
        decoder.rotary_emb = NoRotation()
    for part in (decoder, model):
        if not isinstance(part, Swapped):
            part.__class__ = model_classes(config.model_type)[type(part)]
            # Which outputs a class records is noted by this constructor.
            PreTrainedModel.__init__(object.__new__(type(part)), config)


def stock_classes(family: str) -> dict[str, Any]:
    """Those that the family has, by what follows `AutoModel` in the name of their Auto class."""
    prefix = FAMILIES[family].prefix
    text = f"{prefix}Text" if family.endswith("_text") else prefix
    names = {"": f"{text}Model"} | {head: f"{prefix}{head}" for head in _HEADS}
    names |= {head: f"{text}{head}" for head in _HEADS if hasattr(transformers, f"{text}{head}")}
    found = {head: getattr(transformers, name, None) for head, name in names.items()}
    return {head: cls for head, cls in found.items() if cls and cls.config_class.model_type == family}


@functools.cache
def config_class(family: str) -> Any:
    """The swapped config's class. Making it makes the models' too, and tells the Auto classes of them."""
    stocks = stock_classes(family)
    config = _subclass(stocks[""].config_class, _Config)
    for head, stock in stocks.items():
        model = _subclass(stock, Swapped, *_BASES.get(head, ()), config_class=config, _stock=stock)
        if head in ("ForCausalLM", "ForSequenceClassification"):
            model.forward = _checked_forward(stock, head)
        getattr(transformers, f"AutoModel{head}").register(config, model, exist_ok=True)
    return config


def _checked_forward(stock: Any, head: str) -> Callable[..., Any]:
    """The stock `forward`, which takes a slice for a whole row. Trainer and `generate` read its signature."""
    signature = inspect.signature(stock.forward)

    @functools.wraps(stock.forward)
    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        split = self.base_model._split
        if head == "ForSequenceClassification":
            check_whole_rows(split)
        elif split is not None:
            labels = signature.bind(self, *arguments, **keywords).arguments.get("labels")
            check_sliced_labels(labels, keywords.get("shift_labels"))
        return stock.forward(self, *arguments, **keywords)

    return forward


def model_classes(family: str) -> Mapping[type, Any]:
    """Map each of the family's stock classes to the swapped one."""
    config_class(family)
    return {stock: globals()[f"{_PREFIX}{stock.__name__}"] for stock in stock_classes(family).values()}


def _subclass(stock: type, *bases: type, **members: Any) -> Any:
    name = f"{_PREFIX}{stock.__name__}"
    globals()[name] = type(name, (*bases, stock), {"__module__": __name__, **members})
    return globals()[name]


def __getattr__(name: str) -> Any:
    """Unpickling asks for a class by its name, perhaps before any model of its family has been swapped."""
    for family, entry in FAMILIES.items():
        if name.startswith(f"{_PREFIX}{entry.prefix}") and config_class(family) and name in globals():
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
