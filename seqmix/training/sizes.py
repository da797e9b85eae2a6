"""The sizes of `seqmix train`, whose defaults depend on the device and on each other, and its config file."""

import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from seqmix.layers.options import check_option_names
from seqmix.models import HybridConfig
from seqmix.models.limits import LIMITS, checked_size


@dataclass(frozen=True)
class Sizes:
    hidden_size: int
    num_heads: int
    num_layers: int
    seq_len: int
    batch_size: int
    steps: int
    lr: float


CPU_SIZES = Sizes(hidden_size=128, num_heads=2, num_layers=4, seq_len=128, batch_size=8, steps=500, lr=4e-3)
GPU_SIZES = Sizes(hidden_size=384, num_heads=6, num_layers=8, seq_len=512, batch_size=32, steps=800, lr=2e-3)


def choose_sizes(device: torch.device, pattern_length: int, flags: Mapping[str, Any]) -> Sizes:
    """Fill in the sizes that are absent from `flags` or None, so that they agree with the others."""
    defaults = GPU_SIZES if device.type == "cuda" else CPU_SIZES
    given = {name: flags[name] for name in vars(defaults) if flags.get(name) is not None}
    for name, size in given.items():
        if size > LIMITS.get(name, math.inf):
            raise ValueError(f"--{name.replace('_', '-')} must be at most {LIMITS[name]:,}, got {size:,}")
    sizes = replace(defaults, **given)
    if "num_layers" not in given:
        sizes = replace(sizes, num_layers=math.ceil(sizes.num_layers / pattern_length) * pattern_length)
    if "num_heads" not in given:
        wanted = max(1, sizes.hidden_size * defaults.num_heads // defaults.hidden_size)
        sizes = replace(sizes, num_heads=max(n for n in range(1, wanted + 1) if sizes.hidden_size % n == 0))
    elif "hidden_size" not in given:
        sizes = replace(sizes, hidden_size=math.ceil(sizes.hidden_size / sizes.num_heads) * sizes.num_heads)
    if sizes.hidden_size % sizes.num_heads:
        raise ValueError(f"--num-heads must divide --hidden-size {sizes.hidden_size}, got {sizes.num_heads}")
    return sizes


def read_model_options(path: Path) -> dict[str, Any]:
    """The arguments of `HybridConfig` in a TOML or JSON file, which may be a saved model's config.json."""
    options = _parsed(path)
    if not isinstance(options, dict):
        raise ValueError(f"{path} must hold an object, got a {type(options).__name__}")
    names = [field.name for field in fields(HybridConfig) if field.init and field.name != "extra"]
    if "model_type" in options:
        saved = HybridConfig.from_dict(options)
        return {name: value for name in names if (value := getattr(saved, name)) is not None}
    if flags := [name for name in vars(CPU_SIZES) if name in options and name not in names]:
        raise ValueError(
            f"{path} describes the model only; give {flags[0]} as --{flags[0].replace('_', '-')}"
        )
    check_option_names(str(path), options, names)
    for name in options.keys() & vars(CPU_SIZES):
        checked_size(name, options[name])
    return options


def _parsed(path: Path) -> Any:
    if path.is_dir():
        raise ValueError(f"{path} is a folder; give a file, such as {path / 'config.json'}")
    is_toml, data = path.suffix.lower() == ".toml", path.read_bytes()
    try:
        return (tomllib if is_toml else json).loads(data.decode(json.detect_encoding(data)))
    except (ValueError, RecursionError) as error:
        form = "TOML" if is_toml else "JSON, and its name does not end in .toml"
        raise ValueError(f"{path} is not valid {form}: {error}") from error
