"""The forward and backward passes of linear attention and the delta rule, as sequences of launches.

The forward prepares every chunk at once, and then scans with the state on chip. The backward scans forward
again for each chunk's state, scans back for its gradient, and then does every chunk at once. A gate for each
channel has chunk kernels of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import Formats, Gpu
from seqmix.ops.kernels.launch import launch, pad_aligned, trim
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, gates_channels, sequence_count
from seqmix.ops.linear.kernels.channel_backward import linear_bwd_chunk
from seqmix.ops.linear.kernels.channel_forward import linear_fwd_chunk
from seqmix.ops.linear.kernels.chunk_backward import delta_bwd_chunk, delta_bwd_gather
from seqmix.ops.linear.kernels.chunk_forward import FACTORS, Chunks, delta_fwd_chunk
from seqmix.ops.linear.kernels.configs import bounded_dtype, formats_of, linear_configs
from seqmix.ops.linear.kernels.layout import Sizes, prepare_chunk_indices, slot_count
from seqmix.ops.linear.kernels.scan import Vectors
from seqmix.ops.linear.kernels.scans import Scanned, Scans
from seqmix.ops.linear.kernels.split import part_count


class Tokens(NamedTuple):
    """The inputs that vary along time, or their gradients."""

    q: Tensor
    k: Tensor | None
    v: Tensor
    beta: Tensor | None
    g: Tensor | None
    erase: Tensor | None


def new_saved(inputs: LinearInputs) -> list[Tensor]:
    """Room for what the backward needs.

    That is A_qk, the factors with any summaries after them, the chunks' indices, any A_kk, and any decayed
    ``Vectors``. What is kept for each slot is held as rows, since a symbolic size that could be 0 or 1 would
    tie a compiled graph to its value.
    """
    v, gpu = inputs.v, configs.gpu_of(inputs.k.device)
    formats = formats_of(gpu, inputs)
    (slots, parts), heads, chunk = _slots_and_parts(inputs, gpu, formats), v.shape[2], formats.chunk
    summary = formats.key_size * (formats.value_size + formats.key_size) // chunk
    float_rows = heads * (slots * FACTORS.value + sequence_count(inputs) * parts * summary)
    saved = [
        v.new_empty((slots * heads * chunk, chunk), dtype=formats.unbounded),
        v.new_empty((float_rows, chunk), dtype=torch.float32),
        v.new_empty(0 if inputs.cu_seqlens is None else 2 * slots, dtype=torch.int32),
    ]
    if _solves(inputs):
        saved.append(torch.empty_like(saved[0], dtype=formats.bounded))
    if gates_channels(inputs):
        saved.append(v.new_empty(slots * heads * formats.key_size, dtype=torch.float32))
        shape = *v.shape[:3], formats.key_size
        # Errors in what erases and writes compound along the sequence.
        others = [formats.bounded] * 2 if _solves(inputs) else [formats.unbounded]
        saved += [v.new_empty(shape, dtype=dtype) for dtype in (formats.unbounded, *others)]
    return saved


def _solves(inputs: LinearInputs | Tokens) -> bool:
    return inputs.beta is not None or inputs.erase is not None


def _slots_and_parts(inputs: LinearInputs, gpu: Gpu, formats: Formats) -> tuple[int, int]:
    batch, length, heads, _ = inputs.v.shape
    slots = slot_count(batch, length, inputs.cu_seqlens, formats.chunk)
    return slots, part_count(gpu, formats, batch * length, sequence_count(inputs), heads)


def _for_channels(x: Tensor, size: int) -> Tensor:
    """The kernels convert a gate or an erase term as they load it, which saves a pass over a large tensor."""
    return pad_aligned(x.float() if x.dtype == torch.float64 else x, size)


class LinearCall:
    """One call's inputs as the kernels want them. The forward fills ``saved``, which ``new_saved`` made."""

    def __init__(self, inputs: LinearInputs, options: LinearOptions, saved: Sequence[Tensor]) -> None:
        q, k, v, beta, g, erase, initial_state, cu_seqlens = inputs
        self.given, self.options, self.by_channel = inputs, options, gates_channels(inputs)
        gpu, (_, length, heads, _) = configs.gpu_of(q.device), v.shape
        formats = formats_of(gpu, inputs)
        if q.dtype == torch.float32 and not options.allow_tf32:
            formats = formats._replace(precision="tf32x3")
        self.formats, self.sizes = formats, Sizes(length, heads, heads // k.shape[2])
        self.configs = linear_configs(
            gpu, formats, q.dtype, self.by_channel, _solves(inputs), erase is not None
        )
        self.constants = {
            "NORMALIZE": options.normalize_qk,
            "K": formats.key_size,
            "V": formats.value_size,
            "CHUNK": formats.chunk,
            "PRECISION": formats.precision,
        }

        q, k, v = (pad_aligned(q, formats.key_size), pad_aligned(k, formats.key_size), self._as_values(v))
        if g is not None:
            g = _for_channels(g, formats.key_size) if self.by_channel else pad_aligned(g.float())
        beta = None if beta is None else pad_aligned(beta.float())
        if erase is not None:  # Without a gate for each channel, it goes into products as it is.
            erase = _for_channels(erase if self.by_channel else erase.to(k.dtype), formats.key_size)
        self.inputs = Tokens(q, k, v, beta, g, erase)
        self.initial = self._as_state(initial_state)

        # A hook on saved tensors may have laid them out afresh.
        A_qk, floats, chunk_indices, *rest = map(pad_aligned, saved)
        self.chunks = Chunks(rest.pop(0) if _solves(inputs) else None, A_qk, floats)
        self.chunk_indices = None if cu_seqlens is None else chunk_indices
        (self.slots, parts), summaries = _slots_and_parts(inputs, gpu, formats), None
        if parts:
            rows = floats[self.slots * heads * FACTORS.value :]
            summaries = rows.view(-1, formats.key_size, formats.value_size + formats.key_size)
        self.scans = Scans(
            Vectors(rest[0].view(-1, formats.key_size), *rest[1:])
            if self.by_channel
            else Vectors(None, q, k, self.inputs.erase),
            self.chunks,
            summaries,
            None if cu_seqlens is None else pad_aligned(cu_seqlens.int()),
            *(sequence_count(inputs), max(parts, 1), self.sizes, formats, self.configs.scans),
        )

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output and the final state."""
        inputs, indices, scans, config = self.inputs, self.chunk_indices, self.scans, self.configs.fwd_chunk
        out, programs = torch.empty_like(inputs.v), self.slots * self.sizes.heads
        if indices is not None and scans.cu_seqlens is not None:
            prepare_chunk_indices(scans.cu_seqlens, indices, self.sizes.length, self.formats.chunk)
        arguments = inputs, indices, self.chunks, None if indices is None else out, self.options.scale
        if self.by_channel:
            constants = self.constants | {"TILE": config.tile, "DTYPE": bounded_dtype(self.formats)}
            launch(linear_fwd_chunk, programs, config, scans.vectors, *arguments, *self.sizes, **constants)
        else:
            launch(delta_fwd_chunk, programs, config, *arguments, *self.sizes, **self.constants)
        final = scans.forward(inputs.v, self.initial, out, self.options.output_final_state)
        final = self.chunks.factors.new_empty(0) if final is None else self._trim_state(final)
        return trim(out, self.given.v.shape), final

    def backward(self, d_out: Tensor, d_final: Tensor | None) -> list[Tensor]:
        """The gradient of each floating input that was given."""
        (q, k, v, *others), d_out = self.inputs, self._as_values(d_out)
        assert k is not None
        dq, dv = v.new_empty((*v.shape[:3], self.formats.key_size)), torch.empty_like(v)
        scanned = self._new_scanned(dq, dv)
        d_initial = self.scans.backward(v, self.initial, d_out, self._as_state(d_final), scanned)

        gathers = self.sizes.shared > 1 or (self.options.normalize_qk and not self.by_channel)
        dk = None if gathers and not self.by_channel else torch.empty_like(dq)
        gradients = Tokens(dq, dk, dv, *(None if x is None else torch.empty_like(x) for x in others))
        self._differentiate_chunks(scanned, gradients, d_out, gathers)
        if gathers:
            partial, slot_rows = (scanned.d_states, self.formats.value_size) if dk is None else (dk, None)
            del scanned, dq
            gradients = gradients._replace(q=self._gather(q, gradients.q, None))
            gradients = gradients._replace(k=self._gather(k, partial, slot_rows))
        pairs = zip(gradients, self.given, strict=False)
        results = [trim(dx, x.shape).to(x.dtype) for dx, x in pairs if dx is not None and x is not None]
        return results if d_initial is None else [*results, self._trim_state(d_initial)]

    def _differentiate_chunks(
        self, scanned: Scanned, gradients: Tokens, d_out: Tensor, gathers: bool
    ) -> None:
        config = self.configs.bwd_chunk if self.inputs.g is None else self.configs.bwd_chunk_gated
        arguments = self.inputs, scanned, gradients, d_out, self.chunks, self.chunk_indices, *self.sizes
        constants, programs = self.constants | {"TILE": config.tile}, self.slots * self.sizes.heads
        if self.by_channel:
            total = self.scans.vectors.total
            launch(linear_bwd_chunk, programs, config, total, *arguments, GATHERED=gathers, **constants)
        else:
            loop_tile = min(config.loop_tile, self.formats.key_size)
            launch(delta_bwd_chunk, programs, config, *arguments, LOOP_TILE=loop_tile, **constants)

    def _as_values(self, x: Tensor) -> Tensor:
        return pad_aligned(x, self.formats.value_size)

    def _as_state(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else pad_aligned(x, self.formats.key_size, self.formats.value_size)

    def _trim_state(self, states: Tensor) -> Tensor:
        """In the caller's head sizes, and never a view."""
        sizes = self.given.k.shape[3], self.given.v.shape[3]
        if self.scans.parts == 1 and states.shape[2:] == sizes:
            return states
        return states[:, :, : sizes[0], : sizes[1]].clone(memory_format=torch.contiguous_format)

    def _new_scanned(self, dq: Tensor, dv: Tensor) -> Scanned:
        """U and F borrow the room of ``dq`` and ``dv`` where they fit. With no solve, F is ``dv``."""
        formats = self.formats
        shape = self.slots, self.sizes.heads, formats.value_size, formats.key_size
        d_states = dv.new_empty(shape, dtype=formats.unbounded)

        def room(x: Tensor) -> Tensor:
            return x if x.shape == dv.shape and x.dtype == d_states.dtype else d_states.new_empty(dv.shape)

        u, f = (room(dq), room(dv)) if _solves(self.inputs) else (None, dv)
        if self.inputs.g is None or self.by_channel:
            return Scanned(torch.empty_like(d_states), None, u, d_states, f)
        states, sizes = dv.new_empty(shape, dtype=formats.bounded), self.inputs.g.new_empty(shape[:3])
        return Scanned(states, sizes, u, d_states, f)

    def _gather(self, x: Tensor, partial: Tensor, slot_rows: int | None) -> Tensor:
        dx, chunk = torch.empty_like(x), self.formats.chunk
        config = configs.ROWS._replace(tile=min(configs.ROWS.tile, chunk))
        launch(
            delta_bwd_gather,
            self.slots * (chunk // config.tile) * x.shape[2],
            config,
            *(x, partial, dx, self.chunk_indices, *self.sizes),
            NORMALIZE=self.options.normalize_qk,
            SLOT_ROWS=slot_rows,
            K=self.formats.key_size,
            CHUNK=chunk,
            TILE=config.tile,
        )
        return dx
