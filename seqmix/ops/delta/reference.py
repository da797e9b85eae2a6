"""The delta rule token by token, straight from its definition.

S_t = exp(g_t) (I - beta_t k_t k_t') S_{t-1} + beta_t k_t v_t',    o_t = scale * S_t' q_t
"""

import torch
from torch import Tensor

from seqmix.ops.delta.arguments import DeltaInputs, DeltaOptions
from seqmix.ops.recurrent import State, as_rows, documents_of, run_recurrence, zero_of


def delta_rule(inputs: DeltaInputs, options: DeltaOptions) -> tuple[Tensor, Tensor]:
    """Decay the state, move what it holds under the key towards the value, and read it with the query."""

    def step(before: State, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor) -> tuple[Tensor, State]:
        if options.normalize_qk:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        state = g.exp() * before[0]
        state = state + k.mT @ (beta * (v - k @ state))
        return options.scale * q @ state, (state,)

    q, k, v, beta, g, initial_state, cu_seqlens = inputs
    gate = torch.zeros_like(beta) if g is None else g
    rows = as_rows([q, k, v, beta[..., None], gate[..., None]], heads=v.shape[2])
    documents = documents_of(q.shape[1], cu_seqlens)
    if initial_state is None:
        initial_state = rows[0].new_zeros(len(documents) * len(q), v.shape[2], k.shape[3], v.shape[3])
    states = initial_state.unflatten(0, (len(documents), len(q)))
    out, final = run_recurrence(step, rows, documents, [(state,) for state in states], v.shape[3])
    return out.to(v.dtype), torch.cat([state for (state,) in final]) + zero_of(rows)
