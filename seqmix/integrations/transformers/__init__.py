"""seqmix in transformers. Importing this registers its models with the Auto classes, `Trainer` and peft."""

# ruff: noqa: E402
from seqmix.integrations.extras import import_transformers

import_transformers()  # first, so that a missing extra is named

from seqmix.integrations.transformers.config import SeqmixConfig
from seqmix.integrations.transformers.model import (
    SeqmixForCausalLM,
    SeqmixForSequenceClassification,
    SeqmixModel,
)
from seqmix.integrations.transformers.registration import register_everywhere
from seqmix.integrations.transformers.speedup import speed_up, undo_speed_up
from seqmix.integrations.transformers.swap import SwappedConfig, swap_mixers

register_everywhere()

__all__ = [
    "SeqmixConfig",
    "SeqmixForCausalLM",
    "SeqmixForSequenceClassification",
    "SeqmixModel",
    "SwappedConfig",
    "speed_up",
    "swap_mixers",
    "undo_speed_up",
]
