"""PaTH: the step between the projections against SDPA, and the whole layer against the peer's."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.decode.driving import CachedOp, Shape, cache_bytes, checked, cut, graph_us, mean_us, replayer
from benchmarks.harness.results import Record
from seqmix import ops
from seqmix.layers import Cache, MixContext, PaTHAttention
from seqmix.ops.attn.kv_cache import FOLD
from seqmix.testing import accuracy

PREFILL_TOKENS = 8192
LAYER_LIMIT = 2e-2
"""Between two bf16 runs of a layer, each with its own roundings."""
SDPA_BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


@torch.no_grad()
def step(context: int, shape: Shape) -> Record:
    """All that the layer does between its projections: the convolution, the attention and the bookkeeping."""
    device, layer = torch.device(shape.device), _layer(shape)
    timed_from = context - shape.steps // 2
    checked_from, end = timed_from - FOLD - 8, timed_from + shape.steps
    sizes = {"batch": shape.batch, "heads": shape.heads, "key_size": shape.head_dim, "device": device}
    heads = accuracy.make_inputs(
        "path_attention", "reflect", length=timed_from, dtype=torch.bfloat16, **sizes
    )
    heads["w"] = (heads["w"] * shape.head_dim**0.5).bfloat16()

    cached = CachedOp("path_attention", shape.batch, end)
    for start in range(0, checked_from - 2, PREFILL_TOKENS):
        part = cut(heads, start, min(start + PREFILL_TOKENS, checked_from - 2))
        cached.run(partial(layer.mix, part), part["v"])
    token = {name: x.clone() for name, x in cut(heads, 0, 1).items()}
    for x in heads.values():  # Making the graph takes two steps, on whatever `token` holds.
        x[:, checked_from - 2 : checked_from] = x[:, :1]
    replay = replayer(partial(cached.run, partial(layer.mix, token), token["v"]), device)
    outputs = []
    for position in range(checked_from, timed_from):
        for name, x in heads.items():
            token[name].copy_(x[:, position : position + 1])
        outputs.append(replay()[-1:, :, -1:].clone())
    error = accuracy.relative_error(torch.cat(outputs, 1), _exact_last_head(layer, heads)[:, checked_from:])
    checked(error, accuracy.budget("path_attention", "out", "reflect", torch.bfloat16))

    plain_bytes = 2 * shape.batch * shape.heads * end * shape.head_dim * torch.bfloat16.itemsize
    us = mean_us(replay, shape.steps, device)
    return {"us": us, "error": error, "cache_bytes": cache_bytes(cached.cache), "plain_bytes": plain_bytes}


def _exact_last_head(layer: PaTHAttention, heads: accuracy.Tensors) -> Tensor:
    """Float64 attention on the w of the uncached convolution."""
    x = {name: tensor[-1:, :, -1:].double() for name, tensor in heads.items()}
    w = heads["w"][-1:]
    x["w"] = layer.w_conv1d(w, MixContext(w.shape, w.device), unit_length=True)[:, :, -1:].double()
    return ops.path_attention(**x, backend="torch")


def sdpa(context: int, shape: Shape) -> Record:
    """One query against a plain key-value cache, on whichever of SDPA's backends is fastest."""
    device, times = torch.device(shape.device), {}
    like: dict[str, Any] = {"dtype": torch.bfloat16, "device": device}
    q, k, v = (
        torch.randn(shape.batch, shape.heads, n, shape.head_dim, **like) for n in (1, context, context)
    )
    for name, backend in SDPA_BACKENDS.items():
        with contextlib.suppress(RuntimeError), sdpa_kernel(backend):  # Not every build has both.
            times[name] = graph_us(partial(scaled_dot_product_attention, q, k, v), shape.steps, device)
    if not times:
        raise RuntimeError(f"none of SDPA's backends {', '.join(SDPA_BACKENDS)} could run")
    return {"us": min(times.values()), "backends": times}


@torch.no_grad()
def whole_layer(context: int, shape: Shape) -> Record:
    """Projections included, eagerly and as a graph."""
    device = torch.device(shape.device)
    layer, cache, x = _prefilled(context, shape)
    y = torch.cat([layer(x[:, t : t + 1], cache=cache) for t in range(context, x.shape[1])], 1)
    error = checked(accuracy.relative_error(y[-1:], layer(x[-1:])[:, context:]), LAYER_LIMIT)
    call = partial(layer, x[:, -1:].contiguous(), cache=cache)
    call()  # A contiguous input takes other routes through the projections, which load on first use.
    eager = mean_us(call, shape.steps // 2, device)
    return {
        "eager_us": eager,
        "graph_us": mean_us(replayer(call, device), shape.steps // 2, device),
        "error": error,
    }


@torch.no_grad()
def fla_layer(context: int, shape: Shape) -> Record:
    """flash-linear-attention's layer with the same weights. It starts from our keys, to spare its prefill."""
    from fla.layers.path_attn import PaTHAttention as Peer

    device = torch.device(shape.device)
    layer, cache, x = _prefilled(context, shape)
    peer = Peer(layer.hidden_size, shape.heads, layer_idx=0).to(device, torch.bfloat16).eval()
    peer.load_state_dict(layer.state_dict())
    state = cache._states.tensors["path_attention0"]
    keys = state["keys"][:, :, :context] * state["sizes"][:, :, :context, None]
    past = _PeerCache(
        attn_state=tuple(t.bfloat16().transpose(1, 2).flatten(2) for t in (keys, state["v"][:, :, :context])),
        conv_state=layer.w_proj(x[:, context - layer.w_conv1d.weight.shape[-1] : context]).mT.contiguous(),
    )
    del keys
    ones = torch.ones(shape.batch, context + shape.steps, dtype=torch.int64, device=device)

    def call(token: Tensor) -> Tensor:
        mask = ones[:, : past.state["attn_state"][0].shape[1] + 1].contiguous()
        return peer(token, attention_mask=mask, past_key_values=past, use_cache=True)[0]

    tokens = [x[:, t : t + 1].contiguous() for t in range(context, x.shape[1])]
    theirs, ours = (torch.cat([f(token) for token in tokens], 1) for f in (call, partial(layer, cache=cache)))
    error = checked(accuracy.relative_error(theirs, ours), 10 * LAYER_LIMIT)
    return {"eager_us": mean_us(partial(call, tokens[-1]), shape.steps // 8, device), "error": error}


class _PeerCache:
    """As much of the peer's cache as its layer uses."""

    def __init__(self, **state: Any) -> None:
        self.state = state

    def __getitem__(self, layer_idx: int) -> dict[str, Any]:
        return self.state

    def update(self, conv_state: Tensor, layer_idx: int, offset: int) -> None:
        self.state["conv_state"] = conv_state


def _layer(shape: Shape) -> PaTHAttention:
    torch.manual_seed(0)
    return PaTHAttention(shape.heads * shape.head_dim, shape.heads, device=shape.device, dtype=torch.bfloat16)


def _prefilled(context: int, shape: Shape) -> tuple[PaTHAttention, Cache, Tensor]:
    """A layer, its cache after `context` tokens, and those tokens followed by a few more."""
    layer, spare = _layer(shape), 6
    x = torch.randn(
        shape.batch, context + spare, layer.hidden_size, dtype=torch.bfloat16, device=shape.device
    )
    cache = layer.new_cache(shape.batch, context + spare + shape.steps + 3)
    for part in x[:, :context].split(PREFILL_TOKENS, 1):
        layer(part, cache=cache)
    return layer, cache, x
