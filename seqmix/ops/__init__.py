"""Sequence mixing as functions on ``[batch, time, heads, dim]`` tensors."""

from seqmix.ops.delta import delta_rule
from seqmix.ops.path import path_attention
from seqmix.ops.softmax import attention

__all__ = ["attention", "delta_rule", "path_attention"]
