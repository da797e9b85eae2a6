"""Starting a layer of one type from a trained layer of another."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers import (
    LatentAttention,
    PaTHAttention,
    PaTHFoXAttention,
    RotaryEmbedding,
    SequenceMixer,
    SoftmaxMixer,
)
from seqmix.layers.registry import type_options
from seqmix.models.pattern import LayerSpec

# Chosen by how closely three layers of SmolLM2-135M then learn to match their teachers.
_BETA_BIAS = -1.5  # beta = 0.36
_GATE_BIAS = 4.0  # a half-life of 38 tokens
_FREQUENCY_POWER = 0.25
# In place of a layer with no rotation, the reflections start nearly off.
_NO_ROPE_BETA_BIAS = -5.0  # beta = 0.013


def is_softmax(layer: nn.Module) -> bool:
    return isinstance(layer, SoftmaxMixer | LatentAttention)


def retyped(layer: SequenceMixer, spec: LayerSpec, into: Mapping[str, Any]) -> LayerSpec:
    """The type and options of `into`, with those of `layer`'s `spec` that the type has too."""
    known, usual = type_options(into["type"]), SoftmaxMixer.default_options()
    # A subclass may have fixed some itself, and then they are not in its spec.
    options = {**spec, **(layer._shared_options if isinstance(layer, SoftmaxMixer) else {})}
    kept = {name: x for name, x in options.items() if name in known and x != usual.get(name)}
    return kept | dict(into)


def fitting_weights(old: SequenceMixer, new: SequenceMixer) -> dict[str, Tensor]:
    """The parameters of `old` that have a place in `new`, under their names there."""
    renamed: dict[str, str] = {}
    if isinstance(old, SoftmaxMixer) and isinstance(new, SoftmaxMixer):
        renamed = dict(zip(old.norm_names, new.norm_names, strict=True))
        renamed |= {old.gate_name: new.gate_name} if old._output_gate else {}
    shapes = {name: x.shape for name, x in new.named_parameters()}
    found: dict[str, Tensor] = {}
    weights: dict[str, Tensor] = dict(old.named_parameters())
    if isinstance(old, LatentAttention) and isinstance(new, SoftmaxMixer):
        weights |= _multiplied_out(old)
    for name, x in weights.items():
        owner, dot, rest = name.partition(".")
        if shapes.get(name := renamed.get(owner, owner) + dot + rest) == x.shape:
            found[name] = x
    return found


@torch.no_grad()
def start_like(new: nn.Module, old: nn.Module) -> None:
    """Give the weights that only PaTH has the start values with which it learns to do as `old` does.

    The reflections scramble the channels that RoPE turns fast, and spare those that it turns slowly. A
    channel's share of `w` sets how soon a key fades from it, as its frequency set how soon a key went out of
    phase. The slow channels, by which the old layer finds distant tokens, keep their meaning.
    """
    if not isinstance(new, PaTHAttention):
        return
    rotary = getattr(old, "rotary", None)
    has_rope = isinstance(old, SoftmaxMixer) and isinstance(rotary, RotaryEmbedding)
    shares = _frequencies(rotary, new.head_dim) ** _FREQUENCY_POWER if has_rope else torch.ones(new.head_dim)
    new.w_conv1d.weight.zero_()[:, 0, -1].copy_(shares.repeat(new.num_kv_heads))
    new.bt_proj.weight.zero_()
    new.bt_proj.bias.fill_(_BETA_BIAS if has_rope else _NO_ROPE_BETA_BIAS)
    if isinstance(new, PaTHFoXAttention):
        new.g_proj.weight.zero_()
        new.g_proj.bias.fill_(_GATE_BIAS)


@torch.no_grad()
def _multiplied_out(layer: LatentAttention) -> dict[str, Tensor]:
    """Full projections near to `layer`'s. Each norm becomes its factor on an input of unit variance."""

    def product(up: nn.Module, norm: nn.Module, down: Tensor) -> Tensor:
        factors: Any = up.weight, norm.weight
        size = down.float().square().sum(1).mean().sqrt()
        return ((factors[0].float() * factors[1].float() / size) @ down.float()).to(down.dtype)

    down, shared = layer.kv_a_proj_with_mqa.weight.split([layer.kv_lora_rank, layer.rope_dim])
    both = product(layer.kv_b_proj, layer.kv_a_layernorm, down).unflatten(0, (layer.num_heads, -1))
    own, v = both.split([layer.head_dim - layer.rope_dim, layer.head_v_dim], 1)
    k = torch.cat([own, shared.expand(layer.num_heads, -1, -1)], 1)
    found = {"k_proj.weight": k.flatten(0, 1), "v_proj.weight": v.flatten(0, 1)}
    if layer.q_lora_rank is not None:
        found["q_proj.weight"] = product(layer.q_b_proj, layer.q_a_layernorm, layer.q_a_proj.weight)
    return found


def _frequencies(rotary: Any, head_dim: int) -> Tensor:
    """Of each channel, before any scaling. A channel that does not turn counts as the slowest."""
    plain = RotaryEmbedding(2 * rotary.pairs, rope_base=rotary.base)
    turning = plain.frequencies(torch.device("cpu")).float().repeat(2)
    return F.pad(turning, (0, head_dim - len(turning)), value=1 / rotary.base)
