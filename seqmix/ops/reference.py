"""The ops token by token, straight from their definitions. With ``H_t = I - beta_t w_t w_t'``:

    PaTH:   logit[i, j] = scale * k_j' H_{j+1} ... H_i q_i  +  (g_{j+1} + ... + g_i)
    plain attention is PaTH with every H_t = I
    delta:  S_t = exp(g_t) H_t S_{t-1} + beta_t k_t v_t',    o_t = scale * S_t' q_t,    where w = k

This is the specification of the other backends and shares none of their algebra. It is slow, and it reads
``cu_seqlens`` on the host.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqmix.ops.backends import no_autocast, working_dtype

Memory = tuple[Tensor, ...]
Step = Callable[..., tuple[Tensor, Memory]]

# Autograd would keep every token's memory, T^2 K numbers a head for PaTH. It keeps this many tokens' instead.
_REMEMBERED_STEPS = 256


def path_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float,
    window: int | None,
    cu_seqlens: Tensor | None,
    prune: bool,
) -> Tensor:
    """Keep every key, and reflect them all at each token. Nothing is pruned."""

    def step(
        memory: Memory, q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor
    ) -> tuple[Tensor, Memory]:
        keys, values, gates = memory
        if window is not None and keys.shape[-2] == window:
            keys, values, gates = keys[..., 1:, :], values[..., 1:, :], gates[..., 1:]
        keys = torch.cat([keys - (keys @ w.mT) * (beta * w), k], dim=-2)
        values = torch.cat([values, v], dim=-2)
        gates = F.pad(gates + g, (0, 1))
        weights = torch.softmax(scale * q @ keys.mT + gates, dim=-1)
        return weights @ values, (keys, values, gates)

    gate = torch.zeros_like(q[..., 0]) if g is None else g
    inputs = _as_rows([q, k, v, w, beta[..., None], gate[..., None]], heads=q.shape[2])
    batch, _, heads, _, key_size = inputs[0].shape
    shapes = (0, key_size), (0, v.shape[-1]), (1, 0)
    nothing = tuple(inputs[0].new_zeros(batch, heads, *shape) for shape in shapes)
    documents = _documents(q.shape[1], cu_seqlens)
    out, _ = _run(step, inputs, documents, [nothing] * len(documents))
    return out.to(v.dtype)


def attention(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    """PaTH with reflections of no strength."""
    return path_attention(q, k, v, torch.zeros_like(k), torch.zeros_like(k[..., 0]), *rest)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor | None,
    scale: float,
    initial_state: Tensor | None,
    normalize_qk: bool,
    cu_seqlens: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Decay the state, move what it holds under the key towards the value, and read it with the query."""

    def step(
        memory: Memory, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
    ) -> tuple[Tensor, Memory]:
        if normalize_qk:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        state = g.exp() * memory[0]
        state = state + k.mT @ (beta * (v - k @ state))
        return scale * q @ state, (state,)

    gate = torch.zeros_like(beta) if g is None else g
    inputs = _as_rows([q, k, v, beta[..., None], gate[..., None]], heads=v.shape[2])
    documents = _documents(q.shape[1], cu_seqlens)
    if initial_state is None:
        initial_state = inputs[0].new_zeros(len(documents) * len(q), v.shape[2], k.shape[3], v.shape[3])
    states = initial_state.unflatten(0, (len(documents), len(q)))
    out, memories = _run(step, inputs, documents, [(state,) for state in states])
    return out.to(v.dtype), torch.cat([state for (state,) in memories]) + _zero_of(inputs)


def _as_rows(inputs: list[Tensor], heads: int) -> list[Tensor]:
    """``[B, T, H, D]`` as row vectors ``[B, T, heads, 1, D]``, in the precision of the first input."""
    dtype = working_dtype(inputs[0].dtype)
    return [x.to(dtype).repeat_interleave(heads // x.shape[2], dim=2).unsqueeze(-2) for x in inputs]


def _documents(length: int, cu_seqlens: Tensor | None) -> list[tuple[int, int]]:
    return [(0, length)] if cu_seqlens is None else list(pairwise(cu_seqlens.tolist()))


def _run(
    step: Step, inputs: list[Tensor], documents: list[tuple[int, int]], memories: Sequence[Memory]
) -> tuple[Tensor, list[Memory]]:
    """Step through each document from its own memory. ``inputs`` start with q, k and v."""
    v = inputs[2]
    pieces, final = [], []
    with no_autocast(v.device):
        for (start, end), memory in zip(documents, memories, strict=True):
            for left in range(start, end, _REMEMBERED_STEPS):
                right = min(left + _REMEMBERED_STEPS, end)
                tokens = [x[:, left:right] for x in inputs]
                if right < end and torch.is_grad_enabled():
                    piece, memory = checkpoint(_steps, step, memory, *tokens, use_reentrant=False)
                else:
                    piece, memory = _steps(step, memory, *tokens)
                pieces.append(piece)
            final.append(memory)
    padding = torch.zeros_like(v[:, documents[-1][1] :]) + _zero_of(inputs)
    return torch.cat([*pieces, padding], dim=1).squeeze(-2), final


def _steps(step: Step, memory: Memory, *tokens: Tensor) -> tuple[Tensor, Memory]:
    outputs = []
    for token in zip(*(x.unbind(1) for x in tokens), strict=True):
        out, memory = step(memory, *token)
        outputs.append(out)
    return torch.stack(outputs, dim=1), memory


def _zero_of(inputs: list[Tensor]) -> Tensor:
    """A sum over no tokens: exactly 0, and it gives every input a gradient even if no step ran."""
    return torch.stack([x[:, :0].sum() for x in inputs]).sum()
