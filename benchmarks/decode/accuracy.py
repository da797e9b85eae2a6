"""The error that single steps pile up, beside that of one call on the whole sequence."""

import torch
from torch import Tensor

from benchmarks.decode.driving import CachedOp, Shape, replayer
from benchmarks.harness.results import Record
from seqmix.testing import accuracy

FAMILIES = ("reflect", "vocab")
JUDGED_TOKENS = 256


def drift(op: str, family: str, steps: int, head_dim: int, device: torch.device) -> dict[str, float]:
    """Both errors in bf16, against float64, over the last tokens."""
    x = accuracy.make_inputs(
        op, family, length=steps, heads=2, key_size=head_dim, dtype=torch.bfloat16, device=device
    )
    cached, out = CachedOp(op, 1, steps), torch.zeros_like(x["v"])
    token = torch.zeros(1, dtype=torch.int64, device=device)

    def step() -> Tensor:
        out.index_copy_(1, token, cached({name: tensor.index_select(1, token) for name, tensor in x.items()}))
        return token.add_(1)

    replay = replayer(step, device)
    for _ in range(steps - 2):
        replay()
    prefill = accuracy.call(op, x)["out"]
    exact = accuracy.call(op, {name: tensor.double() for name, tensor in x.items()}, backend="torch")["out"]
    last = slice(None), slice(-JUDGED_TOKENS, None)
    return {
        name: accuracy.relative_error(y[last], exact[last])
        for name, y in (("steps", out), ("prefill", prefill))
    }


def measure(op: str, family: str, shape: Shape) -> Record:
    return drift(op, family, shape.drift_steps, shape.head_dim, torch.device(shape.device))
