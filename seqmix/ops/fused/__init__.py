"""The ``triton`` backend: the kernels as custom ops, with their shapes and gradients.

Importing this needs no Triton; an op imports its kernels when it first runs.
"""

from seqmix.ops.fused.delta import delta_rule
from seqmix.ops.fused.path import path_attention
from seqmix.ops.fused.softmax import attention

__all__ = ["attention", "delta_rule", "path_attention"]
