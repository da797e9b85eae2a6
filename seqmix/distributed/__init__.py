"""Training on several devices, on `torch.distributed`."""

from seqmix.distributed.context import context_parallel
from seqmix.distributed.tensor import tensor_parallel

__all__ = ["context_parallel", "tensor_parallel"]
