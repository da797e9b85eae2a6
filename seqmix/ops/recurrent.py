"""Running a recurrence token by token, for the ops' ``reference.py``.

The references are the specification of the other backends and share none of their algebra. They are slow, and
they read ``cu_seqlens`` on the host.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqmix.ops.backends import no_autocast, working_dtype

State = tuple[Tensor, ...]
Step = Callable[..., tuple[Tensor, State]]

# Autograd would keep every token's state, T^2 K numbers a head for PaTH. It keeps this many tokens' instead.
_REMEMBERED_STEPS = 256


def as_rows(inputs: list[Tensor], heads: int) -> list[Tensor]:
    """``[B, T, H, D]`` as row vectors ``[B, T, heads, 1, D]``, in the precision of the first input."""
    dtype = working_dtype(inputs[0].dtype)
    return [x.to(dtype).repeat_interleave(heads // x.shape[2], dim=2).unsqueeze(-2) for x in inputs]


def documents_of(length: int, cu_seqlens: Tensor | None) -> list[tuple[int, int]]:
    return [(0, length)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))


def run_recurrence(
    step: Step, inputs: list[Tensor], documents: list[tuple[int, int]], states: Sequence[State], width: int
) -> tuple[Tensor, list[State]]:
    """Step through each document from its own state. A step's output has ``width`` channels."""
    q = inputs[0]
    pieces, final = [], []
    with no_autocast(q.device):
        for (start, end), state in zip(documents, states, strict=True):
            for left in range(start, end, _REMEMBERED_STEPS):
                right = min(left + _REMEMBERED_STEPS, end)
                tokens = [x[:, left:right] for x in inputs]
                if right < end and torch.is_grad_enabled():
                    piece, state = checkpoint(_steps, step, state, *tokens, use_reentrant=False)
                else:
                    piece, state = _steps(step, state, *tokens)
                pieces.append(piece)
            final.append(state)
    padding = q.new_zeros(*q[:, documents[-1][1] :].shape[:-1], width) + zero_of(inputs)
    return torch.cat([*pieces, padding], dim=1).squeeze(-2), final


def _steps(step: Step, state: State, *tokens: Tensor) -> tuple[Tensor, State]:
    outputs = []
    for token in zip(*(x.unbind(1) for x in tokens), strict=True):
        out, state = step(state, *token)
        outputs.append(out)
    return torch.stack(outputs, dim=1), state


def zero_of(inputs: list[Tensor]) -> Tensor:
    """A sum over no tokens: exactly 0, and it gives every input a gradient even if no step ran."""
    return torch.stack([x[:, :0].sum() for x in inputs]).sum()
