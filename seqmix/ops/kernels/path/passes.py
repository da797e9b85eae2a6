"""The forward and backward passes of PaTH and of plain attention, as sequences of launches.

The backward builds the tree again rather than keep it: it is several times the size of the inputs.
"""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.bounds import first_visible
from seqmix.ops.kernels import settings
from seqmix.ops.kernels.launch import by_row, by_token, describe, trim, widen
from seqmix.ops.kernels.path import plain, ranges
from seqmix.ops.kernels.path.attention import Context, attend
from seqmix.ops.kernels.path.attention_backward import Rows, attend_dkv, attend_dq
from seqmix.ops.kernels.path.chunks import chunk_forward
from seqmix.ops.kernels.path.chunks_backward import chunk_backward
from seqmix.ops.kernels.path.gates import first_unpruned, gate_gradient, split_gates
from seqmix.ops.kernels.path.layout import Diagonal, Inputs, Tree, padded_length, plan_for
from seqmix.ops.kernels.path.reflections import Reflections, prepare_reflections
from seqmix.ops.kernels.path.settings import attention_formats
from seqmix.ops.kernels.path.tree import grow, leaf_gradients
from seqmix.ops.kernels.settings import Setting


def new_saved(
    q: Tensor, k: Tensor, v: Tensor, reflects: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Room for what the forward leaves to the backward: log totals, vector lengths, and ``Reflections``."""
    formats = attention_formats(settings.card_of(q.device), q.dtype, k.shape[-1], v.shape[-1])
    batch, length, heads, _ = k.shape
    tokens = batch * heads if reflects else 0, padded_length(length)
    return (
        q.new_empty(batch * q.shape[2], tokens[1], dtype=torch.float32),
        q.new_zeros(batch * heads, 4, dtype=torch.float32),
        q.new_empty(*tokens, formats.key_size, dtype=formats.bounded),
        q.new_empty(tokens, dtype=torch.float32),
        q.new_empty(tokens, dtype=torch.float32),
        q.new_empty(*tokens, formats.chunk, dtype=formats.bounded),
    )


class PathCall:
    """One call's inputs as the kernels want them, and the steps that its two passes share."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor | None,
        scale: float,
        window: int | None,
        cu_seqlens: Tensor | None,
        prune: bool,
        reflects: bool,
    ) -> None:
        self.given, self.plan = (q, k, v), plan_for(q, k, v)
        self.scale, self.prune, self.cu_seqlens, self.reflects = scale, prune, cu_seqlens, reflects
        self.bounded = window is not None or cu_seqlens is not None
        self.first = first_visible(self.plan.sizes.padded, window, cu_seqlens, q.device)
        self.stop = None if cu_seqlens is None else cu_seqlens[-1:].clamp(0, q.shape[1]).int()
        self.q, self.k = widen(q, self.plan.formats.key_size), widen(k, self.plan.formats.key_size)
        self.v = self._as_values(v)
        self.g = None if g is None else widen(g.float())

    def forward(
        self, w: Tensor | None, beta: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The output, followed by ``new_saved``."""
        plan, sizes, saved = self.plan, self.plan.sizes, new_saved(*self.given, self.reflects)
        log_totals, longest, reflections = saved[0], saved[1], Reflections(*saved[2:])
        if w is not None and beta is not None:
            given = widen(w, plan.formats.key_size), widen(beta.float()), self.first
            arguments = *given, reflections, sizes.length, sizes.padded, sizes.heads
            self._by_chunk(prepare_reflections, plan.settings.reflections, *arguments)
        ranges.measure(self.q, ranges.Q, longest, self.first, sizes)
        ranges.measure(self.k, ranges.K, longest, self.first, sizes)

        tree, diagonal, context = self._build(reflections, longest)
        out = self.v.new_empty(*self.q.shape[:3], plan.formats.value_size)
        tensors = *self._streams(tree.keys, self.v, context.gates), out, log_totals
        setting = plan.settings.attend
        self._attend(
            attend, plan.query_heads, setting, tree, diagonal, context, *tensors, STAGES=setting.stages
        )
        return out[..., : self.given[2].shape[-1]].contiguous(), *saved

    def backward(self, d_out: Tensor, out: Tensor, *saved: Tensor) -> list[Tensor]:
        """The gradients of q, k and v, then in float32 those of any w, beta and g."""
        plan, sizes = self.plan, self.plan.sizes
        saved = tuple(map(widen, saved))  # A hook on saved tensors may have laid them out afresh.
        log_totals, longest, reflections = saved[0], saved[1].clone(), Reflections(*saved[2:])
        d_out, out = self._as_values(d_out), widen(out, plan.formats.value_size)
        flow = None if self.g is None else self.g.new_zeros(plan.query_heads, sizes.levels + 1, sizes.padded)
        rows = Rows(log_totals, torch.empty_like(log_totals), flow)
        ranges.measure(self.v, ranges.V, longest, self.first, sizes)
        ranges.measure(d_out, ranges.D_OUT, longest, self.first, sizes, out, rows.means)
        d_tree, d_diagonal, dv = self._tree_gradients(d_out, rows, reflections, longest)

        dq, dk = torch.empty_like(self.q), torch.empty_like(self.k)
        inputs, (q, k, v) = Inputs(self.q, self.k, self.first, self.stop, longest), self.given
        if d_tree.products is not None:
            dw, dbeta = longest.new_empty(dk.shape), longest.new_empty(dk.shape[:3])
            chunk, size = plan.formats.chunk, plan.formats.key_size
            tensors = (
                *(inputs, reflections, d_tree, d_diagonal),
                *(by_token(x, chunk, size) for x in (self.q, self.k)),
                *(by_row(x, chunk) for x in (reflections.w, reflections.inverses, *d_tree[:2])),
                *(by_row(d_tree.products, size), by_row(d_diagonal, chunk)),
                *(by_token(x, chunk, size) for x in (dq, dk, dw)),
                dbeta,
            )
            self._by_chunk(chunk_backward, plan.settings.chunks_backward, *tensors, self.scale, *sizes)
            of_reflections = [dw[..., : k.shape[-1]].contiguous(), dbeta]
        else:
            arguments = inputs, d_tree, d_diagonal, dq, dk, self.scale, *sizes
            self._by_chunk(plain.plain_backward, plan.settings.plain, *arguments)
            of_reflections = []
        gradients = [trim(dq, q), trim(dk, k), trim(dv, v), *of_reflections]
        if self.g is not None and flow is not None:
            gradients.append(gate_gradient(flow, self.first, self.g, sizes))
        return gradients

    def _build(self, reflections: Reflections, longest: Tensor) -> tuple[Tree, Diagonal, Context]:
        """Everything that attention reads, values aside."""
        plan, sizes, size = self.plan, self.plan.sizes, self.plan.formats.key_size
        totals = gates = None
        if self.g is not None:
            totals, gates = split_gates(self.g, self.first, sizes, plan.formats.chunk)
        rows = plan.tree_rows if self.reflects else sizes.padded
        tree = Tree(
            reflections.w.new_empty(plan.query_heads, rows, size),
            reflections.w.new_empty(plan.key_heads, rows, size),
            reflections.w.new_empty(plan.key_heads, 2 * plan.chunks, size, size) if self.reflects else None,
        )
        diagonal = Diagonal(
            self.v.new_empty(plan.query_heads, sizes.padded, plan.formats.chunk),
            longest.new_empty(plan.query_heads, sizes.padded),
            longest.new_empty(plan.query_heads, sizes.padded),
        )
        inputs = Inputs(self.q, self.k, self.first, self.stop, longest)
        arguments = totals, tree, diagonal, self.scale, *sizes
        if self.reflects:
            self._by_chunk(chunk_forward, plan.settings.chunks, inputs, reflections, *arguments)
        else:
            self._by_chunk(plain.plain_forward, plan.settings.plain, inputs, *arguments)

        bounds = None
        if self.prune and totals is not None:
            bounds = first_unpruned(totals, self.first, longest, diagonal.peaks, self.scale)
        elif self.bounded:
            bounds = self.first.repeat(plan.query_heads, 1)
        if self.reflects:
            grow(tree, bounds, plan)
        return tree, diagonal, Context(bounds, gates, longest)

    def _tree_gradients(
        self, d_out: Tensor, rows: Rows, reflections: Reflections, longest: Tensor
    ) -> tuple[Tree, Tensor, Tensor]:
        """The gradients of the tree, of the logits within chunks, and of v. The tree lives only this long."""
        tree, diagonal, context = self._build(reflections, longest)
        bounds, stops = context.bounds, None
        if bounds is not None:
            keys = torch.arange(bounds.shape[1], dtype=torch.int32, device=bounds.device)
            stops = torch.searchsorted(bounds, keys.repeat(len(bounds), 1), right=True, out_int32=True)
        d_tree, d_diagonal, dv = self._attend_backward(tree, diagonal, context, stops, d_out, rows)
        del diagonal, context
        if self.reflects:
            d_tree = leaf_gradients(tree, d_tree, bounds, stops, self.plan)
        return d_tree, d_diagonal, dv

    def _attend_backward(
        self,
        tree: Tree,
        diagonal: Diagonal,
        context: Context,
        stops: Tensor | None,
        d_out: Tensor,
        rows: Rows,
    ) -> tuple[Tree, Tensor, Tensor]:
        """``_tree_gradients`` without those of the products."""
        plan, shared = self.plan, (tree, diagonal, context, rows)
        d_queries, d_keys, d_diagonal = (
            torch.empty_like(x, dtype=plan.formats.unbounded)
            for x in (tree.queries, tree.keys, diagonal.weights)
        )
        tensors = *self._streams(tree.keys, self.v, context.gates), self.v, d_out, d_queries, d_diagonal
        self._attend(attend_dq, plan.query_heads, plan.settings.attend_dq, *shared, *tensors)

        shifts = rows.log_totals if context.gates is None else rows.log_totals[:, None] - context.gates
        dv = torch.empty_like(self.v)
        tensors = *self._streams(tree.queries, d_out, shifts, rows.means), stops, self.v, d_out, d_keys, dv
        self._attend(attend_dkv, plan.key_heads, plan.settings.attend_dkv, *shared, *tensors)
        return Tree(d_queries, d_keys, None), d_diagonal, dv

    def _as_values(self, x: Tensor) -> Tensor:
        """Values or their gradient with the padding cleared, since descriptors load them without a mask."""
        if self.cu_seqlens is not None:
            real = torch.arange(x.shape[1], device=x.device) < self.cu_seqlens[-1]
            x = torch.where(real[:, None, None], x, 0)
        return widen(x, self.plan.formats.value_size)

    def _streams(self, vectors: Tensor, values: Tensor, *numbers: Tensor | None) -> list[Any]:
        """Descriptors for a chunk of the tree's ``vectors``, of ``values``, and of per-token ``numbers``."""
        chunk, (batch, length, heads, width) = self.plan.formats.chunk, values.shape
        row = heads * width
        streams = [
            by_row(vectors, chunk),
            describe(values, [batch, length, row], [length * row, row, 1], [1, chunk, width]),
        ]
        padded = self.plan.sizes.padded
        return streams + [
            x if x is None else describe(x, [x.numel() // padded, padded], [padded, 1], [1, chunk])
            for x in numbers
        ]

    def _by_chunk(self, function: Any, setting: Setting, *arguments: Any) -> None:
        self.plan.launch(function, self.plan.key_heads * self.plan.chunks, setting, *arguments)

    def _attend(self, function: Any, heads: int, setting: Setting, *tensors: Any, **constants: Any) -> None:
        plan = self.plan
        plan.launch(
            function,
            heads * plan.chunks,
            setting,
            *tensors,
            self.scale,
            *plan.sizes,
            V=plan.formats.value_size,
            PRECISION=plan.formats.precision,
            **constants,
        )
