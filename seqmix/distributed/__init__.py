"""Training on several devices, on `torch.distributed`."""

from seqmix.distributed.context import context_parallel

__all__ = ["context_parallel"]
