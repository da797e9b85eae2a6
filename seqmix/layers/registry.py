"""The strings that name layer types."""

import importlib
import re
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any, TypeVar

from seqmix.layers.base import SequenceMixer
from seqmix.layers.options import check_option_names, signature_options, suggest

Mixer = TypeVar("Mixer", bound=type[SequenceMixer])

_TYPES: dict[str, type[SequenceMixer]] = {}

_FLA = "fla:"


def register(name: str) -> Callable[[Mixer], Mixer]:
    """Return a class decorator that makes a `SequenceMixer` available as `name`.

    The name then works in `build` and in `HybridConfig`. The constructor must take `hidden_size` and
    `num_heads`; its other keywords are the type's options.
    """
    if not isinstance(name, str):
        raise TypeError(f'name must be a string, as in @seqmix.register("mine"), got {name!r}')
    if not re.fullmatch(r"[^\W_]([\w -]*\w)?", name):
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
    """Return the registered type strings, sorted. Those that start with `fla:` are not among them."""
    return sorted(_TYPES)


def build(layer_type: str, /, hidden_size: int, num_heads: int, **options: Any) -> SequenceMixer:
    """Build the layer registered as `layer_type`. Case, spaces, hyphens and underscores do not matter."""
    name = canonical_name(layer_type)
    check_option_names(name, options, type_options(name))
    if name.startswith(_FLA):
        return _fla().FlaLayer(name.removeprefix(_FLA), hidden_size, num_heads, **options)
    return _TYPES[name](hidden_size=hidden_size, num_heads=num_heads, **options)


def canonical_name(layer_type: str) -> str:
    """Return the spelling under which `layer_type` was registered."""
    if not isinstance(layer_type, str):
        raise TypeError(f"a layer type must be a string, one of {', '.join(_TYPES)}; got {layer_type!r}")
    is_wrapped = _fold(layer_type).startswith(_FLA)
    names = [_FLA + name for name in _fla().LAYERS] if is_wrapped else list(_TYPES)
    name = _find(layer_type, names)
    if name is None:
        raise ValueError(f"unknown layer type {layer_type!r}. {suggest(layer_type, names)}")
    return name


def type_options(layer_type: str) -> dict[str, Any]:
    """Map each option of `layer_type` to its default."""
    name = canonical_name(layer_type)
    if name.startswith(_FLA):
        return _fla().layer_options(name.removeprefix(_FLA))
    return signature_options(_TYPES[name])


def _fla() -> ModuleType:
    """The adapter builds on this package, so it is loaded only when a string asks for it."""
    return importlib.import_module("seqmix.integrations.fla_layers")


def _find(spelling: str, names: Iterable[str]) -> str | None:
    return next((name for name in names if _fold(name) == _fold(spelling)), None)


def _fold(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _origin(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"
