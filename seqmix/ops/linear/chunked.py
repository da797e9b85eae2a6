"""Linear attention and the delta rule, a chunk at a time.

With ``G`` the running sum of ``g`` within the chunk, ``E`` for ``erase``, and ``pairs(A)[i, j]`` the sum over
the channels of ``A_i K_j exp(G_i - G_j)`` for ``i >= j``, else 0:

    U  = (I + strict_lower(pairs(E)))^-1 (V - (E * exp(G)) S)
    O  = scale * ((Q * exp(G)) S + pairs(Q) U)
    S <- diag(exp(G_last)) S + (K * exp(G_last - G))' U

Only the first and last lines run chunk after chunk; the rest is done for all chunks at once. With no erase
term ``U = V``. With one gate for a head, the decay is a factor on ``A K'``, and on the delta rule's solve.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.backends import no_autocast, working_dtype
from seqmix.ops.chunks import CHUNK, NEVER, exp_, from_chunks, gate_sums, to_chunks, ut_transform
from seqmix.ops.custom_op import present
from seqmix.ops.isolation import isolated
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, gates_channels, sequence_count
from seqmix.ops.varlen import ChunkLayout, chunk_layout, first_visible


def linear_attention(inputs: LinearInputs, options: LinearOptions) -> tuple[Tensor, Tensor]:
    """The output and the final states."""
    if inputs.cu_seqlens is not None and inputs.initial_state is None and not options.output_final_state:
        return _as_one_sequence(inputs, options, inputs.cu_seqlens), inputs.v.new_empty(0)
    q, k, v, beta, g, erase, initial_state, cu_seqlens = inputs
    _, length, heads, value_size = v.shape
    dtype, groups = working_dtype(v.dtype), heads // k.shape[2]
    sequences = sequence_count(inputs)
    if initial_state is None:
        initial_state = v.new_zeros(sequences, heads, k.shape[3], value_size, dtype=dtype)
    # Every document leaves part of a chunk empty, so short documents get short chunks.
    size = min(CHUNK, max(length, 1) if cu_seqlens is None else length // sequences + 1)
    if gates_channels(inputs):
        size = 1 << (size - 1).bit_length()
    layout = None if cu_seqlens is None else chunk_layout(length, cu_seqlens, size)

    def chunked(x: Tensor) -> Tensor:
        """With sequences and heads on one axis, each line of the scan is a single batched product."""
        x = x if x.ndim == 4 else x[..., None]
        return to_chunks(x if layout is None else _take(x, layout.token), size, dtype).flatten(1, 2)

    def per_value_head(x: Tensor) -> Tensor:
        if options.normalize_qk:
            x = x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6)
        return x if groups == 1 else x.repeat_interleave(groups, dim=1)

    with no_autocast(v.device):
        queries, keys = options.scale * per_value_head(chunked(q)), per_value_head(chunked(k))
        beta, g, erase = (None if x is None else chunked(x) for x in (beta, g, erase))
        out, state = _scan(LinearInputs(queries, keys, chunked(v), beta, g, erase), initial_state, layout)
    if layout is None:
        return from_chunks(out, length, v.dtype), state
    return _take(from_chunks(out, layout.token.shape[0], v.dtype), layout.slot), state


def _as_one_sequence(inputs: LinearInputs, options: LinearOptions, cu_seqlens: Tensor) -> Tensor:
    """Clear the state with a gate at each document's start, so that short documents need no state each."""
    length, device = inputs.q.shape[1], inputs.q.device
    continues = first_visible(length, None, cu_seqlens, device) < torch.arange(length, device=device)

    def run(g: Tensor | None = None, **tensors: Tensor) -> Tensor:
        g = inputs.v.new_zeros(inputs.v.shape[:3]) if g is None else g
        gate = torch.where(continues.view(-1, *[1] * (g.ndim - 2)), g, -torch.inf)
        return linear_attention(LinearInputs(**tensors, g=gate), options)[0]

    return isolated(run, present(inputs), cu_seqlens)


def _scan(chunks: LinearInputs, initial: Tensor, layout: ChunkLayout | None) -> tuple[Tensor, Tensor]:
    """The three lines above, on chunked tensors and scaled queries."""
    q, k, v, beta, g, erase = chunks[:6]
    overlap, solve, from_start, to_end = _within_chunks(q, k, beta, g, erase)
    read_keys, write_keys, kept = k if erase is None else erase, k, None
    if from_start is not None and to_end is not None:
        q, write_keys, kept = from_start * q, to_end * k, from_start[..., -1:, :].mT.unbind()
        read_keys = read_keys if solve is None else from_start * read_keys
    fresh = None if layout is None else initial.index_select(0, layout.document).unbind()
    recalls = None if solve is None else list(zip(solve, read_keys, strict=True))

    state, before, updates, after = initial.flatten(0, 1), [], [], []
    for c, (update, write) in enumerate(zip(v, write_keys.mT, strict=True)):
        if layout is not None and fresh is not None:
            state = fresh[0] if c == 0 else torch.where(layout.opens[c], fresh[c], state)
        before.append(state)
        if recalls is not None:
            mix, read = recalls[c]
            update = torch.bmm(mix, torch.baddbmm(update, read, state, alpha=-1))
            updates.append(update)
        state = torch.baddbmm(state if kept is None else kept[c] * state, write, update)
        after.append(state)

    out = q @ torch.stack(before) + overlap @ (v if recalls is None else torch.stack(updates))
    final = state if layout is None else torch.stack(after).index_select(0, layout.last_chunk)
    return out.unflatten(1, (-1, initial.shape[1])), final.view(initial.shape)


def _within_chunks(
    q: Tensor, k: Tensor, beta: Tensor | None, g: Tensor | None, erase: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """``pairs(Q)``, the solve as a matrix with any ``beta`` in it, ``exp(G)`` and ``exp(G_last - G)``."""
    solve = from_start = to_end = None
    if g is not None and g.shape[-1] > 1:
        erase = erase if beta is None else beta * k
        pairs, from_start, to_end = _channel_pairs([q] if erase is None else [q, erase], k, g)
    else:
        pairs = [(q @ k.mT).tril()] + ([] if erase is None else [erase @ k.mT])
        solve = None if beta is None else ut_transform(k, beta)
        if g is not None:
            decay, from_start, to_end = (exp_(sums) for sums in gate_sums(g))
            pairs, solve = [x * decay for x in pairs], None if solve is None else solve * decay
    if erase is not None:
        strengths = torch.diag_embed(torch.ones_like(k[..., 0]) if beta is None else beta[..., 0])
        solve = torch.linalg.solve_triangular(pairs[1], strengths, upper=False, unitriangular=True)
    return pairs[0], solve, from_start, to_end


def _channel_pairs(readers: list[Tensor], k: Tensor, g: Tensor) -> tuple[Sequence[Tensor], Tensor, Tensor]:
    """``pairs`` of each of ``readers``, ``exp(G)`` and ``exp(G_last - G)``, with a gate for each channel.

    Blocks double. The corner of a block is a product once each decay is split at the block's middle, where
    both factors are at most 1 for any gate. Each sum adds up only the gates that it spans.
    """
    rows, from_start, to_end = torch.stack(readers), g.clamp(min=NEVER), torch.zeros_like(g)
    blocks = (rows * k).sum(-1)[..., None, None]
    while (size := blocks.shape[-1]) < k.shape[-2]:
        (_, late_rows), (early_keys, _), (early_from, late_from), (early_to, late_to) = (
            x.unflatten(-2, (-1, 2, size)).unbind(-3) for x in (rows, k, from_start, to_end)
        )
        corner = (late_rows * exp_(late_from.clone())) @ (early_keys * exp_(early_to.clone())).mT
        early, late = blocks.unflatten(-3, (-1, 2)).unbind(-3)
        blocks = torch.cat([F.pad(early, (0, size)), torch.cat([corner, late], -1)], -2)
        from_start = torch.cat([early_from, late_from + early_from[..., -1:, :]], -2).flatten(-3, -2)
        to_end = torch.cat([early_to + late_from[..., -1:, :], late_to], -2).flatten(-3, -2)
    return blocks.squeeze(-3).unbind(), exp_(from_start.clone()), exp_(to_end.clone())


def _take(x: Tensor, index: Tensor) -> Tensor:
    """``x[:, index]``, where an index one past the end gives zeros."""
    return F.pad(x, (0, 0, 0, 0, 0, 1)).index_select(1, index)
