"""Language models built from the registered layer types."""

from seqmix.models.config import HybridConfig
from seqmix.models.hybrid import HybridLM

__all__ = ["HybridConfig", "HybridLM"]
