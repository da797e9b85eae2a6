"""Start values for the tensors that no checkpoint has filled, in the distributions of a new `HybridLM`."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from seqmix.models.block import Block
from seqmix.models.config import HybridConfig
from seqmix.models.rebuild import unwrapped


def unfilled(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that have memory, less those that transformers has marked as loaded."""
    return {
        name: tensor
        for name, tensor in _tensors(module).items()
        if not (tensor.is_meta or getattr(tensor, "_is_hf_initialized", False))
    }


def reset(module: nn.Module, *, tied: bool) -> bool:
    """Reset `module` if it knows how and that overwrites nothing loaded, and say whether it did."""
    reset_parameters = getattr(module, "reset_parameters", None)
    if reset_parameters is None or len(unfilled(module)) < len(_tensors(module)):
        return False
    if tied and isinstance(module, nn.Embedding):  # It is the output layer's weight too.
        nn.init.kaiming_uniform_(module.weight, a=math.sqrt(5))
    else:
        reset_parameters()
    return True


@torch.no_grad()
def fill_block(block: Block, config: HybridConfig, index: int) -> None:
    """Copy from a new block, which also has the values that only a constructor sets, such as buffers'."""
    with torch.device("cpu"):
        new = _tensors(Block(config, config.mixer_types[index]))
    for name, tensor in unfilled(block).items():
        if name in new and new[name].shape == tensor.shape:
            value = new[name].detach()
            if isinstance(tensor, DTensor):
                value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
            tensor.copy_(value)


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return unwrapped(dict(itertools.chain(module.named_parameters(), module.named_buffers())))
