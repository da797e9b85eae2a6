"""Making seqmix known to the Auto classes, `Trainer` and peft."""

import functools
from importlib.util import find_spec
from typing import Any

import transformers
from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from seqmix.integrations.transformers.config import SeqmixConfig
from seqmix.integrations.transformers.model import (
    SeqmixForCausalLM,
    SeqmixForSequenceClassification,
    SeqmixModel,
)
from seqmix.integrations.transformers.swap import SwappedConfig
from seqmix.layers import SequenceMixer
from seqmix.models.config import MODEL_TYPE
from seqmix.models.weight_decay import is_marked_exempt


def register_everywhere() -> None:
    transformers.AutoConfig.register(MODEL_TYPE, SeqmixConfig, exist_ok=True)
    transformers.AutoConfig.register(SwappedConfig.model_type, SwappedConfig, exist_ok=True)
    for auto_class, model_class in (
        (transformers.AutoModel, SeqmixModel),
        (transformers.AutoModelForCausalLM, SeqmixForCausalLM),
        (transformers.AutoModelForSequenceClassification, SeqmixForSequenceClassification),
    ):
        auto_class.register(SeqmixConfig, model_class, exist_ok=True)
    # Trainer shifts the labels for label smoothing only if it finds the model's name here.
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[MODEL_TYPE] = SeqmixForCausalLM.__name__
    _exempt_marked_parameters()
    if find_spec("peft"):
        from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as lora_targets

        # As for Llama. The last two make `mla`'s low-rank queries, and its values.
        lora_targets.setdefault(MODEL_TYPE, ["q_proj", "v_proj", "q_b_proj", "kv_b_proj"])


def _exempt_marked_parameters() -> None:
    """Trainer goes by a fixed list of names, and gives a model no way to add to it."""
    by_name = transformers.Trainer.get_decay_parameter_names

    @functools.wraps(by_name)
    def get_decay_parameter_names(trainer: Any, model: nn.Module) -> list[str]:
        names = by_name(trainer, model)
        if not trainer.args.weight_decay:  # The groups are then alike, and a checkpoint keeps its own.
            return names
        mixers = (module for module in model.modules() if isinstance(module, SequenceMixer))
        marked = {x for mixer in mixers for x in mixer.parameters() if is_marked_exempt(x)}
        exempt = {name for name, x in model.named_parameters(remove_duplicate=False) if x in marked}
        return [name for name in names if name not in exempt]

    transformers.Trainer.get_decay_parameter_names = get_decay_parameter_names
