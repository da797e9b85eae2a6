"""Sequence-mixing layers: `[batch, time, hidden]` in, the same out."""

from seqmix.layers.base import SequenceMixer
from seqmix.layers.cache import Cache
from seqmix.layers.context import MixContext
from seqmix.layers.delta import DeltaNet, GatedDeltaNet
from seqmix.layers.path import PaTHAttention, PaTHFoXAttention

__all__ = [
    "Cache",
    "DeltaNet",
    "GatedDeltaNet",
    "MixContext",
    "PaTHAttention",
    "PaTHFoXAttention",
    "SequenceMixer",
]
