"""A part of a model as config.json describes it: `{"type": name, option: value, ...}`."""

import json
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from seqmix.layers.options import REQUIRED, check_option_names

Spec = dict[str, Any]
Part = TypeVar("Part")


def complete(given: Mapping[str, Any], defaults: Mapping[str, Any], where: str) -> Spec:
    """Check the options of `given` and add the `defaults`, so that a saved model never depends on them."""
    options = dict(given)
    name = options.pop("type")
    if options and not defaults:
        raise TypeError(f"{name} has no option {next(iter(options))!r}; it takes none")
    check_option_names(name, options, defaults)
    for key, default in defaults.items():
        if default is REQUIRED and key not in options:
            raise TypeError(f"{name} needs the option {key!r}; give it in {where}")
    checked = {key: as_stored(f"option {key} of {name}", value) for key, value in options.items()}
    return {"type": name, **_storable(defaults), **checked}


def keywords(spec: Spec, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of `spec` that differ from the `defaults`.

    A subclass may fix an inherited option itself, and would get it twice if the default were passed too.
    """
    usual = {"type": spec["type"], **_storable(defaults)}
    return {
        name: value
        for name, value in spec.items()
        if name not in usual or type(value) is not type(usual[name]) or value != usual[name]
    }


def marked(part: Part, spec: Spec) -> Part:
    """Note on `part` the spec that built it, by which a save tells it from one that was swapped in."""
    vars(part)["_spec"] = spec
    return part


def as_stored(what: str, value: object) -> Any:
    """Pass through JSON at once, so that a module gets the same values before a save as after a load."""
    try:
        return json.loads(json.dumps(value, default=_plain_number))
    except (TypeError, ValueError, RecursionError):
        raise TypeError(
            f"{what} goes into config.json, so it must be made of numbers, strings, booleans, None, "
            f"lists and dicts; got {reprlib.repr(value)}"
        ) from None


def _storable(defaults: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, value in defaults.items():
        try:
            found[name] = as_stored(name, value)
        except TypeError:
            continue
    return found


def _plain_number(value: object) -> object:
    if isinstance(value, np.integer | np.floating):
        return value.item()
    raise TypeError(f"a {type(value).__name__} has no form in JSON")
