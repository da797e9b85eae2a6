"""seqmix layers inside transformers' own models. api.py is the place to start."""

from seqmix.integrations.transformers.swap.api import swap_mixers
from seqmix.integrations.transformers.swap.classes import SwappedConfig

__all__ = ["SwappedConfig", "swap_mixers"]
