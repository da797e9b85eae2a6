"""The ``torch`` backend: the chunked algorithms in plain PyTorch, for any device and for float64."""

from seqmix.ops.portable.delta import delta_rule
from seqmix.ops.portable.path import attention, path_attention

__all__ = ["attention", "delta_rule", "path_attention"]
