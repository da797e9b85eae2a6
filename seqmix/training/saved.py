"""The two kinds of model that a command's folder holds: a `HybridLM`, or a swapped transformers model."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

from seqmix.models import HybridConfig, HybridLM, storage
from seqmix.models.config import SWAPPED_TYPE

if TYPE_CHECKING:  # transformers is an extra, and slow to import
    from seqmix.integrations.transformers.swap.plain import SwappedLM, SwappedLMConfig

Model: TypeAlias = "HybridLM | SwappedLM"
Config: TypeAlias = "HybridConfig | SwappedLMConfig"


def config_from(stored: Mapping[str, Any]) -> Config:
    if stored.get("model_type") != SWAPPED_TYPE:
        return HybridConfig.from_dict(stored)
    from seqmix.integrations.transformers.swap.plain import SwappedLMConfig

    return SwappedLMConfig.from_dict(stored)


def read_config(folder: Path) -> Config:
    return config_from(storage.read_stored(folder)) if _is_swapped(folder) else storage.read_config(folder)


def build(config: Config) -> Model:
    if isinstance(config, HybridConfig):
        return HybridLM(config)
    from seqmix.integrations.transformers.swap.plain import SwappedLM

    return SwappedLM.build(config)


def load(folder: Path) -> Model:
    if not _is_swapped(folder):
        return HybridLM.load(folder)
    from seqmix.integrations.transformers.swap.plain import SwappedLM

    return SwappedLM.load(folder)


def write(folder: Path, config: Config, weights: Mapping[str, Tensor]) -> None:
    if isinstance(config, HybridConfig):
        storage.write_model(folder, config, weights)
    else:
        config.write_model(folder, weights)


def _is_swapped(folder: Path) -> bool:
    return storage.holds_model(folder) and storage.read_stored(folder)["model_type"] == SWAPPED_TYPE
