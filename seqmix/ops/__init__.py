"""Sequence mixing as functions on ``[batch, time, heads, dim]`` tensors.

Each op has a folder, read in this order:

    api.py          the public function, and the choice of backend
    arguments.py    its tensors and its options, as two named tuples, and their checks
    reference.py    the definition
    chunked.py      the torch backend, where that is not the definition itself
    op.py           the Triton backend as a custom op: shapes and autograd
    state.py        the op on a cache, if it looks along time
    kernels/        Triton; ``passes.py`` launches the forward and the backward

The delta rule is a case of linear attention, and shares its folder.
"""

from seqmix.ops.attn.api import attention, path_attention
from seqmix.ops.linear.api import delta_rule, linear_attention

__all__ = ["attention", "delta_rule", "linear_attention", "path_attention"]
