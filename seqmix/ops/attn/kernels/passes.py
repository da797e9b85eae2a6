"""The forward and backward passes of PaTH and of plain attention, as sequences of launches.

PaTH's tree is several times the size of the inputs. With ``recompute`` the backward builds it again, and
otherwise the forward keeps it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops import varlen
from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.attn.kernels import plain, scaling
from seqmix.ops.attn.kernels.backward import RowStats, path_bwd_dkv, path_bwd_dq
from seqmix.ops.attn.kernels.chunk_backward import path_bwd_chunk
from seqmix.ops.attn.kernels.chunk_forward import path_fwd_chunk
from seqmix.ops.attn.kernels.configs import attention_formats, loads_dp_by_descriptor
from seqmix.ops.attn.kernels.forward import LogitTerms, path_fwd
from seqmix.ops.attn.kernels.gates import Gates, first_unpruned, gate_gradient, split_gates
from seqmix.ops.attn.kernels.layout import Diagonal, Inputs, Tree, new_tree, padded_length, plan_for
from seqmix.ops.attn.kernels.preprocess import Clean, path_bwd_preprocess, path_fwd_preprocess
from seqmix.ops.attn.kernels.reflections import Reflections, path_fwd_ut_transform
from seqmix.ops.attn.kernels.tree import build_tree, leaf_gradients
from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import ROWS, LaunchConfig
from seqmix.ops.kernels.launch import (
    launch,
    pad_aligned,
    pad_strided,
    strided,
    tma_descriptor,
    tma_rows,
    tma_tokens,
    trim,
)
from seqmix.ops.kernels.tiles import LOG2_E


class Saved(NamedTuple):
    """What the forward leaves to the backward, besides its inputs."""

    lse: Tensor  # [B * HQ, padded] in base 2
    exact_out: Tensor  # the output in float32; empty outside training
    max_norm: Tensor  # see scaling.py
    reflections: Reflections  # empty in plain attention
    kept: tuple[Tree, Diagonal] | None

    def flatten(self) -> list[Any]:
        return [*self[:3], *self.reflections, *(x for part in self.kept or () for x in part if x is not None)]

    @classmethod
    def unflatten(cls, tensors: list[Tensor]) -> "Saved":
        lse, exact_out, max_norm, *rest = tensors
        kept = (Tree(*rest[4:7]), Diagonal(*rest[7:])) if rest[4:] else None
        return cls(lse, exact_out, max_norm, Reflections(*rest[:4]), kept)


def new_saved(inputs: AttentionInputs, options: AttentionOptions, training: bool) -> Saved:
    q, k, v, reflects = inputs.q, inputs.k, inputs.v, inputs.w is not None
    formats = attention_formats(configs.gpu_of(q.device), q.dtype, k.shape[-1], v.shape[-1])
    batch, length, heads, _ = k.shape
    documents = 1 if inputs.cu_seqlens is None else inputs.cu_seqlens.shape[0]
    tokens = batch * heads if reflects else 0, padded_length(length)
    keeps = training and reflects and not options.recompute
    return Saved(
        q.new_empty(batch * q.shape[2], tokens[1], dtype=torch.float32),
        q.new_empty(batch if training else 0, length, q.shape[2], formats.value_size, dtype=torch.float32),
        q.new_empty(documents, batch * heads, scaling.COLUMNS.value, dtype=torch.float32),
        Reflections(
            q.new_empty(*tokens, formats.key_size, dtype=formats.bounded),
            q.new_empty(tokens, dtype=torch.float32),
            q.new_empty(tokens, dtype=torch.float32),
            q.new_empty(*tokens, formats.chunk, dtype=formats.bounded),
        ),
        new_tree(v, plan_for(q, k, v), reflects=True, is_capped=options.softcap is not None)
        if keeps
        else None,
    )


class PathCall:
    """One call's inputs as the kernels want them, and the steps that its two passes share."""

    def __init__(self, inputs: AttentionInputs, options: AttentionOptions, *, reflects: bool) -> None:
        q, k, v, _, _, g, cu_seqlens, sinks = inputs
        self.given, self.options, self.reflects = inputs, options, reflects
        self.plan = plan = plan_for(q, k, v)
        self.first = self.seq_idx = None
        if cu_seqlens is not None:
            self.seq_idx = varlen.seq_idx(plan.sizes.padded, cu_seqlens)
        if cu_seqlens is not None or options.window is not None:
            self.first = varlen.first_visible(plan.sizes.padded, options.window, cu_seqlens, q.device)
        self.q, self.k = (pad_strided(x, plan.formats.key_size) for x in (q, k))
        self.v = pad_strided(v, plan.formats.value_size)
        self.g, self.sinks = (None if x is None else pad_aligned(x.float()) for x in (g, sinks))

    def forward(self, training: bool) -> list[Tensor]:
        """The output, ``Saved``, and for a packed row the clean q, k and v that the backward must get."""
        plan, sizes, saved = self.plan, self.plan.sizes, new_saved(self.given, self.options, training)
        scales = scaling.start_scales(saved.max_norm, None, self.seq_idx)
        w, beta = self.given.w, self.given.beta
        if w is not None and beta is not None:
            given = pad_aligned(w, plan.formats.key_size), pad_aligned(beta.float()), self.first
            arguments = *given, scales, saved.reflections, sizes.length, sizes.padded, sizes.heads
            self._by_chunk(path_fwd_ut_transform, plan.configs.ut_transform, *arguments)
        clean = Clean(*(x.new_empty(x.shape) for x in (self.q, self.k, self.v) if self.seq_idx is not None))
        measured = self._inputs(), strided(self.v), scales, clean
        self._preprocess(path_fwd_preprocess, *measured, K=plan.formats.key_size)
        if clean.q is not None and clean.k is not None and clean.v is not None:
            self.q, self.k, self.v = clean.q, clean.k, clean.v

        gates = self._gates(scales)
        tree, diagonal = saved.kept or self._new_tree()
        terms = self._build(tree, diagonal, saved.reflections, scales, gates)
        out = self.v.new_empty(*self.q.shape[:3], plan.formats.value_size)
        descriptors = self._descriptors(tree.keys, self.v, terms.gates)
        tensors = (
            tree,
            diagonal,
            terms,
            scales,
            *descriptors,
            self.sinks,
            out,
            saved.lse,
            saved.exact_out,
            int(training),
        )
        self._attend(path_fwd, plan.query_heads, plan.configs.fwd, *tensors, STAGES=plan.configs.fwd.stages)
        copies = [trim(x, like.shape) for x, like in zip(clean, self.given[:3], strict=True) if x is not None]
        return [trim(out, (*out.shape[:3], self.given.v.shape[3])), *saved.flatten(), *copies]

    def backward(self, d_out: Tensor, d_lse: Tensor | None, tensors: list[Tensor]) -> list[Tensor]:
        """The gradients of q, k and v, then in float32 those of any w, beta, g and sinks."""
        plan, sizes = self.plan, self.plan.sizes
        # A hook on saved tensors may have laid them out afresh.
        saved = Saved.unflatten([pad_aligned(x) for x in tensors])
        lse, exact_out = saved.lse, saved.exact_out
        scales = scaling.start_scales(torch.empty_like(saved.max_norm), saved.max_norm, self.seq_idx)
        d_out, delta = pad_aligned(d_out, plan.formats.value_size), torch.empty_like(lse)
        clean = None if self.seq_idx is None else torch.empty_like(d_out)
        d_lse = None if d_lse is None else pad_aligned(d_lse)
        self._preprocess(
            path_bwd_preprocess,
            strided(self.v),
            strided(d_out),
            d_lse,
            exact_out,
            self.first,
            scales,
            clean,
            delta,
        )
        d_out = d_out if clean is None else clean
        if d_lse is not None:
            scaling.make_room_for_d_lse(scales.max_norm)

        gates = self._gates(scales)
        d_gates = None if gates is None else lse.new_zeros(plan.query_heads, sizes.levels + 1, sizes.padded)
        stats = RowStats(lse, delta, d_gates)
        d_tree, d_diagonal, dv = self._tree_gradients(d_out, stats, saved, scales, gates)
        dq, dk, *of_reflections = self._leaf_gradients(saved.reflections, scales, d_tree, d_diagonal)
        gradients = [
            trim(dx, x.shape) for dx, x in zip((dq, dk, dv), self.given[:3], strict=True)
        ] + of_reflections
        if self.g is not None and gates is not None and d_gates is not None:
            gradients.append(gate_gradient(d_gates, gates, self.g, sizes))
        if self.sinks is not None:
            gradients.append(self._sink_gradient(self.sinks, stats, scales))
        return gradients

    def _sink_gradient(self, sinks: Tensor, stats: RowStats, scales: scaling.Scales) -> Tensor:
        """A sink has no value, so ``ds = -p delta``. It is NaN if a document's gradients are."""
        lse, delta = (x.view(self.plan.batch, len(sinks), -1) for x in (stats.lse, stats.delta))
        weights = torch.exp2(LOG2_E.value * sinks[:, None] - lse)
        return scales.max_norm[..., scaling.INVALID.value].sum() - (weights * delta).sum((0, 2))

    def _inputs(self) -> Inputs:
        return Inputs(strided(self.q), strided(self.k), self.first)

    def _new_tree(self) -> tuple[Tree, Diagonal]:
        return new_tree(self.v, self.plan, reflects=self.reflects, is_capped=self.options.softcap is not None)

    def _gates(self, scales: scaling.Scales) -> Gates | None:
        if self.g is None:
            return None
        plan = self.plan
        return split_gates(self.g, self.first, scales, self.options.scale, plan.sizes, plan.formats.chunk)

    def _build(
        self,
        tree: Tree,
        diagonal: Diagonal,
        reflections: Reflections,
        scales: scaling.Scales,
        gates: Gates | None,
    ) -> LogitTerms:
        """Fill ``tree`` and ``diagonal``. With the result, they are all that attention reads besides v."""
        plan, sizes = self.plan, self.plan.sizes
        inputs = self._inputs()
        arguments = scales, gates, tree, diagonal, self.options.scale, self.options.softcap, *sizes
        if self.reflects:
            self._by_chunk(path_fwd_chunk, plan.configs.fwd_chunk, inputs, reflections, *arguments)
        else:
            self._by_chunk(plain.attn_fwd_chunk, plan.configs.plain, inputs, *arguments)
        terms = self._logit_terms(scales, gates)
        if self.reflects:
            build_tree(tree, terms.first_key, plan)
        return terms

    def _logit_terms(self, scales: scaling.Scales, gates: Gates | None) -> LogitTerms:
        """Pruning reads a bound that the chunk kernel has left in ``scales``."""
        first_key = None
        if gates is not None and self.options.prune:
            first_key = first_unpruned(gates, scales, self.plan.sizes)
        elif self.first is not None:
            first_key = self.first.repeat(self.plan.query_heads, 1) if gates is None else gates.first
        return LogitTerms(first_key, None if gates is None else gates.split, self.options.softcap)

    def _tree_gradients(
        self, d_out: Tensor, stats: RowStats, saved: Saved, scales: scaling.Scales, gates: Gates | None
    ) -> tuple[Tree, Tensor, Tensor]:
        """The gradients of the tree, of the logits within chunks, and of v. A rebuilt tree ends here."""
        if saved.kept is None:
            tree, diagonal = self._new_tree()
            terms = self._build(tree, diagonal, saved.reflections, scales, gates)
        else:
            (tree, diagonal), terms = saved.kept, self._logit_terms(scales, gates)
        first_key, query_end = terms.first_key, None
        if first_key is not None:
            keys = torch.arange(first_key.shape[1], dtype=torch.int32, device=first_key.device)
            query_end = torch.searchsorted(
                first_key, keys.repeat(len(first_key), 1), right=True, out_int32=True
            )
        d_tree, d_diagonal, dv = self._attend_backward(tree, diagonal, terms, scales, query_end, d_out, stats)
        del diagonal, terms
        if self.reflects:
            d_tree = leaf_gradients(
                tree, d_tree, first_key, query_end, self.plan, is_kept=saved.kept is not None
            )
        return d_tree, d_diagonal, dv

    def _leaf_gradients(
        self, reflections: Reflections, scales: scaling.Scales, d_tree: Tree, d_diagonal: Tensor
    ) -> list[Tensor]:
        """dq and dk, and for PaTH dw and dbeta."""
        plan, inputs = self.plan, self._inputs()
        dq, dk = self.q.new_empty(self.q.shape), self.k.new_empty(self.k.shape)
        if d_tree.products is None:
            arguments = inputs, scales, d_tree, d_diagonal, dq, dk, self.options.scale, *plan.sizes
            self._by_chunk(plain.attn_bwd_chunk, plan.configs.plain, *arguments)
            return [dq, dk]
        dw, dbeta = reflections.beta.new_empty(dk.shape), reflections.beta.new_empty(dk.shape[:3])
        chunk, size = plan.formats.chunk, plan.formats.key_size
        count = d_tree.products.stride(0) // size**2
        rows = ((plan.key_heads - 1) * count + plan.chunks) * size
        by_descriptor = loads_dp_by_descriptor(configs.gpu_of(dq.device), plan.formats)
        tensors = (
            *(inputs, reflections, scales, d_tree, d_diagonal),
            *(tma_tokens(x, chunk, size) for x in (self.q, self.k)),
            *(tma_rows(x, chunk) for x in (reflections.w, reflections.inverses, *d_tree[:2])),
            tma_descriptor(d_tree.products, [rows, size], [size, 1], [size, size]) if by_descriptor else None,
            tma_rows(d_diagonal, chunk),
            *(tma_tokens(x, chunk, size) for x in (dq, dk, dw)),
            dbeta,
            count,
        )
        self._by_chunk(path_bwd_chunk, plan.configs.bwd_chunk, *tensors, self.options.scale, *plan.sizes)
        return [dq, dk, trim(dw, self.given.k.shape), dbeta]

    def _attend_backward(
        self,
        tree: Tree,
        diagonal: Diagonal,
        terms: LogitTerms,
        scales: scaling.Scales,
        query_end: Tensor | None,
        d_out: Tensor,
        stats: RowStats,
    ) -> tuple[Tree, Tensor, Tensor]:
        """``_tree_gradients`` without those of the products."""
        plan, shared = self.plan, (tree, diagonal, terms, scales, stats)
        d_queries, d_keys, d_diagonal = (
            torch.empty_like(x, dtype=plan.formats.unbounded)
            for x in (tree.queries, tree.keys, diagonal.weights)
        )
        tensors = (
            *self._descriptors(tree.keys, self.v, terms.gates),
            strided(self.v),
            d_out,
            d_queries,
            d_diagonal,
        )
        self._attend(path_bwd_dq, plan.query_heads, plan.configs.bwd_dq, *shared, *tensors)

        shifts = stats.lse if terms.gates is None else stats.lse[:, None] - terms.gates
        dv = self.v.new_empty(self.v.shape)
        tensors = (
            *self._descriptors(tree.queries, d_out, shifts, stats.delta),
            query_end,
            strided(self.v),
            d_out,
            d_keys,
            dv,
        )
        self._attend(path_bwd_dkv, plan.key_heads, plan.configs.bwd_dkv, *shared, *tensors)
        return Tree(d_queries, d_keys, None), d_diagonal, dv

    def _descriptors(self, vectors: Tensor, values: Tensor, *numbers: Tensor | None) -> list[Any]:
        """Descriptors for a chunk of the tree's ``vectors``, of ``values``, and of per-token ``numbers``."""
        chunk, (batch, length, heads, width) = self.plan.formats.chunk, values.shape
        row = strided(values).stride
        descriptors = [
            tma_rows(vectors, chunk),
            tma_descriptor(values, [batch, length, heads * width], [length * row, row, 1], [1, chunk, width]),
        ]
        padded = self.plan.sizes.padded
        return descriptors + [
            x if x is None else tma_descriptor(x, [x.numel() // padded, padded], [padded, 1], [1, chunk])
            for x in numbers
        ]

    def _preprocess(self, function: Any, *tensors: Any, **constants: Any) -> None:
        plan, (length, padded, _, heads, group) = self.plan, self.plan.sizes
        arguments, programs = (*tensors, length, padded, heads, group), plan.key_heads * padded // ROWS.tile
        launch(function, programs, ROWS, *arguments, V=plan.formats.value_size, TILE=ROWS.tile, **constants)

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
            self.options.scale,
            *plan.sizes,
            V=plan.formats.value_size,
            PRECISION=plan.formats.precision,
            **constants,
        )
