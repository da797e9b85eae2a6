"""How far results lie from the exact ones."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from seqmix.testing.accuracy.calls import call, differentiate, exact_results

# Strong decay makes a head's exact gate gradient nearly 0. It is then judged against this share of the size
# that it has under weak decay.
GATE_FLOOR = 1e-2


def measure(
    op: str, inputs: Mapping[str, Tensor], upstream: Mapping[str, Tensor] | None = None, **options: Any
) -> dict[str, float]:
    """Run ``op`` forward and backward with these keyword options, and give the error of every result."""
    results, upstream = differentiate(lambda leaves: call(op, leaves, **options), inputs, upstream)
    return errors(results, exact_results(op, inputs, upstream, **options), upstream)


def relative_error(x: Tensor, exact: Tensor, floor: float = 0.0) -> float:
    """``|x - exact| / max(|exact|, floor)``. It is infinite if either holds a NaN or an infinity."""
    if x.shape != exact.shape:
        raise ValueError(f"x must have the shape of exact, {list(exact.shape)}, got {list(x.shape)}")
    distance, size = _norm(x.double() - exact.double()), max(_norm(exact), floor)
    if distance == 0:
        return 0.0
    return distance / size if math.isfinite(distance) and size > 0 else math.inf


def errors(
    results: Mapping[str, Tensor], exact: Mapping[str, Tensor], upstream: Mapping[str, Tensor]
) -> dict[str, float]:
    """The error of each of ``results``. That of ``dg`` is the worst head's.

    A gradient that is exactly 0, as ``dq`` is where each query sees one key, has no size of its own and is
    judged against the size that gradients usually have.
    """

    def usual_size(head: int | slice) -> float:
        """``|dy| rms(y)``, summed over the results in the loss."""
        size = 0.0
        for name, dy in upstream.items():
            index = (slice(None), head) if name == "state" else (slice(None), slice(None), head)
            y = exact[name][index]
            size += _norm(dy[index]) * _norm(y) / math.sqrt(max(y.numel(), 1))
        return size

    def error(name: str, x: Tensor) -> float:
        if name == "dg":
            return max(
                relative_error(x[:, :, head], exact[name][:, :, head], GATE_FLOOR * usual_size(head))
                for head in range(x.shape[2])
            )
        vanishes = name.startswith("d") and not exact[name].any()
        return relative_error(x, exact[name], usual_size(slice(None)) if vanishes else 0.0)

    return {name: error(name, x) for name, x in results.items()}


def _norm(x: Tensor) -> float:
    return torch.linalg.vector_norm(x, dtype=torch.float64).item()
