"""The ``torch`` backend: the chunked algorithms in plain PyTorch, for any device and for float64."""

from seqmix.ops.portable.delta import delta_rule
from seqmix.ops.portable.path import path_attention

__all__ = ["delta_rule", "path_attention"]
