"""Sequence-mixing layers, `[batch, time, hidden]` in and out, and the parts that they are written with.

Each type, or family of types, has a file of its name. A type is a `SequenceMixer` (base.py), whose `mix`
reaches the ops through a `MixContext` (context.py).
"""

from seqmix.layers.attention import ALiBiAttention, FoXAttention, NoPEAttention, RoPEAttention, SoftmaxMixer
from seqmix.layers.base import SequenceMixer
from seqmix.layers.cache import Cache
from seqmix.layers.context import MixContext
from seqmix.layers.delta import DeltaNet, DeltaProduct, GatedDeltaNet
from seqmix.layers.fire import FIREAttention
from seqmix.layers.gated_deltanet2 import GatedDeltaNet2
from seqmix.layers.gla import GatedLinearAttention
from seqmix.layers.kda import KimiDeltaAttention
from seqmix.layers.mamba2 import Mamba2
from seqmix.layers.mla import LatentAttention
from seqmix.layers.modules import ForgetProjection, RMSNorm, ShortConvolution
from seqmix.layers.past import Past
from seqmix.layers.path import PaTHAttention, PaTHFoXAttention
from seqmix.layers.randpe import RandPEAttention
from seqmix.layers.rotary import RotaryEmbedding
from seqmix.layers.stream import StreamMixer
from seqmix.layers.t5 import T5Attention
from seqmix.layers.tape import TAPEAttention
from seqmix.layers.xpos import XPosAttention

__all__ = [
    "ALiBiAttention",
    "Cache",
    "DeltaNet",
    "DeltaProduct",
    "FIREAttention",
    "FoXAttention",
    "ForgetProjection",
    "GatedDeltaNet",
    "GatedDeltaNet2",
    "GatedLinearAttention",
    "KimiDeltaAttention",
    "LatentAttention",
    "Mamba2",
    "MixContext",
    "NoPEAttention",
    "PaTHAttention",
    "PaTHFoXAttention",
    "Past",
    "RMSNorm",
    "RandPEAttention",
    "RoPEAttention",
    "RotaryEmbedding",
    "SequenceMixer",
    "ShortConvolution",
    "SoftmaxMixer",
    "StreamMixer",
    "T5Attention",
    "TAPEAttention",
    "XPosAttention",
]
