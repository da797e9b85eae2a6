"""seqmix in transformers. Importing this registers seqmix models with the Auto classes."""

# ruff: noqa: E402
from seqmix.integrations.extras import import_transformers

import_transformers()  # first, so that a missing extra is named

from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from seqmix.integrations.transformers.config import SeqmixConfig
from seqmix.integrations.transformers.model import SeqmixForCausalLM
from seqmix.integrations.transformers.speedup import speed_up, undo_speed_up

AutoConfig.register(SeqmixConfig.model_type, SeqmixConfig, exist_ok=True)
AutoModelForCausalLM.register(SeqmixConfig, SeqmixForCausalLM, exist_ok=True)
# Trainer shifts the labels for label smoothing only if it finds the model's name here.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[SeqmixConfig.model_type] = SeqmixForCausalLM.__name__

__all__ = ["SeqmixConfig", "SeqmixForCausalLM", "speed_up", "undo_speed_up"]
