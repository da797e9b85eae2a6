"""Language models built from the registered layer types."""

from seqmix.models.config import HybridConfig
from seqmix.models.hybrid import HybridLM
from seqmix.models.parts import register_mlp

__all__ = ["HybridConfig", "HybridLM", "register_mlp"]
