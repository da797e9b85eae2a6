"""Sequence-mixing layers: `[batch, time, hidden]` in, the same out."""

from seqmix.layers.alibi import ALiBiAttention
from seqmix.layers.base import SequenceMixer
from seqmix.layers.cache import Cache
from seqmix.layers.context import MixContext
from seqmix.layers.delta import DeltaNet, GatedDeltaNet
from seqmix.layers.delta_product import DeltaProduct
from seqmix.layers.fox import FoXAttention
from seqmix.layers.nope import NoPEAttention
from seqmix.layers.path import PaTHAttention, PaTHFoXAttention
from seqmix.layers.rope import RoPEAttention
from seqmix.layers.stream import StreamMixer
from seqmix.layers.tape import TAPEAttention

__all__ = [
    "ALiBiAttention",
    "Cache",
    "DeltaNet",
    "DeltaProduct",
    "FoXAttention",
    "GatedDeltaNet",
    "MixContext",
    "NoPEAttention",
    "PaTHAttention",
    "PaTHFoXAttention",
    "RoPEAttention",
    "SequenceMixer",
    "StreamMixer",
    "TAPEAttention",
]
