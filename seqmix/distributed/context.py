"""Context parallelism: each rank holds a slice of the tokens, and the layers reach across the slices."""

from typing import TypeVar

import torch.distributed as dist
from torch import nn

from seqmix.distributed.all_to_all import AllToAll
from seqmix.distributed.plans import check_heads, layers_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def context_parallel(module: ModuleT, group: dist.ProcessGroup | None) -> ModuleT:
    """Spread each sequence over the ranks of `group`, in every seqmix layer of `module`, and return it.

    From then on rank `r` passes the `r`-th of equal, consecutive slices of the tokens and of
    `attention_mask`, and gets that slice of the output. `cu_seqlens` describes the whole row and is the
    same on every rank. A parameter's gradient is the sum of the ranks' gradients, so DDP or FSDP2 must
    reduce over these ranks too. The parameters and `state_dict` do not change.

    Args:
        module: A layer, a `HybridLM`, or any module that holds them. It is changed in place.
        group: A process group. Its size must divide the head counts of every layer but those that pass
            states, as the delta rule's do. None turns context parallelism off, as a cache needs.
    """
    layers = layers_of(module)
    if not isinstance(group, dist.ProcessGroup | None):
        raise TypeError(
            "group must be a process group that this rank is in, such as mesh.get_group(name), "
            f"got {type(group).__name__}"
        )
    split = None if group is None else AllToAll(group)
    for layer in layers:
        check_heads(layer, tensor_ranks=layer._shard[1], context_ranks=1 if split is None else split.ranks)
    for layer in layers:
        layer._split = split
    return module
