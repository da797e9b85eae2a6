"""The types of flag that the commands share, and errors that name a flag.

A command is a dataclass whose fields are its flags, with a `run` method. tyro parses it.
"""

import importlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar

import torch
import tyro
from tyro.conf import arg
from tyro.constructors import PrimitiveConstructorSpec

from seqmix.training import loop
from seqmix.training.text import DEFAULT_FIELD

_T = TypeVar("_T")
_NAMES = {"folder": "DIR", "model": "MODEL", "imports": "--import"}


@dataclass(frozen=True)
class _Unparsed:
    """A value as it was typed. `parsed` converts it, because tyro's error for a bad value fills a page."""

    text: str
    convert: Callable[[str], object]


def _parsed_by(convert: Callable[[str], object], metavar: str) -> PrimitiveConstructorSpec[Any]:
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: _Unparsed(words[0], convert),
        is_instance=lambda value: value is not None,
        str_from_instance=lambda value: [str(value)],
    )


def _integer(text: str, *, least: int) -> int:
    if not (text.isdecimal() and least <= int(text) < 2**63):
        raise ValueError(f"must be a whole number from {least} to 2^63 - 1, got {text!r}")
    return int(text)


def _rate(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ValueError(f"must be a positive number, got {text!r}")


def _name_or_path(text: str) -> str:
    if not text:  # an unset shell variable, which Path would read as the current folder
        raise ValueError("must be a path, got an empty string")
    return os.path.expanduser(text)


def _import(text: str) -> str:
    path = Path(_name_or_path(text))
    if path.suffix != ".py":
        sys.path.append(os.getcwd())  # as under `python -m seqmix`
        return importlib.import_module(text).__name__
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    sys.path.insert(0, str(path.resolve().parent))
    module = importlib.import_module(path.stem)
    if not path.samefile(getattr(module, "__file__", None) or os.devnull):
        raise ImportError(f"another module is called {path.stem}; rename {path}")
    return module.__name__


Count = Annotated[int, _parsed_by(partial(_integer, least=1), "N")]
Whole = Annotated[int, _parsed_by(partial(_integer, least=0), "N")]
Rate = Annotated[float, _parsed_by(_rate, "RATE")]
Number = Annotated[float, _parsed_by(float, "X")]
AnyPath = Annotated[Path, _parsed_by(lambda text: Path(_name_or_path(text)), "PATH")]
Folder = Annotated[Path, _parsed_by(lambda text: Path(_name_or_path(text)), "DIR")]
ModelName = Annotated[str, _parsed_by(_name_or_path, "MODEL")]
_Imported = Annotated[str, _parsed_by(_import, "MODULE")]
# `--flag a b --flag c` arrives as ((a, b), (c,)).
Repeated = Annotated[tuple[tuple[_T, ...], ...], tyro.conf.UseAppendAction]
Imports = Annotated[
    Repeated[_Imported], arg(name="import", help="Python files or modules that register types of your own.")
]
Device = Annotated[
    str | None, arg(help="cpu, cuda, cuda:1, ...", help_behavior_hint="(default: cuda if there is one)")
]


def default(description: str) -> Any:
    """For the help of a flag whose default is worked out later."""
    return arg(help_behavior_hint=f"(default: {description})")


def by_device(cpu: object, gpu: object, name: str) -> Any:
    return default(f"{getattr(cpu, name)} on a CPU, {getattr(gpu, name)} on a GPU")


def flat(groups: tuple[tuple[_T, ...], ...]) -> list[_T]:
    return [value for group in groups for value in group]


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    """What `train` and `convert` share."""

    text: Repeated[AnyPath] = ()
    """Text, JSON Lines or parquet files, or folders of them."""
    text_field: str = DEFAULT_FIELD
    """The field that holds the text in JSON and parquet records."""
    imports: Imports = ()
    device: Device = None
    seed: Whole = 0
    """For new weights and batches."""
    checkpoint_every: Count = loop.DEFAULT_CHECKPOINT_EVERY
    """Steps between checkpoints."""
    resume: bool = False
    """Go on from the checkpoint in --out, if there is one."""
    overwrite: bool = False
    """Replace a model or a run that --out holds."""


def parsed(command: Any) -> Any:
    """Convert the values that tyro has left as they were typed."""

    def parse(value: Any) -> Any:
        if isinstance(value, tuple):
            if () in value:
                raise ValueError("needs one or more values")
            return tuple(map(parse, value))
        return value.convert(value.text) if isinstance(value, _Unparsed) else value

    values = {}
    for name, value in vars(command).items():
        with blaming(_NAMES.get(name) or f"--{name.replace('_', '-')}"):
            values[name] = parse(value)
    return replace(command, **values)


@contextmanager
def blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (ValueError, TypeError, OSError, ImportError) as error:
        raise ValueError(f"{flag}: {error}") from error


@contextmanager
def within_memory(flags: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator has no error class of its own.
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
            raise ValueError(f"the device ran out of memory; lower {flags}") from error
        raise
