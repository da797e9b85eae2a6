"""Reading a layer's options from its signature, and explaining the bad ones."""

import difflib
import inspect
import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

from seqmix.ops.checks import check_flag

REQUIRED = inspect.Parameter.empty


def signature_options(cls: type) -> dict[str, Any]:
    """Map each keyword that `cls` takes to its default, or to `REQUIRED`.

    A constructor with `**options` is taken to hand them to its parent, whose keywords then count too.
    """
    options: dict[str, Any] = {}
    for owner in cls.__mro__:
        if "__init__" not in vars(owner):
            continue
        _, *parameters = inspect.signature(vars(owner)["__init__"]).parameters.values()
        for parameter in parameters:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                options.setdefault(parameter.name, parameter.default)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return options


def suggest(name: str, valid: Collection[str]) -> str:
    """The end of an error message: the valid name nearest to `name`, then all of them."""
    nearest = difflib.get_close_matches(name.lower(), valid, n=1, cutoff=0.0)
    return f"The nearest is {nearest[0]!r}; choose from {', '.join(sorted(valid))}."


def check_option_names(owner: str, names: Iterable[str], valid: Collection[str]) -> None:
    for name in names:
        if name not in valid:
            raise TypeError(f"{owner} has no option {name!r}. {suggest(str(name), valid)}")


def flag(name: str, value: bool) -> bool:
    """Return `value`, once checked to be True or False."""
    check_flag(name, value)
    return value


def flag_or(name: str, value: bool | str, word: str) -> bool | str:
    """Return `value`, once checked to be True, False or `word`."""
    if not (isinstance(value, bool) or value == word):
        kind = ValueError if isinstance(value, str) else TypeError
        raise kind(f"{name} must be True or False, or {word!r}, got {value!r}")
    return value


def positive_int(name: str, value: object, default: int | None = None) -> int:
    """Return `value` as a plain int, once checked. With a `default`, None stands for it."""
    if value is None and default is not None:
        value = default
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a positive integer, got {value!r}")
    if int(value) < 1:
        raise ValueError(f"{name} must be a positive integer, got {value}")
    return int(value)


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, 0 or more, got {value!r}")
    if int(value) < 0:
        raise ValueError(f"{name} must be an integer, 0 or more, got {value}")
    return int(value)


def positive_float(name: str, value: object) -> float:
    """Return `value` as a float, once checked to be positive and finite."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a positive number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive number, got {value}")
    return float(value)
