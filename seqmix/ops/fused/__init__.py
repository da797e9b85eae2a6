"""The ``triton`` backend: the kernels as custom ops, with their shapes and gradients.

Importing this needs no Triton; an op imports its kernels when it first runs.
"""

from seqmix.ops.fused.delta import delta_rule
from seqmix.ops.fused.path import attention, path_attention

__all__ = ["attention", "delta_rule", "path_attention"]
