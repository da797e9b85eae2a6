"""The forward and backward passes of the delta rule, as sequences of launches.

The forward keeps the state on chip. The backward scans forward again for each chunk's state, scans back
for its gradient, and then does every chunk at once.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor
from triton.tools.tensor_descriptor import TensorDescriptor

from seqmix.ops.kernels import settings
from seqmix.ops.kernels.delta.chunks import FACTORS, Chunks, chunk_forward
from seqmix.ops.kernels.delta.chunks_backward import chunk_backward, gather
from seqmix.ops.kernels.delta.layout import Sizes, list_chunks, new_rows, slot_count
from seqmix.ops.kernels.delta.scan import scan_backward, scan_forward
from seqmix.ops.kernels.delta.settings import delta_formats, delta_settings
from seqmix.ops.kernels.delta.split import chain, part_count
from seqmix.ops.kernels.launch import by_row, describe, launch, trim, widen


class Inputs(NamedTuple):
    """The inputs that vary along time, or their gradients."""

    q: Tensor
    k: Tensor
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


def new_saved(k: Tensor, v: Tensor, sequences: int) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Room for what the forward leaves to the backward: ``Chunks``, their spans, and the parts' summaries."""
    card = settings.card_of(k.device)
    formats = delta_formats(card, k.dtype, k.shape[-1], v.shape[-1])
    length, heads, chunk = v.shape[0] * v.shape[1], v.shape[2], formats.chunk
    slots = slot_count(length, sequences, chunk)
    parts = part_count(card, formats, length, sequences, heads)
    summary = formats.key_size, formats.value_size + formats.key_size
    return (
        k.new_empty(slots, heads, chunk, chunk, dtype=formats.bounded),
        k.new_empty(slots, heads, chunk, chunk, dtype=formats.unbounded),
        k.new_empty(slots, heads, FACTORS.value, chunk, dtype=torch.float32),
        k.new_zeros(slots, 2, dtype=torch.int32),
        k.new_empty(sequences, parts if parts > 1 else 0, heads, *summary, dtype=torch.float32),
    )


@functools.cache
def _ragged_layout(width: int, dtype: torch.dtype) -> TensorDescriptor:
    """The shape and strides of Triton's ragged descriptors, which do not depend on the number of rows."""
    return create_ragged_descriptor(torch.empty(1, width, dtype=dtype, device="cpu"), [1, 1])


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
        card = settings.card_of(q.device)
        self.formats = formats = delta_formats(card, q.dtype, k.shape[-1], v.shape[-1])
        self.settings = delta_settings(card, formats)
        batch, length, heads, _ = v.shape
        self.sizes = Sizes(batch * length, heads, heads // k.shape[2])
        self.constants = {"K": formats.key_size, "V": formats.value_size, "PRECISION": formats.precision}

        self.cu_seqlens = None if cu_seqlens is None else widen(cu_seqlens.int())
        if self.cu_seqlens is None:
            self.boundaries = torch.arange(0, batch * length + 1, length, dtype=torch.int32, device=q.device)
        else:
            self.boundaries = self.cu_seqlens
        self.sequences = self.boundaries.shape[0] - 1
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
        saved = new_saved(self.given.k, self.given.v, self.sequences)
        chunks, spans, summaries = Chunks(*saved[:3]), *saved[3:]
        q, k, v, beta, g = self.inputs
        list_chunks(self.boundaries, spans, self.sizes.length, self.formats.chunk)
        launch(
            chunk_forward,
            spans.shape[0] * self.sizes.heads,
            self.settings.chunks,
            *(q, k, beta, g, spans, chunks, self.scale, self.sizes.heads, self.sizes.shared),
            NORMALIZE=self.normalize,
            K=self.formats.key_size,
            CHUNK=self.formats.chunk,
            PRECISION=self.formats.precision,
        )
        parts = max(summaries.shape[1], 1)
        if parts > 1:
            self._scan(chunks, parts, None, final=summaries)
        out, final = new_rows(v, self.sizes.heads, self.cu_seqlens), self._new_states(parts)
        self._scan(chunks, parts, self._chain(summaries, self.initial), final=final, out=out)
        return trim(out, self.given.v), self._one_part(final, -1), *saved

    def backward(self, d_out: Tensor, d_final: Tensor | None, *saved: Tensor) -> list[Tensor]:
        """The gradients of q, k, v, beta and, if there is one, g; then that of the initial state."""
        chunks, spans, summaries = Chunks(*saved[:3]), *saved[3:]
        (q, k, v, beta, g), formats, heads = self.inputs, self.formats, self.sizes.heads
        d_out, d_final = widen(d_out, formats.value_size), self._as_state(d_final)
        dq, dk, dv = (new_rows(x, heads, self.cu_seqlens) for x in (q, k, v))
        scanned = self._new_scanned(spans.shape[0], dq, dv)
        parts = max(summaries.shape[1], 1)
        self._scan(chunks, parts, self._chain(summaries, self.initial), scanned=scanned)
        if parts > 1:
            d_final = self._chain(summaries, d_final, self._scan_back(chunks, parts, d_out, None, None))
        d_initial = self._one_part(self._scan_back(chunks, parts, d_out, d_final, scanned), 0)

        gradients = Inputs(dq, dk, dv, torch.zeros_like(beta), None if g is None else torch.zeros_like(g))
        setting = self.settings.chunks_backward
        launch(
            chunk_backward,
            spans.shape[0] * heads,
            setting,
            *(self.inputs, scanned, gradients, d_out, chunks.factors, spans, heads, self.sizes.shared),
            CHUNK=formats.chunk,
            TILE=setting.tile,
            **self.constants,
        )
        del scanned
        gradients = gradients._replace(q=self._gather(q, dq), k=self._gather(k, dk))
        pairs = zip(gradients, self.given, strict=True)
        return [*(trim(dx, x) for dx, x in pairs if dx is not None and x is not None), d_initial]

    def _as_state(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else widen(x, self.formats.key_size, self.formats.value_size)

    def _one_part(self, states: Tensor, part: int) -> Tensor:
        """Each sequence's state at one of its parts, in the caller's head sizes."""
        state = states[:, part, :, : self.given.k.shape[-1], : self.given.v.shape[-1]]
        return (
            state if state.numel() == states.numel() else state.clone(memory_format=torch.contiguous_format)
        )

    def _new_states(self, parts: int) -> Tensor:
        shape = self.sequences, parts, self.sizes.heads, self.formats.key_size, self.formats.value_size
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
        layout = _ragged_layout(x.shape[2] * x.shape[3], x.dtype)
        return describe(x, layout.shape, layout.strides, [1, 1, self.formats.chunk, columns])

    def _streams(self, chunks: Chunks, values: Tensor, tile: int) -> tuple[TensorDescriptor, ...]:
        return (
            *(self._by_token(x, self.formats.key_size) for x in (self.inputs.q, self.inputs.k)),
            self._by_token(values, tile),
            *(by_row(x, self.formats.chunk) for x in chunks[:2]),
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
        setting = self.settings.scan
        width = self.formats.value_size if final is None else final.shape[-1]
        streams = self._streams(chunks, self.inputs.v, setting.tile)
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
        self, chunks: Chunks, parts: int, d_out: Tensor, d_final: Tensor | None, scanned: Scanned | None
    ) -> Tensor:
        """The gradient of the state at each part's start."""
        setting, d_initial = self.settings.scan_backward, self._new_states(parts)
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
        return d_initial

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

    def _gather(self, x: Tensor, partial: Tensor) -> Tensor:
        if self.sizes.shared == 1 and not self.normalize:
            return partial
        dx, rows, setting = torch.empty_like(x), x.numel() // x.shape[-1], settings.ROWS
        launch(
            gather,
            triton.cdiv(rows, setting.tile),
            setting,
            *(x, partial, dx, rows, self.sizes.shared),
            NORMALIZE=self.normalize,
            K=self.formats.key_size,
            TILE=setting.tile,
        )
        return dx
