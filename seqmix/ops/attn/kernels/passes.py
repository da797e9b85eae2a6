"""The forward and backward passes of PaTH and of plain attention, as sequences of launches.

The backward builds the tree again rather than keep it: it is several times the size of the inputs.
"""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.attn.kernels import plain, scaling
from seqmix.ops.attn.kernels.backward import RowStats, path_bwd_dkv, path_bwd_dq
from seqmix.ops.attn.kernels.chunk_backward import path_bwd_chunk
from seqmix.ops.attn.kernels.chunk_forward import path_fwd_chunk
from seqmix.ops.attn.kernels.configs import attention_formats, loads_dp_by_descriptor
from seqmix.ops.attn.kernels.forward import LogitTerms, path_fwd
from seqmix.ops.attn.kernels.gates import first_unpruned, gate_gradient, split_gates
from seqmix.ops.attn.kernels.layout import Diagonal, Inputs, Tree, padded_length, plan_for
from seqmix.ops.attn.kernels.reflections import Reflections, path_fwd_ut_transform
from seqmix.ops.attn.kernels.tree import build_tree, leaf_gradients
from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import LaunchConfig
from seqmix.ops.kernels.launch import pad_aligned, tma_descriptor, tma_rows, tma_tokens, trim
from seqmix.ops.varlen import first_visible


def new_saved(inputs: AttentionInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Room for what the forward leaves to the backward: ``lse``, ``max_norm``, and ``Reflections``."""
    q, k, v, reflects = inputs.q, inputs.k, inputs.v, inputs.w is not None
    formats = attention_formats(configs.gpu_of(q.device), q.dtype, k.shape[-1], v.shape[-1])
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

    def __init__(self, inputs: AttentionInputs, options: AttentionOptions, *, reflects: bool) -> None:
        (q, k, v, _, _, g, cu_seqlens), window = inputs, options.window
        self.given, self.plan, self.reflects = inputs, plan_for(q, k, v), reflects
        self.scale, self.prune, self.cu_seqlens = options.scale, options.prune, cu_seqlens
        self.bounded = window is not None or cu_seqlens is not None
        self.first = first_visible(self.plan.sizes.padded, window, cu_seqlens, q.device)
        self.stop = None if cu_seqlens is None else cu_seqlens[-1:].clamp(0, q.shape[1]).int()
        self.q, self.k = (
            pad_aligned(q, self.plan.formats.key_size),
            pad_aligned(k, self.plan.formats.key_size),
        )
        self.v = self._as_values(v)
        self.g = None if g is None else pad_aligned(g.float())

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The output, followed by ``new_saved``."""
        plan, sizes, saved = self.plan, self.plan.sizes, new_saved(self.given)
        w, beta = self.given.w, self.given.beta
        lse, max_norm, reflections = saved[0], saved[1], Reflections(*saved[2:])
        if w is not None and beta is not None:
            given = pad_aligned(w, plan.formats.key_size), pad_aligned(beta.float()), self.first
            arguments = *given, reflections, sizes.length, sizes.padded, sizes.heads
            self._by_chunk(path_fwd_ut_transform, plan.configs.ut_transform, *arguments)
        scaling.measure(self.q, scaling.Q, max_norm, self.first, sizes)
        scaling.measure(self.k, scaling.K, max_norm, self.first, sizes)

        tree, diagonal, terms = self._build(reflections, max_norm)
        out = self.v.new_empty(*self.q.shape[:3], plan.formats.value_size)
        tensors = *self._descriptors(tree.keys, self.v, terms.gates), out, lse
        config = plan.configs.fwd
        self._attend(
            path_fwd, plan.query_heads, config, tree, diagonal, terms, *tensors, STAGES=config.stages
        )
        return out[..., : self.given.v.shape[-1]].contiguous(), *saved

    def backward(self, d_out: Tensor, out: Tensor, *saved: Tensor) -> list[Tensor]:
        """The gradients of q, k and v, then in float32 those of any w, beta and g."""
        plan, sizes = self.plan, self.plan.sizes
        saved = tuple(map(pad_aligned, saved))  # A hook on saved tensors may have laid them out afresh.
        lse, max_norm, reflections = saved[0], saved[1].clone(), Reflections(*saved[2:])
        d_out, out = self._as_values(d_out), pad_aligned(out, plan.formats.value_size)
        d_gates = (
            None if self.g is None else self.g.new_zeros(plan.query_heads, sizes.levels + 1, sizes.padded)
        )
        stats = RowStats(lse, torch.empty_like(lse), d_gates)
        scaling.measure(self.v, scaling.V, max_norm, self.first, sizes)
        scaling.measure(d_out, scaling.D_OUT, max_norm, self.first, sizes, out, stats.delta)
        d_tree, d_diagonal, dv = self._tree_gradients(d_out, stats, reflections, max_norm)

        dq, dk = torch.empty_like(self.q), torch.empty_like(self.k)
        inputs, (q, k, v) = Inputs(self.q, self.k, self.first, self.stop, max_norm), self.given[:3]
        if d_tree.products is not None:
            dw, dbeta = max_norm.new_empty(dk.shape), max_norm.new_empty(dk.shape[:3])
            chunk, size = plan.formats.chunk, plan.formats.key_size
            by_descriptor = loads_dp_by_descriptor(configs.gpu_of(q.device), plan.formats)
            tensors = (
                *(inputs, reflections, d_tree, d_diagonal),
                *(tma_tokens(x, chunk, size) for x in (self.q, self.k)),
                *(tma_rows(x, chunk) for x in (reflections.w, reflections.inverses, *d_tree[:2])),
                tma_rows(d_tree.products, size) if by_descriptor else None,
                tma_rows(d_diagonal, chunk),
                *(tma_tokens(x, chunk, size) for x in (dq, dk, dw)),
                dbeta,
            )
            self._by_chunk(path_bwd_chunk, plan.configs.bwd_chunk, *tensors, self.scale, *sizes)
            of_reflections = [dw[..., : k.shape[-1]].contiguous(), dbeta]
        else:
            arguments = inputs, d_tree, d_diagonal, dq, dk, self.scale, *sizes
            self._by_chunk(plain.attn_bwd_chunk, plan.configs.plain, *arguments)
            of_reflections = []
        gradients = [trim(dq, q), trim(dk, k), trim(dv, v), *of_reflections]
        if self.g is not None and d_gates is not None:
            gradients.append(gate_gradient(d_gates, self.first, self.g, sizes))
        return gradients

    def _build(self, reflections: Reflections, max_norm: Tensor) -> tuple[Tree, Diagonal, LogitTerms]:
        """Everything that attention reads, values aside."""
        plan, sizes, size = self.plan, self.plan.sizes, self.plan.formats.key_size
        g_cumsum = gates = None
        if self.g is not None:
            g_cumsum, gates = split_gates(self.g, self.first, sizes, plan.formats.chunk)
        rows = plan.tree_rows if self.reflects else sizes.padded
        tree = Tree(
            reflections.w.new_empty(plan.query_heads, rows, size),
            reflections.w.new_empty(plan.key_heads, rows, size),
            reflections.w.new_empty(plan.key_heads, 2 * plan.chunks, size, size) if self.reflects else None,
        )
        diagonal = Diagonal(
            self.v.new_empty(plan.query_heads, sizes.padded, plan.formats.chunk),
            max_norm.new_empty(plan.query_heads, sizes.padded),
            max_norm.new_empty(plan.query_heads, sizes.padded),
        )
        inputs = Inputs(self.q, self.k, self.first, self.stop, max_norm)
        arguments = g_cumsum, tree, diagonal, self.scale, *sizes
        if self.reflects:
            self._by_chunk(path_fwd_chunk, plan.configs.fwd_chunk, inputs, reflections, *arguments)
        else:
            self._by_chunk(plain.attn_fwd_chunk, plan.configs.plain, inputs, *arguments)

        first_key = None
        if self.prune and g_cumsum is not None:
            first_key = first_unpruned(g_cumsum, self.first, max_norm, diagonal.row_max, self.scale)
        elif self.bounded:
            first_key = self.first.repeat(plan.query_heads, 1)
        if self.reflects:
            build_tree(tree, first_key, plan)
        return tree, diagonal, LogitTerms(first_key, gates, max_norm)

    def _tree_gradients(
        self, d_out: Tensor, stats: RowStats, reflections: Reflections, max_norm: Tensor
    ) -> tuple[Tree, Tensor, Tensor]:
        """The gradients of the tree, of the logits within chunks, and of v. The tree lives only this long."""
        tree, diagonal, terms = self._build(reflections, max_norm)
        first_key, query_end = terms.first_key, None
        if first_key is not None:
            keys = torch.arange(first_key.shape[1], dtype=torch.int32, device=first_key.device)
            query_end = torch.searchsorted(
                first_key, keys.repeat(len(first_key), 1), right=True, out_int32=True
            )
        d_tree, d_diagonal, dv = self._attend_backward(tree, diagonal, terms, query_end, d_out, stats)
        del diagonal, terms
        if self.reflects:
            d_tree = leaf_gradients(tree, d_tree, first_key, query_end, self.plan)
        return d_tree, d_diagonal, dv

    def _attend_backward(
        self,
        tree: Tree,
        diagonal: Diagonal,
        terms: LogitTerms,
        query_end: Tensor | None,
        d_out: Tensor,
        stats: RowStats,
    ) -> tuple[Tree, Tensor, Tensor]:
        """``_tree_gradients`` without those of the products."""
        plan, shared = self.plan, (tree, diagonal, terms, stats)
        d_queries, d_keys, d_diagonal = (
            torch.empty_like(x, dtype=plan.formats.unbounded)
            for x in (tree.queries, tree.keys, diagonal.weights)
        )
        tensors = *self._descriptors(tree.keys, self.v, terms.gates), self.v, d_out, d_queries, d_diagonal
        self._attend(path_bwd_dq, plan.query_heads, plan.configs.bwd_dq, *shared, *tensors)

        shifts = stats.lse if terms.gates is None else stats.lse[:, None] - terms.gates
        dv = torch.empty_like(self.v)
        tensors = (
            *self._descriptors(tree.queries, d_out, shifts, stats.delta),
            query_end,
            self.v,
            d_out,
            d_keys,
            dv,
        )
        self._attend(path_bwd_dkv, plan.key_heads, plan.configs.bwd_dkv, *shared, *tensors)
        return Tree(d_queries, d_keys, None), d_diagonal, dv

    def _as_values(self, x: Tensor) -> Tensor:
        """Values or their gradient with the padding cleared, since descriptors load them without a mask."""
        if self.cu_seqlens is not None:
            real = torch.arange(x.shape[1], device=x.device) < self.cu_seqlens[-1]
            x = torch.where(real[:, None, None], x, 0)
        return pad_aligned(x, self.plan.formats.value_size)

    def _descriptors(self, vectors: Tensor, values: Tensor, *numbers: Tensor | None) -> list[Any]:
        """Descriptors for a chunk of the tree's ``vectors``, of ``values``, and of per-token ``numbers``."""
        chunk, (batch, length, heads, width) = self.plan.formats.chunk, values.shape
        row = heads * width
        descriptors = [
            tma_rows(vectors, chunk),
            tma_descriptor(values, [batch, length, row], [length * row, row, 1], [1, chunk, width]),
        ]
        padded = self.plan.sizes.padded
        return descriptors + [
            x if x is None else tma_descriptor(x, [x.numel() // padded, padded], [padded, 1], [1, chunk])
            for x in numbers
        ]

    def _by_chunk(self, function: Any, config: LaunchConfig, *arguments: Any) -> None:
        self.plan.launch(function, self.plan.key_heads * self.plan.chunks, config, *arguments)

    def _attend(
        self, function: Any, heads: int, config: LaunchConfig, *tensors: Any, **constants: Any
    ) -> None:
        plan = self.plan
        plan.launch(
            function,
            heads * plan.chunks,
            config,
            *tensors,
            self.scale,
            *plan.sizes,
            V=plan.formats.value_size,
            PRECISION=plan.formats.precision,
            **constants,
        )
