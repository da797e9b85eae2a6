"""The description of a `HybridLM`, and its form in config.json."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from seqmix.layers.options import positive_float, positive_int
from seqmix.models.limits import checked_size
from seqmix.models.parts import NORMS, resolve_mlp
from seqmix.models.pattern import LayerSpec, Pattern, resolve_layers
from seqmix.models.specs import Spec, as_stored
from seqmix.ops.checks import check_flag

MODEL_TYPE = "seqmix"
#: That of a transformers model whose mixers have been swapped.
SWAPPED_TYPE = "seqmix_swapped"
FORMAT_VERSION = 2

_REQUIRED = ("vocab_size", "hidden_size", "num_heads", "num_layers", "intermediate_size", "norm_eps")
_OPTIONAL = ("tie_word_embeddings", "mlp", "norm")
KEYS = ("model_type", "format_version", *_REQUIRED, *_OPTIONAL, "mixer_types")
#: transformers' names for two of the keys.
ALIASES = {"num_hidden_layers": "num_layers", "num_attention_heads": "num_heads"}


def loader_advice(model_type: object) -> str:
    """How to load a folder with this `model_type`, for the error of a loader that cannot."""
    if model_type == MODEL_TYPE:
        return "load its folder with seqmix.HybridLM.load"
    if model_type == SWAPPED_TYPE:
        return (
            "import seqmix.integrations.transformers, and load it with AutoModelForCausalLM.from_pretrained"
        )
    return "load a transformers model with transformers, or a Llama with seqmix.integrations.llama.load_llama"


def format_version(mlp: object, norm: object) -> int:
    """The oldest format for such blocks. A reader of format 1 ignores both keys, and refuses format 2."""
    return 1 if mlp in ("swiglu", {"type": "swiglu"}) and norm == "rms" else 2


@dataclass(frozen=True, kw_only=True)
class HybridConfig:
    """The sizes and layers of a `HybridLM`. Two configs are equal when they describe the same model.

    Args:
        vocab_size: Number of token ids.
        hidden_size: Width of the residual stream.
        num_heads: Heads in each layer that does not set its own.
        num_layers: Number of blocks.
        layer_types: The pattern that repeats to fill `num_layers`: a string such as
            `"gated_deltanet*3,path_fox"`, or a list such as `["deltanet", {"type": "path", "window": 512}]`.
            Its last repeat is cut short.
        layer_options: Options for every layer of a type, such as `{"path_fox": {"num_kv_heads": 2}}`.
            An option written in the pattern wins.
        intermediate_size: Width of the MLP. The default is 8/3 of `hidden_size`, rounded up to a
            multiple of 64.
        mlp: `"swiglu"`, `"geglu"`, `"gelu"` or a name given to `register_mlp`; with options, a dict such
            as `{"type": "mine", "experts": 4}`.
        norm: The norms on the residual stream: `"rms"` or `"layer"`.
        norm_eps: Their epsilon.
        tie_word_embeddings: Let the output layer share the embedding's weight.
        extra: Other keys of config.json, such as `eos_token_id`. They are loaded and saved, and not read.

    Attributes:
        mixer_types: One dict per layer, with its `"type"` and all of its options.
        mlp_type: The same for the MLP.
    """

    vocab_size: int
    hidden_size: int
    num_heads: int = field(compare=False)
    num_layers: int
    layer_types: Pattern = field(compare=False)
    layer_options: Mapping[str, Mapping[str, Any]] | None = field(default=None, compare=False)
    intermediate_size: int | None = None
    mlp: str | Mapping[str, Any] = field(default="swiglu", compare=False)
    norm: str = "rms"
    norm_eps: float = 1e-5
    tie_word_embeddings: bool = False
    extra: Mapping[str, Any] = field(default_factory=dict, compare=False)
    mixer_types: tuple[LayerSpec, ...] = field(init=False, repr=False, hash=False)
    mlp_type: Spec = field(init=False, repr=False, hash=False)

    def __post_init__(self) -> None:
        fields = vars(self)  # the dataclass is frozen
        for name in ("vocab_size", "hidden_size", "num_heads", "num_layers"):
            fields[name] = checked_size(name, fields[name])
        width = -(-self.hidden_size // 24) * 64 if self.intermediate_size is None else self.intermediate_size
        fields["intermediate_size"] = checked_size("intermediate_size", width)
        fields["norm_eps"] = positive_float("norm_eps", self.norm_eps)
        check_flag("tie_word_embeddings", self.tie_word_embeddings)
        if self.norm not in tuple(NORMS):
            raise ValueError(f"norm must be {' or '.join(map(repr, NORMS))}, got {self.norm!r}")
        if not isinstance(self.extra, Mapping) or self.extra.keys() & KEYS:
            raise ValueError(f"extra must be a dict with none of the keys {', '.join(KEYS)}")
        fields["extra"] = {key: as_stored(key, value) for key, value in self.extra.items()}
        fields["mlp_type"] = resolve_mlp(self.mlp)
        fields["mixer_types"] = resolve_layers(
            self.layer_types, self.layer_options or {}, self.num_layers, self.num_heads
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of config.json."""
        num_heads = _shared_heads(self.num_heads, self.mixer_types)
        return {
            "model_type": MODEL_TYPE,
            "format_version": format_version(self.mlp_type, self.norm),
            **{name: getattr(self, name) for name in _REQUIRED},
            "num_heads": num_heads,
            "tie_word_embeddings": self.tie_word_embeddings,
            "mlp": dict(self.mlp_type),
            "norm": self.norm,
            "mixer_types": [_following(spec, num_heads) for spec in self.mixer_types],
            **self.extra,
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read what `to_dict` wrote. Keys that other tools have added beside it go into `extra`."""
        if (found := stored.get("model_type")) != MODEL_TYPE:
            advice = f"; {loader_advice(found)}" if found else ""
            raise ValueError(f"model_type must be {MODEL_TYPE!r}, got {found!r}{advice}")
        version = positive_int("format_version", stored.get("format_version"))
        if version > FORMAT_VERSION:
            raise ValueError(
                f"format_version is {version}, but this seqmix reads up to {FORMAT_VERSION}: upgrade seqmix"
            )
        missing = [name for name in (*_REQUIRED, "mixer_types") if name not in stored]
        if missing:
            raise ValueError(f"the config lacks {', '.join(missing)}")
        fields = {name: stored[name] for name in (*_REQUIRED, *_OPTIONAL) if name in stored}
        extra = {key: value for key, value in stored.items() if key not in KEYS}
        config = cls(layer_types=stored["mixer_types"], extra=extra, **fields)
        _refuse_unread(config)
        num_heads = _shared_heads(config.num_heads, config.mixer_types)
        if num_heads != config.num_heads:
            warnings.warn(
                f"the config has num_heads {config.num_heads}, but every layer under mixer_types sets its "
                f"own, so the model's is {num_heads}",
                stacklevel=2,
            )
        layers = [_following(spec, num_heads) for spec in config.mixer_types]
        return replace(config, num_heads=num_heads, layer_types=layers)


def _refuse_unread(config: HybridConfig) -> None:
    """Another tool's key is kept, but one that seems to describe the model would mislead."""
    layer_options = {name for spec in config.mixer_types for name in spec} - {"type"}
    for key, value in config.extra.items():
        if key in layer_options or key in ("layer_types", "layer_options"):
            raise ValueError(f"{key} at the top would be ignored; the layers are described by mixer_types")
        if key in ALIASES and value != getattr(config, ALIASES[key]):
            raise ValueError(f"{key} is {value!r}, but {ALIASES[key]} is {getattr(config, ALIASES[key])}")


def _shared_heads(num_heads: int, layers: tuple[LayerSpec, ...]) -> int:
    """The model's number of heads is one that some layer has, so that changing it always has an effect."""
    return num_heads if any(spec["num_heads"] == num_heads for spec in layers) else layers[0]["num_heads"]


def _following(spec: LayerSpec, num_heads: int) -> LayerSpec:
    """A layer that has the model's number of heads does not repeat it, and so follows a change to it."""
    return {name: value for name, value in spec.items() if (name, value) != ("num_heads", num_heads)}
