"""The delta rule's tensors. They are checked as linear attention's, whose options it shares."""

from typing import NamedTuple

from torch import Tensor

from seqmix.ops.linear.arguments import LinearInputs


class DeltaInputs(NamedTuple):
    """What the kernels for one gate a head take."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    g: Tensor | None = None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None


def with_beta(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor | None, initial_state: Tensor | None = None
) -> LinearInputs:
    if beta is None:
        raise TypeError("beta must be a tensor, got NoneType")
    return LinearInputs(q, k, v, beta, g, initial_state=initial_state)
