"""The forward and backward passes of the delta rule, as sequences of launches.

The forward keeps the state on chip. The backward scans forward again for each chunk's state, scans back
for its gradient, and then does every chunk at once.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from seqmix.ops.kernels import settings
from seqmix.ops.kernels.delta.chunks import FACTORS, Chunks, chunk_forward
from seqmix.ops.kernels.delta.chunks_backward import chunk_backward, gather
from seqmix.ops.kernels.delta.layout import Sizes, list_chunks, slot_count
from seqmix.ops.kernels.delta.scan import scan_backward, scan_forward
from seqmix.ops.kernels.delta.settings import delta_settings
from seqmix.ops.kernels.delta.split import chain, part_count
from seqmix.ops.kernels.launch import by_row, by_token, launch, trim, widen
from seqmix.ops.kernels.settings import Card, Formats, formats_for


class Inputs(NamedTuple):
    """The inputs that vary along time."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    g: Tensor | None


class Gradients(NamedTuple):
    """Where ``chunk_backward`` writes."""

    q: Tensor
    k: Tensor | None
    v: Tensor
    beta: Tensor
    g: Tensor | None


class Scanned(NamedTuple):
    """What the backward's two scans leave for ``chunk_backward``."""

    states: Tensor  # [slots, HV, V, K] S' at each chunk's start
    state_sizes: Tensor | None  # [slots, HV, V] the factor on each row of S', if there is a gate
    updates: Tensor  # [B, T, HV, V] U
    d_states: Tensor  # [slots, HV, V, K] dS' at each chunk's end
    solved: Tensor  # [B, T, HV, V] F


def new_saved(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, ...]:
    """Room for what the forward leaves to the backward: ``Chunks``, their spans, and the parts' summaries."""
    card = settings.card_of(k.device)
    return _new_saved(card, formats_for(card, k.dtype, k.shape[-1], v.shape[-1]), v, cu_seqlens)


def _new_saved(
    card: Card, formats: Formats, v: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    (batch, length, heads, _), chunk = v.shape, formats.chunk
    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    slots = slot_count(batch, length, cu_seqlens, chunk)
    parts = part_count(card, formats, batch * length, sequences, heads)
    summary = formats.key_size, formats.value_size + formats.key_size
    return (
        v.new_empty((slots, heads, chunk, chunk), dtype=formats.bounded),
        v.new_empty((slots, heads, chunk, chunk), dtype=formats.unbounded),
        v.new_empty((slots, heads, FACTORS.value, chunk), dtype=torch.float32),
        v.new_empty((0 if cu_seqlens is None else slots, 2), dtype=torch.int32),
        v.new_empty((sequences, parts if parts > 1 else 0, heads, *summary), dtype=torch.float32),
    )


class DeltaCall:
    """One call's inputs as the kernels want them, and the steps that its two passes share."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        beta: Tensor,
        g: Tensor | None,
        scale: float,
        initial_state: Tensor | None,
        normalize_qk: bool,
        cu_seqlens: Tensor | None,
    ) -> None:
        self.given = Inputs(q, k, v, beta, g)
        self.scale, self.normalize = scale, normalize_qk
        self.card = card = settings.card_of(q.device)
        (batch, length, heads, value_size), (_, _, key_heads, key_size) = v.shape, k.shape
        self.formats = formats = formats_for(card, q.dtype, key_size, value_size)
        self.settings = delta_settings(card, formats, q.dtype)
        self.sizes, self.state_shape = Sizes(length, heads, heads // key_heads), (key_size, value_size)
        self.constants = {"K": formats.key_size, "V": formats.value_size, "PRECISION": formats.precision}

        self.boundaries = None if cu_seqlens is None else widen(cu_seqlens.int())
        self.sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
        self.inputs = Inputs(
            widen(q, formats.key_size),
            widen(k, formats.key_size),
            widen(v, formats.value_size),
            widen(beta.float()),
            None if g is None else widen(g.float()),
        )
        self.initial = self._as_state(initial_state)

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        """The output and the final state, followed by ``new_saved``."""
        saved = _new_saved(self.card, self.formats, self.given.v, self.boundaries)
        chunks, spans, summaries = self._unpack(saved)
        q, k, v, beta, g = self.inputs
        out = torch.empty_like(v)
        if self.boundaries is not None:
            list_chunks(self.boundaries, saved[3], self.sizes.length, self.formats.chunk)
        launch(
            chunk_forward,
            chunks.factors.shape[0] * self.sizes.heads,
            self.settings.chunks,
            *(q, k, beta, g, spans, chunks, None if spans is None else out, self.scale, *self.sizes),
            NORMALIZE=self.normalize,
            CHUNK=self.formats.chunk,
            **self.constants,
        )
        parts = max(summaries.shape[1], 1)
        if parts > 1:
            self._scan(chunks, parts, None, final=summaries)
        final = self._new_states(parts)
        self._scan(chunks, parts, self._chain(summaries, self.initial), final=final, out=out)
        return trim(out, self.given.v), self._one_part(final, parts, parts - 1), *saved

    def backward(self, d_out: Tensor, d_final: Tensor | None, *saved: Tensor) -> list[Tensor]:
        """The gradients of q, k, v, beta and, of g and the initial state, those that were given."""
        # A hook on saved tensors may have laid them out afresh.
        chunks, spans, summaries = self._unpack(tuple(map(widen, saved)))
        (q, k, v, beta, g), formats, heads = self.inputs, self.formats, self.sizes.heads
        d_out, slots = widen(d_out, formats.value_size), chunks.factors.shape[0]
        dq, dv = v.new_empty((*beta.shape, formats.key_size)), torch.empty_like(v)
        scanned = self._new_scanned(slots, dq, dv)
        d_initial = self._scan_both_ways(chunks, summaries, d_out, self._as_state(d_final), scanned)

        gathers = self.sizes.shared > 1 or self.normalize
        dk, dg = None if gathers else torch.empty_like(k), None if g is None else torch.empty_like(g)
        gradients = Gradients(dq, dk, dv, torch.empty_like(beta), dg)
        setting = self.settings.chunks_backward if g is None else self.settings.gated_backward
        launch(
            chunk_backward,
            slots * heads,
            setting,
            *(self.inputs, scanned, gradients, d_out, chunks, spans, *self.sizes),
            CHUNK=formats.chunk,
            TILE=setting.tile,
            NORMALIZE=self.normalize,
            STEP=min(setting.step, formats.key_size),
            **self.constants,
        )
        if gathers:
            d_states = scanned.d_states
            del scanned, dq
            gradients = gradients._replace(q=self._gather(q, gradients.q, spans, slots, None))
            gradients = gradients._replace(k=self._gather(k, d_states, spans, slots, formats.value_size))
        pairs = zip(gradients, self.given, strict=True)
        return [*(trim(dx, x) for dx, x in pairs if dx is not None and x is not None), *d_initial]

    def _unpack(self, saved: tuple[Tensor, ...]) -> tuple[Chunks, Tensor | None, Tensor]:
        return Chunks(*saved[:3]), None if self.boundaries is None else saved[3], saved[4]

    def _scan_both_ways(
        self, chunks: Chunks, summaries: Tensor, d_out: Tensor, d_final: Tensor | None, scanned: Scanned
    ) -> list[Tensor]:
        """Fill ``scanned``, and return the gradient of the initial state if there is one."""
        parts = max(summaries.shape[1], 1)
        self._scan(chunks, parts, self._chain(summaries, self.initial), scanned=scanned)
        if parts > 1:
            offsets = self._new_states(parts)
            self._scan_back(chunks, parts, d_out, None, offsets, None)
            d_final = self._chain(summaries, d_final, offsets)
        d_initial = None if self.initial is None else self._new_states(parts)
        self._scan_back(chunks, parts, d_out, d_final, d_initial, scanned)
        return [] if d_initial is None else [self._one_part(d_initial, parts, 0)]

    def _as_state(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else widen(x, self.formats.key_size, self.formats.value_size)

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
        updates, solved = (
            x if x.shape == dv.shape and x.dtype == d_states.dtype else d_states.new_empty(dv.shape)
            for x in (dq, dv)
        )
        if self.inputs.g is None:
            return Scanned(torch.empty_like(d_states), None, updates, d_states, solved)
        states, sizes = dv.new_empty(shape, dtype=formats.bounded), self.inputs.g.new_empty(shape[:3])
        return Scanned(states, sizes, updates, d_states, solved)

    def _by_token(self, x: Tensor, columns: int) -> TensorDescriptor:
        return by_token(x, self.formats.chunk, columns)

    def _streams(
        self, chunks: Chunks, values: Tensor, tile: int, reads: bool = True
    ) -> tuple[TensorDescriptor | None, ...]:
        """What a scan loads. Descriptors cost host time, so q and the scores come only if it ``reads``."""
        key_size, chunk = self.formats.key_size, self.formats.chunk
        return (
            self._by_token(self.inputs.q, key_size) if reads else None,
            self._by_token(self.inputs.k, key_size),
            self._by_token(values, tile),
            by_row(chunks.mixing, chunk),
            by_row(chunks.scores, chunk) if reads else None,
            by_row(chunks.factors, 1),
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
        setting = self.settings.summary if out is None and scanned is None else self.settings.scan
        width = self.formats.value_size if final is None else final.shape[-1]
        streams = self._streams(chunks, self.inputs.v, setting.tile, reads=out is not None)
        results: list[Any] = [None if out is None else self._by_token(out, setting.tile), None, None, None]
        if scanned is not None:
            states, updates = (
                by_row(scanned.states, setting.tile),
                self._by_token(scanned.updates, setting.tile),
            )
            results[1:] = states, scanned.state_sizes, updates
        launch(
            scan_forward,
            self.sequences * parts * self.sizes.heads * width // setting.tile,
            setting,
            *(*streams, chunks.factors, self.boundaries, initial, final, *results, parts, *self.sizes),
            WIDTH=width,
            CHUNK=self.formats.chunk,
            TILE=setting.tile,
            STAGES=setting.stages,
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
        setting = self.settings.scan_backward
        streams, results = self._streams(chunks, d_out, setting.tile), [None, None]
        if scanned is not None:
            results = [by_row(scanned.d_states, setting.tile), self._by_token(scanned.solved, setting.tile)]
        launch(
            scan_backward,
            self.sequences * parts * self.sizes.heads * self.formats.value_size // setting.tile,
            setting,
            *(*streams, chunks.factors, self.boundaries, d_final, d_initial, *results, parts, *self.sizes),
            CHUNK=self.formats.chunk,
            TILE=setting.tile,
            STAGES=setting.stages,
            **self.constants,
        )

    def _chain(self, summaries: Tensor, state: Tensor | None, offsets: Tensor | None = None) -> Tensor | None:
        """One ``state`` for each sequence made one for each part; see ``chain``."""
        parts, setting = summaries.shape[1], self.settings.chain
        if parts == 0:
            return state
        starts = self._new_states(parts)
        launch(
            chain,
            self.sequences * self.sizes.heads * self.formats.value_size // setting.tile,
            setting,
            *(summaries, offsets, state, starts, parts, self.sizes.heads),
            BOUNDED=tl.float32 if self.formats.bounded == torch.float32 else tl.float16,
            TILE=setting.tile,
            **self.constants,
        )
        return starts

    def _gather(
        self, x: Tensor, partial: Tensor, spans: Tensor | None, slots: int, slot_rows: int | None
    ) -> Tensor:
        dx, setting = torch.empty_like(x), settings.ROWS
        launch(
            gather,
            slots * (self.formats.chunk // setting.tile) * x.shape[2],
            setting,
            *(x, partial, dx, spans, *self.sizes),
            NORMALIZE=self.normalize,
            SLOT_ROWS=slot_rows,
            K=self.formats.key_size,
            CHUNK=self.formats.chunk,
            TILE=setting.tile,
        )
        return dx
