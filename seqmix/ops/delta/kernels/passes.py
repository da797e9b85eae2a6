"""The forward and backward passes of the delta rule, as sequences of launches.

The forward keeps the state on chip. The backward scans forward again for each chunk's state, scans back
for its gradient, and then does every chunk at once.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from seqmix.ops.delta.arguments import DeltaInputs
from seqmix.ops.delta.kernels.chunk_backward import delta_bwd_chunk, delta_bwd_gather
from seqmix.ops.delta.kernels.chunk_forward import FACTORS, Chunks, delta_fwd_chunk
from seqmix.ops.delta.kernels.configs import delta_configs
from seqmix.ops.delta.kernels.layout import Sizes, prepare_chunk_indices, slot_count
from seqmix.ops.delta.kernels.scan import delta_bwd_scan, delta_fwd_scan
from seqmix.ops.delta.kernels.split import delta_scan_chain, part_count
from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import Formats, Gpu, formats_for
from seqmix.ops.kernels.launch import launch, pad_aligned, tma_rows, tma_tokens, trim
from seqmix.ops.linear.arguments import LinearOptions, sequence_count


class Inputs(NamedTuple):
    """The inputs that vary along time."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    g: Tensor | None


class Gradients(NamedTuple):
    """Where ``delta_bwd_chunk`` writes."""

    q: Tensor
    k: Tensor | None
    v: Tensor
    beta: Tensor
    g: Tensor | None


class Scanned(NamedTuple):
    """What the backward's two scans leave for ``delta_bwd_chunk``."""

    states: Tensor  # [slots, HV, V, K] S' at each chunk's start
    state_sizes: Tensor | None  # [slots, HV, V] the factor on each row of S', if there is a gate
    u: Tensor  # [B, T, HV, V] U
    d_states: Tensor  # [slots, HV, V, K] dS' at each chunk's end
    f: Tensor  # [B, T, HV, V] F


def new_saved(inputs: DeltaInputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Room for what the backward needs: ``Chunks``, with any summaries after its factors, and their indices.

    They are held as rows, since a symbolic size that could be 0 or 1 would tie a compiled graph to its value.
    """
    k, v, gpu = inputs.k, inputs.v, configs.gpu_of(inputs.k.device)
    formats = formats_for(gpu, k.dtype, k.shape[-1], v.shape[-1])
    (slots, parts), heads, chunk = _slots_and_parts(inputs, gpu, formats), v.shape[2], formats.chunk
    summary = formats.key_size * (formats.value_size + formats.key_size) // chunk
    float_rows = heads * (slots * FACTORS.value + sequence_count(inputs) * parts * summary)
    return (
        v.new_empty((slots * heads * chunk, chunk), dtype=formats.bounded),
        v.new_empty((slots * heads * chunk, chunk), dtype=formats.unbounded),
        v.new_empty((float_rows, chunk), dtype=torch.float32),
        v.new_empty(0 if inputs.cu_seqlens is None else 2 * slots, dtype=torch.int32),
    )


def _slots_and_parts(inputs: DeltaInputs, gpu: Gpu, formats: Formats) -> tuple[int, int]:
    batch, length, heads, _ = inputs.v.shape
    slots = slot_count(batch, length, inputs.cu_seqlens, formats.chunk)
    return slots, part_count(gpu, formats, batch * length, sequence_count(inputs), heads)


class DeltaCall:
    """One call's inputs as the kernels want them, and the steps that its two passes share."""

    def __init__(self, inputs: DeltaInputs, options: LinearOptions) -> None:
        q, k, v, beta, g, initial_state, cu_seqlens = inputs
        self.given = Inputs(q, k, v, beta, g)
        self.scale, self.normalize = options.scale, options.normalize_qk
        self.output_final_state = options.output_final_state
        gpu = configs.gpu_of(q.device)
        (_, length, heads, value_size), (_, _, key_heads, key_size) = v.shape, k.shape
        formats = formats_for(gpu, q.dtype, key_size, value_size)
        if q.dtype == torch.float32 and not options.allow_tf32:
            formats = formats._replace(precision="tf32x3")
        self.formats = formats
        self.configs = delta_configs(gpu, formats, q.dtype)
        self.sizes, self.state_shape = Sizes(length, heads, heads // key_heads), (key_size, value_size)
        self.constants = {"K": formats.key_size, "V": formats.value_size, "PRECISION": formats.precision}

        self.cu_seqlens = None if cu_seqlens is None else pad_aligned(cu_seqlens.int())
        self.sequences = sequence_count(inputs)
        self.slots, self.parts = _slots_and_parts(inputs, gpu, formats)
        self.inputs = Inputs(
            pad_aligned(q, formats.key_size),
            pad_aligned(k, formats.key_size),
            pad_aligned(v, formats.value_size),
            pad_aligned(beta.float()),
            None if g is None else pad_aligned(g.float()),
        )
        self.initial = self._as_state(initial_state)

    def forward(self, *saved: Tensor) -> tuple[Tensor, Tensor]:
        """The output and the final state. ``saved``, from ``new_saved``, is filled."""
        chunks, chunk_indices, summaries = self._unpack(saved)
        q, k, v, beta, g = self.inputs
        out = torch.empty_like(v)
        if self.cu_seqlens is not None:
            prepare_chunk_indices(self.cu_seqlens, saved[3], self.sizes.length, self.formats.chunk)
        launch(
            delta_fwd_chunk,
            self.slots * self.sizes.heads,
            self.configs.fwd_chunk,
            *(
                q,
                k,
                beta,
                g,
                chunk_indices,
                chunks,
                None if chunk_indices is None else out,
                self.scale,
                *self.sizes,
            ),
            NORMALIZE=self.normalize,
            CHUNK=self.formats.chunk,
            **self.constants,
        )
        parts = max(self.parts, 1)
        if parts > 1:
            self._scan(chunks, parts, None, final=summaries)
        final = self._new_states(parts) if self.output_final_state else None
        self._scan(chunks, parts, self._chain(summaries, self.initial), final=final, out=out)
        final = beta.new_empty(0) if final is None else self._one_part(final, parts, parts - 1)
        return trim(out, self.given.v.shape), final

    def backward(self, d_out: Tensor, d_final: Tensor | None, *saved: Tensor) -> list[Tensor]:
        """The gradients of q, k, v, beta and, of g and the initial state, those that were given."""
        # A hook on saved tensors may have laid them out afresh.
        chunks, chunk_indices, summaries = self._unpack(tuple(map(pad_aligned, saved)))
        (q, k, v, beta, g), formats, heads = self.inputs, self.formats, self.sizes.heads
        d_out, slots = pad_aligned(d_out, formats.value_size), self.slots
        dq, dv = v.new_empty((*beta.shape, formats.key_size)), torch.empty_like(v)
        scanned = self._new_scanned(slots, dq, dv)
        d_initial = self._scan_both_ways(chunks, summaries, d_out, self._as_state(d_final), scanned)

        gathers = self.sizes.shared > 1 or self.normalize
        dk, dg = None if gathers else torch.empty_like(k), None if g is None else torch.empty_like(g)
        gradients = Gradients(dq, dk, dv, torch.empty_like(beta), dg)
        config = self.configs.bwd_chunk if g is None else self.configs.bwd_chunk_gated
        launch(
            delta_bwd_chunk,
            slots * heads,
            config,
            *(self.inputs, scanned, gradients, d_out, chunks, chunk_indices, *self.sizes),
            CHUNK=formats.chunk,
            TILE=config.tile,
            NORMALIZE=self.normalize,
            LOOP_TILE=min(config.loop_tile, formats.key_size),
            **self.constants,
        )
        if gathers:
            d_states = scanned.d_states
            del scanned, dq
            gradients = gradients._replace(q=self._gather(q, gradients.q, chunk_indices, slots, None))
            gradients = gradients._replace(
                k=self._gather(k, d_states, chunk_indices, slots, formats.value_size)
            )
        pairs = zip(gradients, self.given, strict=True)
        return [
            *(trim(dx, x.shape).to(x.dtype) for dx, x in pairs if dx is not None and x is not None),
            *d_initial,
        ]

    def _unpack(self, saved: tuple[Tensor, ...]) -> tuple[Chunks, Tensor | None, Tensor | None]:
        """``Chunks``, any indices, and any summaries ``[sequences * parts * HV, K, V + K]``."""
        formats, summaries = self.formats, None
        if self.parts:
            rows = saved[2][self.slots * self.sizes.heads * FACTORS.value :]
            summaries = rows.view(-1, formats.key_size, formats.value_size + formats.key_size)
        return Chunks(*saved[:3]), None if self.cu_seqlens is None else saved[3], summaries

    def _scan_both_ways(
        self,
        chunks: Chunks,
        summaries: Tensor | None,
        d_out: Tensor,
        d_final: Tensor | None,
        scanned: Scanned,
    ) -> list[Tensor]:
        """Fill ``scanned``, and return the gradient of the initial state if there is one."""
        parts = max(self.parts, 1)
        self._scan(chunks, parts, self._chain(summaries, self.initial), scanned=scanned)
        if parts > 1:
            offsets = self._new_states(parts)
            self._scan_back(chunks, parts, d_out, None, offsets, None)
            d_final = self._chain(summaries, d_final, offsets)
        d_initial = None if self.initial is None else self._new_states(parts)
        self._scan_back(chunks, parts, d_out, d_final, d_initial, scanned)
        return [] if d_initial is None else [self._one_part(d_initial, parts, 0)]

    def _as_state(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else pad_aligned(x, self.formats.key_size, self.formats.value_size)

    def _one_part(self, states: Tensor, parts: int, part: int) -> Tensor:
        """Each sequence's state at one of its parts, in the caller's head sizes."""
        key_size, value_size = self.state_shape
        if parts == 1 and states.shape[2:] == self.state_shape:
            return states
        return states[part::parts, :, :key_size, :value_size].clone(memory_format=torch.contiguous_format)

    def _new_states(self, parts: int) -> Tensor:
        shape = self.sequences * parts, self.sizes.heads, self.formats.key_size, self.formats.value_size
        return self.inputs.beta.new_empty(shape)

    def _new_scanned(self, slots: int, dq: Tensor, dv: Tensor) -> Scanned:
        """U and F borrow the room of ``dq`` and ``dv`` where they fit. Those are written last."""
        formats, shape = (
            self.formats,
            (slots, self.sizes.heads, self.formats.value_size, self.formats.key_size),
        )
        d_states = dv.new_empty(shape, dtype=formats.unbounded)
        u, f = (
            x if x.shape == dv.shape and x.dtype == d_states.dtype else d_states.new_empty(dv.shape)
            for x in (dq, dv)
        )
        if self.inputs.g is None:
            return Scanned(torch.empty_like(d_states), None, u, d_states, f)
        states, sizes = dv.new_empty(shape, dtype=formats.bounded), self.inputs.g.new_empty(shape[:3])
        return Scanned(states, sizes, u, d_states, f)

    def _tma_tokens(self, x: Tensor, columns: int) -> TensorDescriptor:
        return tma_tokens(x, self.formats.chunk, columns)

    def _descriptors(
        self, chunks: Chunks, values: Tensor, tile: int, reads: bool = True
    ) -> tuple[TensorDescriptor | None, ...]:
        """What a scan loads. Descriptors cost host time, so q and A_qk come only if it ``reads``."""
        key_size, chunk = self.formats.key_size, self.formats.chunk
        return (
            self._tma_tokens(self.inputs.q, key_size) if reads else None,
            self._tma_tokens(self.inputs.k, key_size),
            self._tma_tokens(values, tile),
            tma_rows(chunks.A_kk, chunk),
            tma_rows(chunks.A_qk, chunk) if reads else None,
            tma_rows(chunks.factors, 1),
        )

    def _scan(
        self,
        chunks: Chunks,
        parts: int,
        initial: Tensor | None,
        final: Tensor | None = None,
        out: Tensor | None = None,
        scanned: Scanned | None = None,
    ) -> None:
        config = self.configs.summary if out is None and scanned is None else self.configs.fwd_scan
        width = self.formats.value_size if final is None else final.shape[-1]
        descriptors = self._descriptors(chunks, self.inputs.v, config.tile, reads=out is not None)
        results: list[Any] = [None if out is None else self._tma_tokens(out, config.tile), None, None, None]
        if scanned is not None:
            states, u = (
                tma_rows(scanned.states, config.tile),
                self._tma_tokens(scanned.u, config.tile),
            )
            results[1:] = states, scanned.state_sizes, u
        launch(
            delta_fwd_scan,
            self.sequences * parts * self.sizes.heads * width // config.tile,
            config,
            *(*descriptors, chunks.factors, self.cu_seqlens, initial, final, *results, parts, *self.sizes),
            WIDTH=width,
            CHUNK=self.formats.chunk,
            TILE=config.tile,
            STAGES=config.stages,
            **self.constants,
        )

    def _scan_back(
        self,
        chunks: Chunks,
        parts: int,
        d_out: Tensor,
        d_final: Tensor | None,
        d_initial: Tensor | None,
        scanned: Scanned | None,
    ) -> None:
        config = self.configs.bwd_scan
        descriptors, results = self._descriptors(chunks, d_out, config.tile), [None, None]
        if scanned is not None:
            results = [tma_rows(scanned.d_states, config.tile), self._tma_tokens(scanned.f, config.tile)]
        launch(
            delta_bwd_scan,
            self.sequences * parts * self.sizes.heads * self.formats.value_size // config.tile,
            config,
            *(
                *descriptors,
                chunks.factors,
                self.cu_seqlens,
                d_final,
                d_initial,
                *results,
                parts,
                *self.sizes,
            ),
            CHUNK=self.formats.chunk,
            TILE=config.tile,
            STAGES=config.stages,
            **self.constants,
        )

    def _chain(
        self, summaries: Tensor | None, state: Tensor | None, offsets: Tensor | None = None
    ) -> Tensor | None:
        """One ``state`` for each sequence made one for each part; see ``delta_scan_chain``."""
        parts, config = self.parts, self.configs.chain
        if summaries is None:
            return state
        starts = self._new_states(parts)
        launch(
            delta_scan_chain,
            self.sequences * self.sizes.heads * self.formats.value_size // config.tile,
            config,
            *(summaries, offsets, state, starts, parts, self.sizes.heads),
            BOUNDED=tl.float32 if self.formats.bounded == torch.float32 else tl.float16,
            TILE=config.tile,
            **self.constants,
        )
        return starts

    def _gather(
        self, x: Tensor, partial: Tensor, chunk_indices: Tensor | None, slots: int, slot_rows: int | None
    ) -> Tensor:
        dx, config = (
            torch.empty_like(x),
            configs.ROWS._replace(tile=min(configs.ROWS.tile, self.formats.chunk)),
        )
        launch(
            delta_bwd_gather,
            slots * (self.formats.chunk // config.tile) * x.shape[2],
            config,
            *(x, partial, dx, chunk_indices, *self.sizes),
            NORMALIZE=self.normalize,
            SLOT_ROWS=slot_rows,
            K=self.formats.key_size,
            CHUNK=self.formats.chunk,
            TILE=config.tile,
        )
        return dx
