"""Sequence mixing as functions on ``[batch, time, heads, dim]`` tensors."""

from seqmix.ops.delta import delta_rule
from seqmix.ops.path import path_attention

__all__ = ["delta_rule", "path_attention"]
