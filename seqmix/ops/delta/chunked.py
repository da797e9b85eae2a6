"""The delta rule a chunk at a time. With ``T`` from the UT transform on the keys, ``G`` the running
sum of ``g`` within the chunk, and ``D[i, j] = exp(g_{j+1} + ... + g_i)`` for ``i >= j``, else 0:

    U  = (T * D) (V - exp(G) * (K S))
    O  = scale * (exp(G) * (Q S) + (Q K' * D) U)
    S <- exp(G_last) S + K' (D[last, :] * U)

Only the first and last lines run chunk after chunk; the rest is done for all chunks at once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.backends import no_autocast, working_dtype
from seqmix.ops.chunks import CHUNK, exp_, from_chunks, gate_sums, to_chunks, ut_transform
from seqmix.ops.custom_op import present
from seqmix.ops.delta.arguments import DeltaInputs, DeltaOptions, sequence_count
from seqmix.ops.isolation import isolated
from seqmix.ops.varlen import ChunkLayout, chunk_layout, first_visible


def delta_rule(inputs: DeltaInputs, options: DeltaOptions) -> tuple[Tensor, Tensor]:
    """The output and the final states."""
    if inputs.cu_seqlens is not None and inputs.initial_state is None and not options.output_final_state:
        return _as_one_sequence(inputs, options, inputs.cu_seqlens), inputs.v.new_empty(0)
    q, k, v, beta, g, initial_state, cu_seqlens = inputs
    _, length, heads, value_size = v.shape
    dtype, groups = working_dtype(v.dtype), heads // k.shape[2]
    sequences = sequence_count(inputs)
    if initial_state is None:
        initial_state = v.new_zeros(sequences, heads, k.shape[3], value_size, dtype=dtype)
    # Every document leaves part of a chunk empty, so short documents get short chunks.
    size = min(CHUNK, max(length, 1) if cu_seqlens is None else length // sequences + 1)
    layout = None if cu_seqlens is None else chunk_layout(length, cu_seqlens, size)

    def chunked(x: Tensor) -> Tensor:
        return to_chunks(x if layout is None else _take(x, layout.token), size, dtype)

    def per_value_head(x: Tensor) -> Tensor:
        if options.normalize_qk:
            x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
        return x if groups == 1 else x.repeat_interleave(groups, dim=2)

    with no_autocast(v.device):
        queries, keys = options.scale * per_value_head(chunked(q)), per_value_head(chunked(k))
        gates = None if g is None else chunked(g[..., None])
        out, state = _scan(queries, keys, chunked(v), chunked(beta[..., None]), gates, initial_state, layout)
    if layout is None:
        return from_chunks(out, length, v.dtype), state
    return _take(from_chunks(out, layout.token.shape[0], v.dtype), layout.slot), state


def _as_one_sequence(inputs: DeltaInputs, options: DeltaOptions, cu_seqlens: Tensor) -> Tensor:
    """Clear the state with a gate at each document's start, so that short documents need no state each."""
    length, device = inputs.q.shape[1], inputs.q.device
    continues = (first_visible(length, None, cu_seqlens, device) < torch.arange(length, device=device))[
        :, None
    ]

    def run(g: Tensor | None = None, **tensors: Tensor) -> Tensor:
        gate = torch.where(continues, torch.zeros_like(inputs.beta) if g is None else g, -torch.inf)
        return delta_rule(DeltaInputs(**tensors, g=gate), options)[0]

    return isolated(run, present(inputs), cu_seqlens)


def _scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    g: Tensor | None,
    initial: Tensor,
    layout: ChunkLayout | None,
) -> tuple[Tensor, Tensor]:
    """The three lines above, on chunked tensors and scaled queries."""
    # With sequences and heads on one axis, each line of the loop is a single batched product.
    q, k, v, beta = (x.flatten(1, 2) for x in (q, k, v, beta))
    T, overlap = ut_transform(k, beta), (q @ k.mT).tril()
    read_keys, write_keys, kept = k, k, None
    if g is not None:
        decay, from_start, to_end = (exp_(sums) for sums in gate_sums(g.flatten(1, 2)))
        T, overlap = T * decay, overlap * decay
        q, read_keys, write_keys = from_start * q, from_start * k, to_end * k
        kept = from_start[..., -1:, :].unbind()
    fresh = None if layout is None else initial.index_select(0, layout.document).unbind()

    state, before, updates, after = initial.flatten(0, 1), [], [], []
    for c, (mix, values, read, write) in enumerate(zip(T, v, read_keys, write_keys.mT, strict=True)):
        if layout is not None and fresh is not None:
            state = fresh[0] if c == 0 else torch.where(layout.opens[c], fresh[c], state)
        before.append(state)
        updates.append(torch.bmm(mix, torch.baddbmm(values, read, state, alpha=-1)))
        state = torch.baddbmm(state if kept is None else kept[c] * state, write, updates[-1])
        after.append(state)

    out = q @ torch.stack(before) + overlap @ torch.stack(updates)
    final = state if layout is None else torch.stack(after).index_select(0, layout.last_chunk)
    return out.unflatten(1, (-1, initial.shape[1])), final.view(initial.shape)


def _take(x: Tensor, index: Tensor) -> Tensor:
    """``x[:, index]``, where an index one past the end gives zeros."""
    return F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(1, index)
