"""Which parameters weight decay applies to."""

from typing import Any

from torch import Tensor, nn


def param_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Return an optimiser's two groups: the parameters that get `weight_decay`, and those that get none.

    Matrices and filters are decayed. Norms, biases and other vectors are not, nor is anything that a layer
    lists in `no_weight_decay`, such as Gated DeltaNet's `A_log`. Call it after sharding the model.
    """
    if not weight_decay >= 0:  # torch checks an optimiser's default, but not a group's own
        raise ValueError(f"weight_decay must be 0 or more, got {weight_decay!r}")
    decayed: list[Tensor] = []
    exempt: list[Tensor] = []
    for parameter in model.parameters():
        (exempt if parameter.ndim < 2 or is_marked_exempt(parameter) else decayed).append(parameter)
    return [{"params": decayed, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]


def is_marked_exempt(parameter: Tensor) -> bool:
    return getattr(parameter, "_no_weight_decay", False)
