"""Context parallelism: each rank projects a slice of the tokens, and mixes a share of the heads."""

from typing import TypeVar

import torch.distributed as dist
from torch import nn

from seqmix.distributed.all_to_all import AllToAll
from seqmix.layers import SequenceMixer

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def context_parallel(module: ModuleT, group: dist.ProcessGroup | None) -> ModuleT:
    """Spread each sequence over the ranks of `group`, in every seqmix layer of `module`, and return it.

    From then on rank `r` passes the `r`-th of equal, consecutive slices of the tokens and of
    `attention_mask`, and gets that slice of the output. `cu_seqlens` describes the whole row and is the
    same on every rank. A parameter's gradient is the sum of the ranks' gradients, so DDP or FSDP2 must
    reduce over these ranks too. The parameters and `state_dict` do not change.

    Args:
        module: A layer, a `HybridLM`, or any module that holds them. It is changed in place.
        group: A process group whose size divides each of the layers' head counts. None turns context
            parallelism off, as a call with a cache needs.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not isinstance(group, dist.ProcessGroup | None):
        raise TypeError(
            "group must be a process group that this rank is in, such as mesh.get_group(name), "
            f"got {type(group).__name__}"
        )
    layers = [layer for layer in module.modules() if isinstance(layer, SequenceMixer)]
    if not layers:
        raise ValueError(f"module must hold a seqmix layer, and this {type(module).__name__} has none")
    split = None if group is None else AllToAll(group)
    if split is not None:
        for layer in layers:
            counts = {
                name: n for name, n in vars(layer).items() if name.endswith("_heads") and type(n) is int
            }
            split.check_heads(type(layer).__name__, counts)
    for layer in layers:
        layer._split = split
    return module
