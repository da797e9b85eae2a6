"""Start values for the tensors that no checkpoint has filled, in the distributions of a new `HybridLM`."""

import math

from torch import Tensor, nn

from seqmix.models.rebuild import named_tensors


def unfilled(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and buffers that have memory, less those that transformers has marked as loaded."""
    return {
        name: tensor
        for name, tensor in named_tensors(module).items()
        if not (tensor.is_meta or getattr(tensor, "_is_hf_initialized", False))
    }


def reset(module: nn.Module, *, tied: bool) -> bool:
    """Reset `module` if it knows how and that overwrites nothing loaded, and say whether it did."""
    reset_parameters = getattr(module, "reset_parameters", None)
    if reset_parameters is None or len(unfilled(module)) < len(named_tensors(module)):
        return False
    if tied and isinstance(module, nn.Embedding):  # It is the output layer's weight too.
        nn.init.kaiming_uniform_(module.weight, a=math.sqrt(5))
    else:
        reset_parameters()
    return True
