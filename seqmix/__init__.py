"""PaTH attention, DeltaNet and other sequence-mixing layers for PyTorch."""

from seqmix import distributed, layers, ops
from seqmix.inspection import attention_maps, plot_attention_maps
from seqmix.layers.registry import build, layer_types, register
from seqmix.models import HybridConfig, HybridLM, param_groups, register_mlp

__version__ = "0.1.0"

__all__ = [
    "HybridConfig",
    "HybridLM",
    "attention_maps",
    "build",
    "distributed",
    "layer_types",
    "layers",
    "ops",
    "param_groups",
    "plot_attention_maps",
    "register",
    "register_mlp",
]
