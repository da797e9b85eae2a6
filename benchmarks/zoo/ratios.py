"""The attention baselines beside what each should keep up with, forward plus backward."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from benchmarks.decode.driving import Wrong
from benchmarks.harness import timing
from benchmarks.harness.results import Record
from benchmarks.kernels.problem import DTYPE
from benchmarks.zoo.models import as_if_trained, in_float64
from benchmarks.zoo.shape import Shape, judge, last_row_only, with_gradients
from seqmix import ops
from seqmix.layers import MixContext, SequenceMixer
from seqmix.layers.stream import StreamMixer
from seqmix.testing.accuracy import Tensors


class Side(NamedTuple):
    """A call on inputs whose first axis is the batch, and the seqmix module that it should agree with."""

    module: nn.Module
    inputs: Tensors
    truth: nn.Module


class Ratio(NamedTuple):
    ours: str
    theirs: str
    aim: float
    sides: Callable[[Shape], tuple[Side, Side]]


class PlainRope(nn.Module):
    """A Llama's attention layer as it is usually written, with its tables made beforehand."""

    def __init__(self, layer: SequenceMixer, length: int) -> None:
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (getattr(layer, f"{x}_proj") for x in "qkvo")
        self.head_dim, device = layer.head_dim, self.o_proj.weight.device
        rates = 10000.0 ** -(torch.arange(0, self.head_dim, 2, device=device) / self.head_dim)
        angles = (torch.arange(length, device=device)[:, None] * rates).repeat(1, 2)
        self.cos, self.sin = angles.cos().to(DTYPE), angles.sin().to(DTYPE)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        out = F.scaled_dot_product_attention(self._rotate(q), self._rotate(k), v, is_causal=True)
        return self.o_proj(out.transpose(1, 2).flatten(2))

    def _rotate(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * self.cos + torch.cat([-second, first], -1) * self.sin


class Call(nn.Module):
    """A function of the inputs alone."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.forward = function


def _layer(name: str, shape: Shape) -> Side:
    torch.manual_seed(0)
    layer = as_if_trained(seqmix.build(name, shape.hidden_size, shape.heads, device=shape.device))
    x = torch.randn(shape.batch, shape.length, shape.hidden_size, device=shape.device, dtype=DTYPE)
    return Side(layer, {"x": x}, layer)


def _mix(name: str, shape: Shape) -> Side:
    """A layer's step along time, without its projections."""
    layer, inputs, _ = _layer(name, shape)
    with torch.no_grad():
        heads = layer.project_in(inputs["x"], _context(layer, inputs["x"]))
    if isinstance(layer, StreamMixer):
        heads["stream"] = 0.1 * torch.randn_like(layer.start_stream(inputs["x"]))
    call = Call(lambda **heads: layer.mix(heads, _context(layer, heads["v"])))
    return Side(call, heads, call)


def _context(layer: SequenceMixer, like: Tensor) -> MixContext:
    return MixContext(like.shape, like.device, layer.backend)


def rope_layers(shape: Shape) -> tuple[Side, Side]:
    ours = _layer("rope", shape)
    return ours, ours._replace(module=PlainRope(ours.module, shape.length))


def fox_ops(shape: Shape) -> tuple[Side, Side]:
    from fla.ops.forgetting_attn import parallel_forgetting_attn

    call = Call(lambda q, k, v, g: ops.attention(q, k, v, g=g))
    ours = Side(call, _mix("fox", shape).inputs, call)
    return ours, ours._replace(module=Call(parallel_forgetting_attn))


def fox_layers(shape: Shape) -> tuple[Side, Side]:
    from fla.layers import ForgettingAttention

    ours, peer = _layer("fox", shape), ForgettingAttention(shape.hidden_size, shape.heads)
    peer.to(shape.device, DTYPE).load_state_dict(ours.module.state_dict())
    forward = peer.forward
    peer.forward = lambda x: forward(x)[0]
    return ours, ours._replace(module=peer)


def tape_mixes(shape: Shape) -> tuple[Side, Side]:
    return _mix("tape", shape), _mix("rope", shape)


RATIOS = {
    "rope-layer": Ratio("`rope` layer", "a plain SDPA layer", 1.05, rope_layers),
    "fox-op": Ratio("`attention` with a gate, unpruned", "flash-linear-attention's op", 1, fox_ops),
    "fox-layer": Ratio("`fox` layer, unpruned", "flash-linear-attention's layer", 1, fox_layers),
    "tape-mix": Ratio("`tape`'s attention", "`rope`'s attention", 2, tape_mixes),
}


def compare(name: str, shape: Shape) -> Record:
    """A peer that is off is still timed, and its faults are recorded."""
    with _unpruned():
        _, theirs = sides = RATIOS[name].sides(shape)
        upstreams = [_upstream(side) for side in sides]
        (error, faults), (their_error, their_faults) = map(_check, sides, upstreams)
        if faults := faults + (their_faults if theirs.module is theirs.truth else []):
            raise Wrong(f"over the limit: {', '.join(faults)}")
        calls = [
            partial(_train, side.module, side.inputs, dy) for side, dy in zip(sides, upstreams, strict=True)
        ]
        device = torch.device(shape.device)
        rounds = [[timing.cost(call, device)["ms"] for call in calls] for _ in range(shape.rounds)]
    ms, their_ms = map(statistics.median, zip(*rounds, strict=True))
    figures = {"ms": ms, "their_ms": their_ms, "ratio": ms / their_ms, "rounds": rounds, "error": error}
    return figures | {"their_error": None if their_faults else their_error, "their_faults": their_faults}


def reach_kernels(name: str, shape: Shape) -> None:
    with _unpruned():
        for side in RATIOS[name].sides(shape):
            _train(side.module, side.inputs, _upstream(side))


@contextmanager
def _unpruned() -> Iterator[None]:
    with mock.patch.object(ops, "attention", partial(ops.attention, prune=False)):
        yield


@torch.no_grad()
def _upstream(side: Side) -> Tensor:
    return torch.randn_like(side.module(**side.inputs))


def _check(side: Side, upstream: Tensor) -> tuple[float, list[str]]:
    inputs = {name: x[-1:].double() for name, x in side.inputs.items()}
    exact = _train(in_float64(side.truth), inputs, upstream[-1:].double())
    return judge(_train(side.module, side.inputs, last_row_only(upstream)), exact)


def _train(module: nn.Module, inputs: Tensors, upstream: Tensor) -> Tensors:
    leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}
    return with_gradients(module, module(**leaves), upstream, leaves)
