"""Refusing a config that does not fit the weights, before transformers allocates all that it asks for."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from seqmix.models import storage
from seqmix.models.limits import checked_size

#: transformers initialises the layers that a file lacks, which people use to deepen a model.
MAX_MISSING_LAYERS = 64


def check_folder(folder: Path, keywords: Mapping[str, Any]) -> None:
    """Compare config.json's depth with the weights', unless `from_pretrained`'s `keywords` change either."""
    if any(keywords.get(name) for name in ("num_layers", "num_hidden_layers", "variant", "key_mapping")):
        return
    if (folder / storage.CONFIG).is_file() and storage.holds_model(folder) and storage.holds_weights(folder):
        stored = storage.read_json(folder / storage.CONFIG).get("num_layers")
        if getattr(keywords.get("config"), "num_layers", stored) == stored:
            storage.check_depth(folder, checked_size("num_layers", stored), MAX_MISSING_LAYERS)


def refuse_mismatches(source: object, mismatched: Iterable[tuple[str, Sequence[int], Sequence[int]]]) -> None:
    """transformers raises a `RuntimeError` for these too, but only after it has initialised them."""
    for name, saved, expected in sorted(mismatched):
        raise RuntimeError(
            f"the weights in {source} do not match the config: {name} has shape {list(saved)} instead of "
            f"{list(expected)}; pass ignore_mismatched_sizes=True to initialise such tensors afresh"
        )
