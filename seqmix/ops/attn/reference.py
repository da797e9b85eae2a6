"""Attention token by token, straight from its definition. With ``H_t = I - beta_t w_t w_t'``:

    logit[i, j] = scale * k_j' H_{j+1} ... H_i q_i  +  (g_{j+1} + ... + g_i)

Plain attention has every ``H_t = I``.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.recurrent import State, as_rows, documents_of, run_recurrence


def attention(inputs: AttentionInputs, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """The output and the lse. Keep every key, and reflect them all at each token. Nothing is pruned."""

    def step(
        past: State, q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor
    ) -> tuple[Tensor, State]:
        keys, values, gates = past
        if keys.shape[-2] == options.window:
            keys, values, gates = keys[..., 1:, :], values[..., 1:, :], gates[..., 1:]
        keys = torch.cat([keys - (keys @ w.mT) * (beta * w), k], dim=-2)
        values = torch.cat([values, v], dim=-2)
        gates = F.pad(gates + g, (0, 1))
        logits = options.scale * q @ keys.mT
        if options.softcap is not None:
            logits = options.softcap * torch.tanh(logits / options.softcap)
        logits = logits + gates
        if sinks is not None:
            logits = torch.cat([logits, sinks.to(q.dtype)[:, None, None].expand(batch, -1, 1, 1)], dim=-1)
        weights = torch.softmax(logits, dim=-1)[..., : keys.shape[-2]]
        return torch.cat([weights @ values, logits.logsumexp(-1, keepdim=True)], dim=-1), (
            keys,
            values,
            gates,
        )

    q, k, v, w, beta, g, cu_seqlens, sinks = inputs
    if w is None or beta is None:
        w, beta = torch.zeros_like(k), torch.zeros_like(k[..., 0])
    gate = torch.zeros_like(q[..., 0]) if g is None else g
    rows = as_rows([q, k, v, w, beta[..., None], gate[..., None]], heads=q.shape[2])
    batch, _, heads, _, key_size = rows[0].shape
    shapes = (0, key_size), (0, v.shape[-1]), (1, 0)
    nothing = tuple(rows[0].new_zeros(batch, heads, *shape) for shape in shapes)
    documents = documents_of(q.shape[1], cu_seqlens)
    out, _ = run_recurrence(step, rows, documents, [nothing] * len(documents), v.shape[-1] + 1)
    return out[..., :-1].to(v.dtype).contiguous(), out[..., -1].contiguous()
