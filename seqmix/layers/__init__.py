"""Sequence-mixing layers: `[batch, time, hidden]` in, the same out."""

from seqmix.layers.base import MixContext, SequenceMixer
from seqmix.layers.delta import DeltaNet, GatedDeltaNet
from seqmix.layers.path import PaTHAttention, PaTHFoXAttention

__all__ = ["DeltaNet", "GatedDeltaNet", "MixContext", "PaTHAttention", "PaTHFoXAttention", "SequenceMixer"]
