"""PaTH as a tree of ordinary attention. Per chunk, with ``T`` from the UT transform:

    Qb = Q - lower(Q W') T W                    queries carried back to the chunk's start
    Kf = K - (T strict_lower(W K'))' W          keys carried forward to its end
    P  = I - (T W)' W                           H_first ... H_last
    logits within the chunk = Q K' - lower(Q W') T strict_lower(W K')

Neighbouring spans L and R then join pairwise. Their keys and queries meet at the midpoint, so the logits
between them are a plain ``Q_R K_L'``, and the joined span has

    Q_R <- Q_R P_L'        K_L <- K_L P_R        P <- P_L P_R

Without ``w`` and ``beta`` nothing is carried, and this is plain attention.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops import varlen
from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.attn.softmax import (
    Attended,
    Visibility,
    attend_to_past,
    average,
    capped,
    hide_keys_,
    merge,
    with_sinks,
)
from seqmix.ops.backends import no_autocast, working_dtype
from seqmix.ops.chunks import CHUNK, NEVER, from_chunks, gate_sums, to_chunks, ut_transform
from seqmix.ops.custom_op import present
from seqmix.ops.isolation import isolated
from seqmix.ops.tracing import is_readable


class Leaves(NamedTuple):
    """What each chunk's own reflections make of it."""

    logits: Tensor  # within the chunk, before the gate and the mask
    queries: Tensor
    keys: Tensor
    product: Tensor | None


class Span(NamedTuple):
    """A run of tokens that have attended to each other, with all that its neighbours need of it.

    Tensors are ``[spans, batch, key heads, group, tokens, dim]``; a group of query heads shares its keys,
    values and product, which have size 1 on that axis.
    """

    queries: Tensor  # scaled, and carried back to the span's start
    keys: Tensor  # carried forward to its end
    values: Tensor
    product: Tensor | None  # H_first ... H_last, [..., K, K]
    out: Tensor  # attention within the span
    lse: Tensor
    query_gates: Tensor | None  # g_first + ... + g_i
    key_gates: Tensor | None  # g_{j+1} + ... + g_last
    seq_idx: Tensor | None  # each token's document

    def split(self, cut: Callable[[Tensor], Sequence[Tensor]]) -> tuple["Span", "Span"]:
        """Two spans, from cutting every tensor in two."""
        parts: list[Any] = [(None, None) if x is None else cut(x) for x in self]
        return Span(*[part[0] for part in parts]), Span(*[part[1] for part in parts])


def attention(inputs: AttentionInputs, options: AttentionOptions) -> tuple[Tensor, Tensor]:
    """The output and the lse, which is empty unless asked for. Exact whatever ``prune`` says."""
    cu_seqlens, length = inputs.cu_seqlens, inputs.q.shape[1]
    # No query sees further back than the longest document. Where reading that would stall a device or break a
    # graph, the row costs as much as one document of its length.
    if cu_seqlens is not None and is_readable(cu_seqlens):
        options = options._replace(window=min(options.window or length, max(int(cu_seqlens.diff().max()), 1)))

    def attend(**tensors: Tensor) -> Tensor:
        """Any lse comes as one more channel."""
        out, lse = attend_causally(inputs._replace(**tensors), options)
        return torch.cat([out, lse], dim=-1) if options.return_lse else out.to(dtype)

    dtype, per_token = inputs.v.dtype, present(inputs._replace(sinks=None))
    out = attend() if cu_seqlens is None else isolated(attend, per_token, cu_seqlens)
    if not options.return_lse:
        return out, out.new_empty(0, dtype=working_dtype(dtype))
    return out[..., :-1].to(dtype, copy=True), out[..., -1].clone(memory_format=torch.contiguous_format)


def attend_causally(inputs: AttentionInputs, options: AttentionOptions) -> Attended:
    """The results are ``[B, T, HQ, ...]``, in the working precision."""
    q, k, v, w, beta, g, cu_seqlens, sinks = inputs
    length, key_heads, dtype = q.shape[1], k.shape[2], working_dtype(q.dtype)
    if options.window is not None and options.window >= length:
        options = options._replace(window=None)

    size, seq_idx = min(CHUNK, max(length, 1)), None
    if cu_seqlens is not None:
        seq_idx = to_chunks(varlen.seq_idx(length, cu_seqlens).view(1, -1, 1, 1), size, torch.int32)[:, None]

    def chunked(x: Tensor) -> Tensor:
        return to_chunks(x, size, dtype).unflatten(2, (key_heads, -1))

    with no_autocast(q.device):
        gates = None if g is None else chunked(g[..., None])
        queries, keys = options.scale * chunked(q), chunked(k)
        if w is None or beta is None:
            leaves = Leaves(queries @ keys.mT, queries, keys, None)
        else:
            leaves = reflect_chunks(queries, keys, chunked(w), chunked(beta[..., None]))
        chunks = chunk_spans(leaves, chunked(v), gates, seq_idx, options)
        whole = join_all(chunks, options)
    attended = Attended(*(from_chunks(x.flatten(2, 3), length, dtype) for x in (whole.out, whole.lse)))
    return attended if sinks is None else with_sinks(attended, sinks.to(dtype)[:, None])


def reflect_chunks(q: Tensor, k: Tensor, w: Tensor, beta: Tensor) -> Leaves:
    """``q`` is already scaled, and ``beta`` ends in an axis of size 1."""
    T = ut_transform(w, beta)
    query_overlap = (q @ w.mT).tril()
    key_steps = T @ (w @ k.mT).tril(-1)
    steps = T @ w
    return Leaves(
        logits=q @ k.mT - query_overlap @ key_steps,
        queries=q - query_overlap @ steps,
        keys=k - key_steps.mT @ w,
        product=torch.eye(w.shape[-1], dtype=w.dtype, device=w.device) - steps.mT @ w,
    )


def chunk_spans(
    leaves: Leaves, v: Tensor, g: Tensor | None, seq_idx: Tensor | None, options: AttentionOptions
) -> Span:
    """Each chunk as a span. ``g`` ends in an axis of size 1."""
    logits, query_gates, key_gates = capped(leaves.logits, options.softcap), None, None
    if g is not None:
        gates, query_gates, key_gates = gate_sums(g)
        logits = logits + gates
    out, lse = average(hide_keys_(logits.clone(), Visibility(options.window, seq_idx, seq_idx), 0), v)
    return Span(leaves.queries, leaves.keys, v, leaves.product, out, lse, query_gates, key_gates, seq_idx)


def join(left: Span, right: Span, options: AttentionOptions) -> Span:
    """The span of ``left`` followed by ``right``. They may differ in length."""
    out, lse = attend_across(left, right, options)
    query_gates = key_gates = None
    if left.query_gates is not None:
        assert left.key_gates is not None and right.query_gates is not None and right.key_gates is not None
        query_gates = _cat(left.query_gates, right.query_gates + left.query_gates[..., -1:, :])
        key_gates = _cat(left.key_gates + right.query_gates[..., -1:, :], right.key_gates)
    queries, keys, product = right.queries, left.keys, None
    if left.product is not None and right.product is not None:
        queries, keys, product = queries @ left.product.mT, keys @ right.product, left.product @ right.product
    return Span(
        queries=_cat(left.queries, queries),
        keys=_cat(keys, right.keys),
        values=_cat(left.values, right.values),
        product=product,
        out=_cat(left.out, out),
        lse=_cat(left.lse, lse),
        query_gates=query_gates,
        key_gates=key_gates,
        seq_idx=None if left.seq_idx is None or right.seq_idx is None else _cat(left.seq_idx, right.seq_idx),
    )


def attend_across(left: Span, right: Span, options: AttentionOptions) -> Attended:
    """The attention of the queries of ``right`` once they have also seen the keys of ``left``."""
    window = options.window
    in_reach = slice(None if window is None else -window, None)
    keys, values, key_bias, key_seq_idx = (
        x if x is None else x[..., in_reach, :]
        for x in (left.keys, left.values, left.key_gates, left.seq_idx)
    )
    assert keys is not None and values is not None
    visibility = Visibility(window, right.seq_idx, key_seq_idx)
    out, lse = attend_to_past(
        right.queries[..., :window, :], keys, values, key_bias, options.softcap, visibility
    )
    out_of_reach = right.out.shape[-2] - out.shape[-2]
    if out_of_reach > 0:
        out, lse = F.pad(out, (0, 0, 0, out_of_reach)), F.pad(lse, (0, 0, 0, out_of_reach), value=NEVER)
    if right.query_gates is not None:
        lse = lse + right.query_gates
    return merge(Attended(right.out, right.lse), Attended(out, lse))


def join_all(spans: Span, options: AttentionOptions) -> Span:
    """Join the spans along the first axis into one, a level of the tree at a time.

    The odd span out at each level joins the tail: the short last node, made of the earlier levels' odd spans.
    """
    tail = None
    while True:
        count = spans.out.shape[0]
        if count % 2 == 1:
            spans, last = spans.split(lambda x: (x[:-1], x[-1:]))
            tail = last if tail is None else join(last, tail, options)
            if count == 1:
                return tail
        spans = join(*spans.split(lambda x: x.unflatten(0, (-1, 2)).unbind(1)), options)


def _cat(left: Tensor, right: Tensor) -> Tensor:
    return torch.cat([left, right], dim=-2)
