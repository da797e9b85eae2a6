"""The steps of the gated delta rule and KDA, against a plain copy and the peer's recurrent kernel."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.decode.driving import CachedOp, Shape, checked, cut, graph_us
from benchmarks.harness.results import Record
from seqmix.layers import MixContext
from seqmix.ops.state import DecodeMetadata
from seqmix.testing import accuracy
from seqmix.testing.accuracy import Tensors

CHECKED_STEPS = 4
LIMIT = 5e-3


@torch.no_grad()
def step(op: str, shape: Shape) -> Record:
    """The kernel alone, as the peer's is timed, and with the counting of tokens that a model does once."""
    device, x = torch.device(shape.device), _inputs(op, shape)
    cached = CachedOp("delta_rule", shape.delta_batch, 2**20)
    out = [cached(cut(x, t, t + 1), normalize_qk=True) for t in range(CHECKED_STEPS)]
    error = checked(_error(out, x), LIMIT)

    token, cache = cut(x, 0, 1), cached.cache
    decode = DecodeMetadata(cache._seqlens, 1, None, 0, 2**20, cache._states)

    def kernel_alone() -> Tensor:
        decode.recalled.clear()
        return MixContext(token["v"].shape, device, decode=decode).delta_rule(**token, normalize_qk=True)

    return {
        "us": graph_us(kernel_alone, shape.steps, device),
        "with_counting_us": graph_us(partial(cached, token, normalize_qk=True), shape.steps, device),
        "bytes_moved": 2 * cache._states.flat()["delta_rule0.state"].nbytes,
        "error": error,
    }


@torch.no_grad()
def fla_step(shape: Shape) -> Record:
    """In whichever layout of the state is faster."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    device, x, times = torch.device(shape.device), _inputs("delta_rule", shape), {}

    def call(token: Tensors, state: Tensor, v_first: bool) -> tuple[Tensor, Tensor]:
        return fused_recurrent_gated_delta_rule(
            **token,
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            state_v_first=v_first,
        )

    for layout, v_first in (("k_first", False), ("v_first", True)):
        state, out = (
            torch.zeros(shape.delta_batch, shape.heads, shape.head_dim, shape.head_dim, device=device),
            [],
        )
        for t in range(CHECKED_STEPS):
            y, state = call(cut(x, t, t + 1), state, v_first)
            out.append(y)
        checked(_error(out, x), 10 * LIMIT)
        times[layout] = graph_us(partial(call, cut(x, 0, 1), state, v_first), shape.steps, device)
    return {"us": min(times.values()), "layouts": times}


def copy(shape: Shape) -> Record:
    """A copy of four times the state's size, which is long enough to reach the card's full rate.

    It negates, since a graph hands a plain copy to the copy engines, which are slower than a kernel.
    """
    device = torch.device(shape.device)
    source = torch.randn(4 * shape.delta_batch * shape.heads * shape.head_dim**2, device=device)
    target = torch.empty_like(source)
    return {
        "us": graph_us(partial(torch.neg, source, out=target), shape.steps // 4, device),
        "bytes_moved": 2 * source.nbytes,
    }


def _inputs(op: str, shape: Shape) -> Tensors:
    sizes = {
        "batch": shape.delta_batch,
        "heads": shape.heads,
        "key_size": shape.head_dim,
        "device": shape.device,
    }
    return accuracy.make_inputs(op, length=CHECKED_STEPS, gated=True, dtype=torch.bfloat16, **sizes)


def _error(out: list[Tensor], x: Tensors) -> float:
    wide = {name: tensor[-2:].double() for name, tensor in x.items()}
    exact = accuracy.call("delta_rule", wide, normalize_qk=True, backend="reference")["out"]
    return accuracy.relative_error(torch.cat(out, 1)[-2:], exact)
