"""Language models built from the registered layer types."""

from seqmix.models.config import HybridConfig
from seqmix.models.hybrid import HybridLM
from seqmix.models.parts import register_mlp
from seqmix.models.weight_decay import param_groups

__all__ = ["HybridConfig", "HybridLM", "param_groups", "register_mlp"]
