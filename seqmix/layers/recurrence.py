"""`context.recurrence`: a user's recurrence over packed documents, and on a cache.

A step cannot be undone, so the cached state stops at the last committed token, and each call runs through
the inputs since then again.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from seqmix.layers.padding import Packing, clear_padding, overflowed, select
from seqmix.ops import rings
from seqmix.ops.backends import working_dtype
from seqmix.ops.state import DecodeMetadata

Recurrence = Callable[..., tuple[Tensor, Tensor]]


def run_recurrence(
    fn: Recurrence, inputs: Sequence[Tensor], state_shape: Sequence[int], cu_seqlens: Tensor | None
) -> Tensor:
    """The output of each row, or of each document, from a state of 0."""
    if inputs[0].shape[1] == 0:  # `fn` need not cope with that. One token of zeros shows the output's shape.
        padded = [torch.cat([x, rings.new_ring(x, 1)], dim=1) for x in inputs]
        return run_recurrence(fn, padded, state_shape, cu_seqlens)[:, :0]
    sequences = inputs[0].shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return _call(fn, inputs, _zero_state(inputs[0], sequences, state_shape), cu_seqlens)[0]


def cached_recurrence(
    decode: DecodeMetadata, fn: Recurrence, inputs: Sequence[Tensor], state_shape: Sequence[int]
) -> Tensor:
    """The output for the tokens of this call, which then join the cache."""

    def create() -> dict[str, Tensor]:
        slots = decode.max_rollback
        kept = {f"input{i}": rings.new_ring(x, slots) for i, x in enumerate(inputs) if slots}
        return {"state": _zero_state(inputs[0], len(inputs[0]), state_shape), **kept}

    state, *kept = decode.recall("recurrence", create).values()
    (length, committed), (new_length, new_committed) = (seqlens.unbind(1) for seqlens in decode.seqlens)
    initial = clear_padding(state, committed > 0)
    if decode.max_rollback:
        most = decode.most(length - committed, decode.max_rollback)
        pairs = list(zip(kept, inputs, strict=True))
        recent = [rings.rejoin(ring, x, committed, length, most).to(x.dtype) for ring, x in pairs]
        out, _ = _run_rows(fn, recent, initial, new_length - committed)
        out = rings.take(out, length - committed, decode.tokens)
        _, final = _run_rows(fn, [x[:, : decode.tokens] for x in recent], initial, new_committed - committed)
        for ring, x in pairs:
            rings.write(ring, x, length, new_length)
    elif decode.has_padding:
        out, final = _run_rows(fn, inputs, initial, new_length - length)
    else:
        out, final = _call(fn, inputs, initial, None)
    state.copy_(final)
    return out


def _run_rows(
    fn: Recurrence, inputs: Sequence[Tensor], initial: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    """Run through each row's first `counts` tokens, which takes a packed row if there can be several."""
    if inputs[0].shape[1] == 1:
        out, final = _call(fn, inputs, initial.clone(), None)  # `fn` may update the state in place
        return out, select(counts > 0, final, initial)

    real = torch.arange(inputs[0].shape[1], device=counts.device) < counts[:, None]
    # `fn` may keep sequences apart by multiplying with 0, so it must not meet a NaN.
    was_lost = overflowed([initial[:, None]])
    lost = (overflowed(inputs) & real | was_lost).cummax(1).values
    packing = Packing.of(real)
    packed = [packing.pack(clear_padding(x, real & ~lost)) for x in inputs]
    out, final = _call(fn, packed, clear_padding(initial, ~was_lost[:, 0]), packing.cu_seqlens)
    final = select(counts > 0, select(~lost[:, -1], final, torch.nan), initial)
    return select(~lost, packing.unpack(out), torch.nan), final


def _call(
    fn: Recurrence, inputs: Sequence[Tensor], initial: Tensor, cu_seqlens: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Call `fn`, for which the padding of a packed row is one more sequence."""
    sequences, size = initial.shape[0], inputs[0].shape[:2]
    if cu_seqlens is not None:
        cu_seqlens = torch.cat([cu_seqlens, cu_seqlens.new_full((1,), size[1])])
        initial = torch.cat([initial, initial.new_zeros(1, *initial.shape[1:])])
    result = fn(*inputs, initial_state=initial, cu_seqlens=cu_seqlens)
    if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(x, Tensor) for x in result)):
        raise TypeError("a recurrence must return two tensors: its output and its final state")
    out, final = result
    if out.shape[:2] != size or final.shape != initial.shape:
        raise ValueError(
            f"a recurrence must return an output of shape [{size[0]}, {size[1]}, ...] and a final state of "
            f"shape {list(initial.shape)}, got {list(out.shape)} and {list(final.shape)}"
        )
    return out, final[:sequences]


def _zero_state(like: Tensor, sequences: int, state_shape: Sequence[int]) -> Tensor:
    return like.new_zeros(sequences, *state_shape, dtype=working_dtype(like.dtype))
