"""seqmix in transformers. Importing this registers seqmix models with the Auto classes."""

import importlib.util

if importlib.util.find_spec("transformers") is None:
    raise ModuleNotFoundError(
        'seqmix.integrations.transformers needs the hf extra: pip install "seqmix[hf]"', name="transformers"
    )

from seqmix.integrations.transformers.speedup import speed_up, undo_speed_up

__all__ = ["speed_up", "undo_speed_up"]
