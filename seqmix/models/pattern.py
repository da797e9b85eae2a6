"""Layer patterns: from `"gated_deltanet*3,path_fox"` to one full description per layer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from seqmix.layers.base import SequenceMixer
from seqmix.layers.options import whole_number
from seqmix.layers.registry import build, canonical_name, type_options
from seqmix.models import specs
from seqmix.models.limits import LIMITS, MAX_LAYERS, checked_size

Pattern = str | Sequence[str | Mapping[str, Any]]
LayerSpec = specs.Spec

# The model sets these for all of its layers.
_MODEL_WIDE = ("hidden_size", "device", "dtype")
_EXAMPLE = '"gated_deltanet*3,path_fox" or ["deltanet", {"type": "path", "window": 512}]'


def parse_pattern(pattern: Pattern) -> list[LayerSpec]:
    """Return one spec per layer of `pattern`, holding only the options written there."""
    entries = [pattern] if isinstance(pattern, str) else pattern
    if not isinstance(entries, Sequence):
        raise TypeError(f"layer_types must be a string or a list, such as {_EXAMPLE}; got {pattern!r}")
    if not entries:
        raise ValueError(f"layer_types must name at least one layer, as in {_EXAMPLE}; got {pattern!r}")
    layers = list(itertools.islice(_expand(entries), MAX_LAYERS + 1))
    if len(layers) > MAX_LAYERS:
        raise ValueError(f"the layer pattern must have at most {MAX_LAYERS:,} layers")
    return layers


def resolve_layers(
    pattern: Pattern, layer_options: Mapping[str, Mapping[str, Any]], num_layers: int, num_heads: int
) -> tuple[LayerSpec, ...]:
    """Repeat `pattern` to `num_layers`, cutting its last repeat short, and fill in every option."""
    written = parse_pattern(pattern)
    by_type = _options_by_type(layer_options, used={spec["type"] for spec in written})
    full = {
        key: _complete({"num_heads": num_heads, **by_type.get(spec["type"], {}), **spec})
        for key, spec in {repr(spec): spec for spec in written}.items()  # once for equal layers
    }
    return tuple(dict(full[repr(spec)]) for spec in itertools.islice(itertools.cycle(written), num_layers))


def build_mixer(spec: LayerSpec, hidden_size: int) -> SequenceMixer:
    options = specs.keywords(spec, _defaults(spec["type"])) | {"num_heads": spec["num_heads"]}
    return specs.marked(build(spec["type"], hidden_size, **options), spec)


def checked_indices(layers: Sequence[int], count: int) -> list[int]:
    """Return a choice of `layers` out of `count`, in order."""
    if isinstance(layers, str) or not isinstance(layers, Sequence) or not layers:
        raise ValueError(f"layers must be a list of one or more indices, got {layers!r}")
    for index in layers:
        if whole_number("each of layers", index) >= count:
            raise ValueError(f"there is no layer {index}; the model has layers 0 to {count - 1}")
    return sorted(set(map(int, layers)))


def _expand(entries: Sequence[object]) -> Iterator[LayerSpec]:
    for entry in entries:
        if isinstance(entry, Mapping) and "type" in entry:
            yield {**entry, "type": canonical_name(entry["type"])}
        elif isinstance(entry, str):
            for term in entry.split(","):
                name, count = _read_term(term, entry)
                yield from ({"type": name} for _ in range(count))
        else:
            raise TypeError(f'each entry of layer_types is a string or a dict with a "type", got {entry!r}')


def _read_term(term: str, pattern: str) -> tuple[str, int]:
    name, star, count = (part.strip() for part in term.partition("*"))
    if not name or (star and not (count.isdecimal() and int(count) > 0)):
        raise ValueError(
            f"cannot read {term.strip()!r} in the layer pattern {pattern!r}: "
            "write TYPE or TYPE*COUNT, with a COUNT of 1 or more, and commas between them"
        )
    return canonical_name(name), int(count) if star else 1


def _options_by_type(layer_options: object, used: set[str]) -> dict[str, Mapping[str, Any]]:
    if not (
        isinstance(layer_options, Mapping) and all(isinstance(v, Mapping) for v in layer_options.values())
    ):
        raise TypeError(
            'layer_options must map types to dicts, as in {"path": {"window": 512}}; '
            f"got {layer_options!r}"
        )
    by_type = {}
    for spelling, options in layer_options.items():
        name = canonical_name(spelling)
        if name not in used:
            raise ValueError(
                f"layer_options names {spelling!r}, but the model uses only {', '.join(sorted(used))}"
            )
        if name in by_type:
            raise ValueError(f"layer_options names {name!r} twice; put its options in one dict")
        by_type[name] = options
    return by_type


def _complete(given: LayerSpec) -> LayerSpec:
    name = given["type"]
    for key in _MODEL_WIDE:
        if key in given:
            raise ValueError(f"{key} belongs to the whole model and cannot be an option of its {name} layers")
    spec = specs.complete(given, _defaults(name), "layer_options")
    for key, value in spec.items():
        # What else a value may be is for the layer to say.
        if key in LIMITS and isinstance(value, int) and value > 1:
            checked_size(key, value)
    return spec


def _defaults(name: str) -> dict[str, Any]:
    return {key: default for key, default in type_options(name).items() if key not in _MODEL_WIDE}
