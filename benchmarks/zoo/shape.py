"""The sizes of a run, and how its results are judged."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.layers.suite import limit
from seqmix.testing import accuracy
from seqmix.testing.accuracy import Tensors


@dataclass(frozen=True)
class Shape:
    device: str = "cuda"
    layers: int = 4
    heads: int = 16
    head_dim: int = 128
    vocab: int = 256
    """Small, so that the output layer takes no share of the time."""
    length: int = 4096
    batch: int = 4
    decode_batch: int = 16
    steps: int = 128
    """Timed decoding steps, which end at `length` tokens. PaTH folds once in 64."""
    rounds: int = 3
    """The two sides of a ratio take turns this many times, so that a drifting clock slows both."""
    intermediate_size: int | None = None

    @property
    def hidden_size(self) -> int:
        return self.heads * self.head_dim


TRIAL = Shape("cpu", layers=2, heads=2, head_dim=16, length=72, batch=2, decode_batch=2, steps=2, rounds=1)


def with_gradients(module: nn.Module, out: Tensor, upstream: Tensor, inputs: Tensors) -> Tensors:
    """`out`, with the gradients of `inputs` and of the module's parameters."""
    leaves = inputs | dict(module.named_parameters())
    gradients = torch.autograd.grad(out, list(leaves.values()), upstream, materialize_grads=True)
    return {"out": out.detach(), **{f"d{name}": dx for name, dx in zip(leaves, gradients, strict=True)}}


def last_row_only(gradient: Tensor) -> Tensor:
    """With 0 for the other rows, the weights' gradients can be compared with a float64 pass over one row."""
    return torch.cat([torch.zeros_like(gradient[:-1]), gradient[-1:]])


def judge(results: Tensors, exact: Tensors) -> tuple[float, list[str]]:
    """The output's error, and the results that are over their limits. Activations count by their last row."""
    errors = {}
    for name, x in results.items():
        sample = x if x.shape == exact[name].shape else x[-1:]
        errors[name] = accuracy.relative_error(sample, exact[name]) if x.isfinite().all() else torch.inf
    # A vector's gradient is a sum over all tokens that may cancel. The matrices beside it share its terms.
    limits = {name: accuracy.FINITE if x.ndim < 2 else limit(name) for name, x in results.items()}
    return errors["out"], [f"{name} by {error:.3g}" for name, error in errors.items() if error > limits[name]]
