"""The backward pass of linear attention and the delta rule, as a sequence of launches.

It scans back for the state's gradient, and then does every segment at once. Where a segment's state does not
fit on the chip, it also scans forward again for each chunk's state, and does every chunk at once.
"""

import torch
from torch import Tensor

from seqmix.ops.kernels import configs
from seqmix.ops.kernels.launch import launch, tma_planes, tma_rows, tma_tokens, trim
from seqmix.ops.linear.kernels.channel_backward import linear_bwd_chunk
from seqmix.ops.linear.kernels.chunk_backward import delta_bwd_chunk
from seqmix.ops.linear.kernels.configs import GATE_SUMS, SEGMENT, SEGMENT_BACKWARD
from seqmix.ops.linear.kernels.finish import SUMS, delta_bwd_gates, delta_bwd_gather
from seqmix.ops.linear.kernels.layout import slot_count
from seqmix.ops.linear.kernels.passes import LinearCall, Tokens
from seqmix.ops.linear.kernels.scans import Scanned, Segments
from seqmix.ops.linear.kernels.segment_backward import delta_bwd_segment


def differentiate(call: LinearCall, d_out: Tensor, d_final: Tensor | None) -> list[Tensor]:
    """The gradients of q and k, stacked, and then that of each other floating input that was given."""
    (q, _, v, *others), given, formats = call.inputs, call.given, call.formats
    d_out, d_final = call.as_values(d_out), call.as_state(d_final)
    # What goes into further products needs the range of bfloat16.
    dqk = q.new_empty((2, *v.shape[:3], formats.key_size), dtype=formats.unbounded if call.segments else None)
    is_operand = call.chunks.A_kk is not None and not call.by_channel
    dv = q.new_empty(v.shape, dtype=formats.unbounded if is_operand else None)
    gradients = Tokens(dqk[0], dqk[1], dv, *(None if x is None else torch.empty_like(x) for x in others))
    gathers = call.sizes.shared > 1 or (call.options.normalize_qk and not call.by_channel)
    if call.segments:
        # A short last chunk has too little room in dq and dk for its dS, which matters unless that is 0.
        d_states = dqk if d_final is None else _new_d_states(call)
        d_initial = call.scans.backward(d_out, d_final, d_states, dv, call.initial is not None)
        _by_segments(call, call.segments, dqk, gradients, d_out, d_states)
    else:
        d_initial = _by_chunks(call, gradients, d_out, d_final, gathers)
    if gathers:
        dqk = _gather(call, dqk, gradients)
    results = [trim(dqk, (2, *given.q.shape)).to(q.dtype), trim(dv, given.v.shape).to(q.dtype)]
    pairs = zip(gradients[3:], given[3:], strict=False)
    results += [trim(dx, x.shape).to(x.dtype) for dx, x in pairs if dx is not None and x is not None]
    return results if d_initial is None else [*results, call.trim_state(d_initial)]


def _by_segments(
    call: LinearCall, segments: Segments, dqk: Tensor, gradients: Tokens, d_out: Tensor, d_states: Tensor
) -> None:
    (q, k, u, *_), scans, factors, config = call.inputs, call.scans, call.chunks.factors, SEGMENT_BACKWARD
    (chunk, key_size, value_size), (length, heads, _) = call.formats[:3], call.sizes
    tiles, sizes = key_size // config.tile, {"K": key_size, "V": value_size, "CHUNK": chunk}
    sums = factors.new_empty((call.slots, heads, tiles, SUMS.value, chunk))
    dv = None if call.chunks.A_kk is None else gradients.v
    if d_states is dqk:
        kept = tma_planes(dqk, value_size // chunk, chunk, config.tile)
    else:
        kept = tma_rows(d_states, value_size, config.tile)
    launch(
        delta_bwd_segment,
        slot_count(len(u), length, scans.cu_seqlens, SEGMENT * chunk) * heads * tiles,
        config,
        *(tma_tokens(x, chunk, config.tile) for x in (q, k)),
        *(None if x is None else tma_tokens(x, chunk, value_size) for x in (u, d_out, dv)),
        *(kept, tma_planes(dqk, 1, chunk, config.tile), tma_rows(factors, 1), factors),
        *(scans.cu_seqlens, call.initial, segments.checkpoints, sums, scans.sequences, *call.sizes),
        GATED=gradients.g is not None,
        TILE=config.tile,
        SEGMENT=SEGMENT,
        STAGES=config.stages,
        **sizes,
    )
    arguments = sums, gradients, factors, call.chunk_indices, length, heads
    launch(delta_bwd_gates, call.slots * heads, GATE_SUMS, *arguments, **sizes)


def _by_chunks(
    call: LinearCall, gradients: Tokens, d_out: Tensor, d_final: Tensor | None, gathers: bool
) -> Tensor | None:
    """Returns the gradient of any initial states."""
    scanned, scans = _new_scanned(call, gradients.q, gradients.v), call.scans
    scans.recompute(call.inputs.v, call.initial, scanned)
    d_initial = scans.backward(d_out, d_final, scanned.d_states, scanned.f, call.initial is not None)
    config = call.configs.bwd_chunk
    arguments = call.inputs, scanned, gradients, d_out, call.chunks, call.chunk_indices, *call.sizes
    constants, programs = call.constants | {"TILE": config.tile}, call.slots * call.sizes.heads
    if call.by_channel:
        constants |= {"NORMALIZE": call.options.normalize_qk, "GATHERED": gathers}
        launch(linear_bwd_chunk, programs, config, scans.vectors.total, *arguments, **constants)
    else:
        launch(delta_bwd_chunk, programs, config, *arguments, **constants)
    return d_initial


def _new_d_states(call: LinearCall) -> Tensor:
    shape = call.slots, call.sizes.heads, call.formats.value_size, call.formats.key_size
    return call.inputs.k.new_empty(shape, dtype=call.formats.unbounded)


def _new_scanned(call: LinearCall, dq: Tensor, dv: Tensor) -> Scanned:
    """U and F borrow the room of ``dq`` and ``dv`` where they fit. With no solve, F is ``dv``."""
    d_states, g = _new_d_states(call), call.inputs.g

    def room(x: Tensor) -> Tensor:
        return x if x.shape == dv.shape and x.dtype == d_states.dtype else d_states.new_empty(dv.shape)

    u, f = (None, dv) if call.chunks.A_kk is None else (room(dq), room(dv))
    if g is None or call.by_channel:
        return Scanned(torch.empty_like(d_states), None, u, d_states, f)
    states = torch.empty_like(d_states, dtype=call.formats.bounded)
    return Scanned(states, g.new_empty(d_states.shape[:3]), u, d_states, f)


def _gather(call: LinearCall, dqk: Tensor, partials: Tokens) -> Tensor:
    """In place, unless heads are grouped."""
    q, k, chunk, gathered = call.inputs.q, call.inputs.k, call.formats.chunk, partials[:2]
    if call.sizes.shared > 1:
        dqk = q.new_empty((2, *q.shape))
        gathered = dqk[0], dqk[1]
    config = configs.ROWS._replace(tile=min(configs.ROWS.tile, chunk))
    launch(
        delta_bwd_gather,
        call.slots * (chunk // config.tile) * q.shape[2],
        config,
        *((q, k), partials[:2], gathered, call.chunk_indices, *call.sizes),
        NORMALIZE=call.options.normalize_qk,
        K=call.formats.key_size,
        CHUNK=chunk,
        TILE=config.tile,
    )
    return dqk
