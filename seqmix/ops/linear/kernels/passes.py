"""The forward pass of linear attention and the delta rule as a sequence of launches, and what it saves.

It prepares every chunk at once, and then scans with the state on chip. A gate for each channel has a chunk
kernel of its own. The backward pass is in backward.py.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import Formats, Gpu
from seqmix.ops.kernels.launch import launch, pad_aligned, trim
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, gates_channels, sequence_count
from seqmix.ops.linear.kernels.channel_forward import linear_fwd_chunk
from seqmix.ops.linear.kernels.chunk_forward import FACTORS, Chunks, delta_fwd_chunk
from seqmix.ops.linear.kernels.configs import (
    NARROW_SCAN,
    SEGMENT,
    bounded_dtype,
    formats_of,
    linear_configs,
    takes_narrow_scans,
    takes_segments,
)
from seqmix.ops.linear.kernels.layout import Sizes, prepare_chunk_indices, slot_count
from seqmix.ops.linear.kernels.scan import Vectors
from seqmix.ops.linear.kernels.scans import Scans, Segments
from seqmix.ops.linear.kernels.split import part_count


class Tokens(NamedTuple):
    """The inputs that vary along time, or their gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor | None
    g: Tensor | None
    erase: Tensor | None


def new_saved(inputs: LinearInputs, training: bool) -> list[Tensor]:
    """Room for what the backward needs.

    That is A_qk, the factors with any summaries after them, the chunks' indices, any A_kk, and any decayed
    ``Vectors`` or, in ``training``, ``Segments``. What is kept for each slot is held as rows, since a
    symbolic size that could be 0 or 1 would tie a compiled graph to its value.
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
    elif training and takes_segments(gpu, formats, inputs):
        rows = (slots // SEGMENT + 1) * heads * formats.key_size
        saved.append(v.new_empty((rows, formats.value_size), dtype=torch.float32))
        if _solves(inputs):
            saved.append(v.new_empty((*v.shape[:3], formats.value_size), dtype=formats.unbounded))
    return saved


def _solves(inputs: LinearInputs) -> bool:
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
            "K": formats.key_size,
            "V": formats.value_size,
            "CHUNK": formats.chunk,
            "PRECISION": formats.precision,
        }

        q, k = pad_aligned(q, formats.key_size), pad_aligned(k, formats.key_size)
        if g is not None:
            g = _for_channels(g, formats.key_size) if self.by_channel else pad_aligned(g.float())
        beta = None if beta is None else pad_aligned(beta.float())
        if erase is not None:  # Without a gate for each channel, it goes into products as it is.
            erase = _for_channels(erase if self.by_channel else erase.to(k.dtype), formats.key_size)
        self.inputs = Tokens(q, k, self.as_values(v), beta, g, erase)
        self.initial = self.as_state(initial_state)

        # A hook on saved tensors may have laid them out afresh.
        A_qk, floats, chunk_indices, *rest = map(pad_aligned, saved)
        self.chunks = Chunks(rest.pop(0) if _solves(inputs) else None, A_qk, floats)
        self.chunk_indices = None if cu_seqlens is None else chunk_indices
        (self.slots, parts), summaries = _slots_and_parts(inputs, gpu, formats), None
        if parts:
            rows = floats[self.slots * heads * FACTORS.value :]
            summaries = rows.view(-1, formats.key_size, formats.value_size + formats.key_size)
        self.segments = Segments(*rest) if rest and not self.by_channel else None
        sequences, parts, scans = sequence_count(inputs), max(parts, 1), self.configs.scans
        if takes_narrow_scans(gpu, formats, inputs, sequences * parts * heads):
            scans = scans._replace(forward=NARROW_SCAN, backward=NARROW_SCAN)
        self.scans = Scans(
            Vectors(rest[0].view(-1, formats.key_size), *rest[1:])
            if self.by_channel
            else Vectors(None, q, k, self.inputs.erase),
            self.chunks,
            summaries,
            None if cu_seqlens is None else pad_aligned(cu_seqlens.int()),
            *(sequences, parts, self.sizes, formats, scans),
        )

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output and the final state."""
        inputs, indices, scans, config = self.inputs, self.chunk_indices, self.scans, self.configs.fwd_chunk
        out, programs = torch.empty_like(inputs.v), self.slots * self.sizes.heads
        if indices is not None and scans.cu_seqlens is not None:
            prepare_chunk_indices(scans.cu_seqlens, indices, self.sizes.length, self.formats.chunk)
        arguments = inputs, indices, self.chunks, None if indices is None else out, self.options.scale
        constants = self.constants | {"NORMALIZE": self.options.normalize_qk}
        if self.by_channel:
            constants |= {"TILE": config.tile, "DTYPE": bounded_dtype(self.formats)}
            launch(linear_fwd_chunk, programs, config, scans.vectors, *arguments, *self.sizes, **constants)
        else:
            launch(delta_fwd_chunk, programs, config, *arguments, *self.sizes, **constants)
        final = scans.forward(inputs.v, self.initial, out, self.options.output_final_state, self.segments)
        final = self.chunks.factors.new_empty(0) if final is None else self.trim_state(final)
        return trim(out, self.given.v.shape), final

    def as_values(self, x: Tensor) -> Tensor:
        return pad_aligned(x, self.formats.value_size)

    def as_state(self, x: Tensor | None) -> Tensor | None:
        return None if x is None else pad_aligned(x, self.formats.key_size, self.formats.value_size)

    def trim_state(self, states: Tensor) -> Tensor:
        """In the caller's head sizes, and never a view."""
        sizes = self.given.k.shape[3], self.given.v.shape[3]
        if self.scans.parts == 1 and states.shape[2:] == sizes:
            return states
        return states[:, :, : sizes[0], : sizes[1]].clone(memory_format=torch.contiguous_format)
