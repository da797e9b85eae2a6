"""The strings that name layer types, those of other installed packages included."""

import functools
import importlib.metadata
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from seqmix.layers.base import SequenceMixer
from seqmix.layers.options import check_option_names, signature_options, suggest

Mixer = TypeVar("Mixer", bound=type[SequenceMixer])

_TYPES: dict[str, type[SequenceMixer]] = {}

_WORDS = r"[^\W_]([\w -]*\w)?"


def register(name: str) -> Callable[[Mixer], Mixer]:
    """Return a class decorator that makes a `SequenceMixer` available as `name`.

    The name then works in `build` and in `HybridConfig`. The constructor must take `hidden_size` and
    `num_heads`; its other keywords are the type's options. A name may start with a prefix, as `fla:kda` does.
    """
    if not isinstance(name, str):
        raise TypeError(f'name must be a string, as in @seqmix.register("mine"), got {name!r}')
    if not re.fullmatch(f"({_WORDS}:)?{_WORDS}", name):
        raise ValueError(f"name must be letters and digits, with spaces, - or _ between them, got {name!r}")

    def decorate(cls: Mixer) -> Mixer:
        if not (isinstance(cls, type) and issubclass(cls, SequenceMixer)):
            raise TypeError(f"register({name!r}) needs a subclass of SequenceMixer, got {cls!r}")
        if not {"hidden_size", "num_heads"} <= signature_options(cls).keys():
            raise TypeError(f"{cls.__name__}.__init__ must take hidden_size and num_heads")
        taken = _find(name, _TYPES)
        # Running a class statement again, as a notebook does, is not a clash.
        if taken and _origin(_TYPES[taken]) != _origin(cls):
            raise ValueError(f"name {name!r} is taken by {_origin(_TYPES[taken])}; choose another")
        _TYPES[taken or name] = cls
        return cls

    return decorate


def layer_types() -> list[str]:
    """Return the registered type strings, sorted. Those with a prefix, such as `fla:`, are not among them."""
    _load_plugins()
    return sorted(name for name in _TYPES if ":" not in name)


def build(layer_type: str, /, hidden_size: int, num_heads: int, **options: Any) -> SequenceMixer:
    """Build the layer registered as `layer_type`. Case, spaces, hyphens and underscores do not matter."""
    name = canonical_name(layer_type)
    check_option_names(name, options, type_options(name))
    return _TYPES[name](hidden_size=hidden_size, num_heads=num_heads, **options)


def canonical_name(layer_type: str) -> str:
    """Return the spelling under which `layer_type` was registered."""
    if not isinstance(layer_type, str):
        raise TypeError(
            f"a layer type must be a string, one of {', '.join(layer_types())}; got {layer_type!r}"
        )
    if layer_type in _TYPES:
        return layer_type
    _load_plugins()
    if (name := _find(layer_type, _TYPES)) is not None:
        return name
    prefix, colon, _ = _fold(layer_type).partition(":")
    kin = [name for name in _TYPES if _fold(name).startswith(f"{prefix}:")] if colon else layer_types()
    advice = suggest(layer_type, kin) if kin else f"No installed package registers types under '{prefix}:'."
    raise ValueError(f"unknown layer type {layer_type!r}. {advice}")


def type_options(layer_type: str) -> dict[str, Any]:
    """Map each option of `layer_type` to its default."""
    return _TYPES[canonical_name(layer_type)].default_options()


@functools.cache
def _load_plugins() -> None:
    """An entry point names a module that registers its types, or one class, to go by the entry's name."""
    for entry in importlib.metadata.entry_points(group="seqmix.layers"):
        try:
            loaded = entry.load()
            if isinstance(loaded, type):
                register(entry.name)(loaded)
        except Exception as error:  # One broken package must not take the other types with it.
            warnings.warn(f"cannot load the layer types of {entry.value}: {error!r}", stacklevel=2)


def _find(spelling: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if _fold(name) == _fold(spelling)), None)


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _origin(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
