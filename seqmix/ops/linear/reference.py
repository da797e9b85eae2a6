"""Linear attention and the delta rule token by token, straight from their definitions.

With ``D = diag(exp(g_t))`` over the key channels:

    S <- D S + k (v - (D S)' erase)'        or        S <- D S + beta k (v - (D S)' k)'
    o  = scale * S' q
"""

import torch
from torch import Tensor

from seqmix.ops.linear.arguments import LinearInputs, LinearOptions
from seqmix.ops.recurrent import State, as_rows, documents_of, run_recurrence, zero_of


def linear_attention(inputs: LinearInputs, options: LinearOptions) -> tuple[Tensor, Tensor]:
    """Decay the state, write the value less what it recalls under the key, and read it with the query."""
    q, k, v, beta, g, erase, initial_state, cu_seqlens = inputs

    def step(before: State, q: Tensor, k: Tensor, v: Tensor, g: Tensor, e: Tensor) -> tuple[Tensor, State]:
        if options.normalize_qk:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        state = g.mT.exp() * before[0]
        if beta is not None:
            v = e * (v - k @ state)
        elif erase is not None:
            v = v - e @ state
        state = state + k.mT @ v
        return options.scale * q @ state, (state,)

    zeros = v.new_zeros(v.shape[:3])
    optional = (zeros if x is None else x for x in (g, erase if beta is None else beta))
    rows = as_rows([q, k, v, *(x if x.ndim == 4 else x[..., None] for x in optional)], heads=v.shape[2])
    documents = documents_of(q.shape[1], cu_seqlens)
    if initial_state is None:
        initial_state = rows[0].new_zeros(len(documents) * len(q), v.shape[2], k.shape[3], v.shape[3])
    states = initial_state.unflatten(0, (len(documents), len(q)))
    out, final = run_recurrence(step, rows, documents, [(state,) for state in states], v.shape[3])
    return out.to(v.dtype), torch.cat([state for (state,) in final]) + zero_of(rows)
