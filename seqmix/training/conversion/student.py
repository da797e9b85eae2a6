"""The student at the start: the teacher's weights, with reflections in place of rotations."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers import PaTHAttention, PaTHFoXAttention, RotaryEmbedding
from seqmix.layers.options import whole_number
from seqmix.layers.registry import type_options
from seqmix.models import HybridConfig, HybridLM
from seqmix.models.pattern import LayerSpec

# Chosen by how closely three layers of SmolLM2-135M then learn to match their teachers.
_BETA_BIAS = -1.5  # beta = 0.36
_GATE_BIAS = 4.0  # a half-life of 38 tokens
_FREQUENCY_POWER = 0.25

_NEW = ("w_proj", "w_conv1d", "bt_proj", "g_proj")


def choose_layers(config: HybridConfig, wanted: Sequence[int] | None) -> list[int]:
    """Return the indices to convert, in order: by default, of every `rope` layer."""
    types = [spec["type"] for spec in config.mixer_types]
    if wanted is None:
        if "rope" not in types:
            raise ValueError(f"the model has no rope layer to convert, only {', '.join(sorted(set(types)))}")
        return [index for index, name in enumerate(types) if name == "rope"]
    if isinstance(wanted, str) or not isinstance(wanted, Sequence) or not wanted:
        raise ValueError(f"layers must be a list of one or more indices, got {wanted!r}")
    for index in wanted:
        if whole_number("each of layers", index) >= len(types):
            raise ValueError(f"there is no layer {index}; the model has layers 0 to {len(types) - 1}")
        if types[index] != "rope":
            raise ValueError(
                f"layer {index} is a {types[index]} layer, and only rope layers can be converted"
            )
    return sorted(set(map(int, wanted)))


def build_student(teacher: HybridLM, to: str, layers: Sequence[int], seed: int) -> HybridLM:
    """Return a float32 copy of `teacher` on the CPU, whose `layers` are of type `to`."""
    specs = teacher.config.mixer_types
    converted = [_as_path(spec, to) if index in layers else spec for index, spec in enumerate(specs)]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        student = HybridLM(replace(teacher.config, layer_types=converted, layer_options=None)).float()
    weights = teacher.state_dict()
    for index in layers:
        for norm in ("q_norm", "k_norm") if specs[index]["qk_norm"] else ():
            prefix = f"layers.{index}.mixer"
            weights[f"{prefix}.maybe_{norm}.weight"] = weights.pop(f"{prefix}.{norm}.weight")
        _start(student.get_submodule(f"layers.{index}.mixer"), specs[index])
    student.load_state_dict(student.state_dict() | weights)
    return student


def split_parameters(
    student: HybridLM, layers: Sequence[int]
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The parameters of the converted layers: those that were copied, and the new ones."""
    copied: list[nn.Parameter] = []
    new: list[nn.Parameter] = []
    for index in layers:
        for name, parameter in student.get_submodule(f"layers.{index}.mixer").named_parameters():
            (new if name.startswith(_NEW) else copied).append(parameter)
    return copied, new


def _as_path(rope: LayerSpec, to: str) -> LayerSpec:
    shared = type_options(to)
    return {name: value for name, value in rope.items() if name in shared} | {"type": to}


@torch.no_grad()
def _start(layer: nn.Module, rope: LayerSpec) -> None:
    """Make the reflections scramble the channels that RoPE turns fast, and spare those that it turns slowly.

    A channel's share of `w` sets how soon a key fades from it, as its frequency set how soon a key went out
    of phase. The slow channels, by which the teacher finds distant tokens, keep their meaning.
    """
    assert isinstance(layer, PaTHAttention)
    shares = _frequencies(rope, layer.head_dim) ** _FREQUENCY_POWER
    layer.w_conv1d.weight.zero_()[:, 0, -1] = shares.repeat(layer.num_kv_heads)
    layer.bt_proj.weight.zero_()
    layer.bt_proj.bias.fill_(_BETA_BIAS)
    if isinstance(layer, PaTHFoXAttention):
        layer.g_proj.weight.zero_()
        layer.g_proj.bias.fill_(_GATE_BIAS)


def _frequencies(rope: LayerSpec, head_dim: int) -> Tensor:
    """Of each channel, before any scaling. A channel that does not turn counts as the slowest."""
    rotary = RotaryEmbedding(head_dim, rope_base=rope["rope_base"], rope_fraction=rope["rope_fraction"])
    turning = rotary.frequencies(torch.device("cpu")).float().repeat(2)
    return F.pad(turning, (0, head_dim - len(turning)), value=1 / rotary.base)
