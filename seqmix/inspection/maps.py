"""The attention map of each layer that a call runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from seqmix.inspection.probe import Probe
from seqmix.layers.base import SequenceMixer, Tokens
from seqmix.layers.cache import Cache
from seqmix.layers.padding import BatchMetadata, clear_padding


@dataclass(frozen=True)
class AttentionMap:
    """What one layer did with its input. The tensors have no gradient, and are 0 on padding.

    There is a key for each token. `delta_product` has one for each step, so `num_steps` in a row.

    Attributes:
        name: The layer's name in the module, such as `"layers.0.mixer"`.
        weights: `[batch, heads, time, keys]`, from each query to each key. A recurrent type's have either
            sign and any sum. None if the layer's `mix` does not give a weighted sum of values.
        values: What the weights apply to, `[batch, keys, heads, dim]`, after any convolution. Grouped heads
            are repeated.
        g: The log forget gate, `[batch, keys, heads]`, or None if there is none. A gate for each channel has
            one more axis, here and in `beta`.
        beta: The strength of each reflection or write, `[batch, keys, heads]`, or None if there is none.
            Grouped heads are repeated.
    """

    name: str
    weights: Tensor | None
    values: Tensor | None
    g: Tensor | None
    beta: Tensor | None


def attention_maps(module: nn.Module, /, *args: Any, **kwargs: Any) -> list[AttentionMap]:
    """Call `module(*args, **kwargs)`, and return a map for each seqmix layer, in the order that they ran.

    `module` is a layer, a `HybridLM` or any module that holds layers.
    """
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), record_attention_maps(module) as maps:
        module(*args, **kwargs)
    return maps


@contextmanager
def record_attention_maps(module: nn.Module) -> Iterator[list[AttentionMap]]:
    """Yield a list that gains a map whenever a layer of `module` runs. Results and gradients are unchanged.

    It is `attention_maps` for a call that you make yourself.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    layers = {layer: name for name, layer in module.named_modules() if isinstance(layer, SequenceMixer)}
    if not layers:
        raise ValueError(f"this {type(module).__name__} holds no seqmix layer")
    maps: list[AttentionMap] = []
    for layer, name in layers.items():
        layer._observers = (*layer._observers, partial(_observe, maps, name, layer))
    try:
        yield maps
    finally:
        for layer in layers:
            layer._observers = layer._observers[:-1]


@torch.compiler.disable
@torch.no_grad()
def _observe(
    maps: list[AttentionMap],
    name: str,
    layer: SequenceMixer,
    tokens: Tokens,
    metadata: BatchMetadata,
    cache: Cache | None,
) -> None:
    if layer._split is not None:
        raise ValueError("attention maps need whole sequences; call context_parallel(module, None) first")
    if layer._shard[1] > 1:
        raise ValueError("attention maps need every head, but tensor parallelism leaves this rank a share")
    if cache is not None and cache.lengths.any():
        raise ValueError(
            "attention maps need whole sequences, but the cache holds earlier tokens; "
            "run with no cache, which in transformers' generate is use_cache=False"
        )
    device = tokens[0].device
    # Dropout, as in an adapter, must draw for the layer's own pass what it would have drawn.
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        maps.append(_map_of(name, layer, tokens, metadata))


def _map_of(name: str, layer: SequenceMixer, tokens: Tokens, metadata: BatchMetadata) -> AttentionMap:
    real, packing, varlen = metadata.real, metadata.packing, metadata.varlen
    (rows, time), device = tokens[0].shape[:2], tokens[0].device
    if packing is not None:
        tokens = [packing.pack(x) for x in tokens]
    context = layer._mix_context(tokens[0], varlen=varlen)
    probe = Probe(layer.mix if layer.unpad else layer._guarded_mix, layer._to_heads(tokens, context), context)
    _, packed_time, heads, _ = probe.mixed.shape

    def steps_of(x: Tensor) -> int:
        return x.shape[1] // packed_time if packed_time else 1

    def as_given(x: Tensor) -> Tensor:
        """From the layout in which `mix` ran, with any number of steps for a token."""
        x = x.unflatten(1, (packed_time, steps_of(x)))
        x = clear_padding(x if packing is None else packing.unpack(x), real).flatten(1, 2)
        return x.repeat_interleave(max(heads // x.shape[2], 1), dim=2) if x.ndim > 2 else x

    g, beta = (None if (x := probe.named(key)) is None else as_given(x) for key in ("g", "beta"))
    if (site := probe.find_values()) is None:
        return AttentionMap(name, None, None, g, beta)
    steps = steps_of(values := probe.tensors[site])
    key = torch.arange(time * steps, device=device).view(time, steps).expand(rows, -1, -1)
    key = (key if packing is None else packing.pack(key)).flatten(1)
    weights = rearrange(as_given(probe.weights(site, key, time * steps)), "b t h s -> b h t s")
    return AttentionMap(name, weights, as_given(values), g, beta)
