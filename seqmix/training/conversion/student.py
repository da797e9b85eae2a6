"""The teacher, and the student at the start: the same weights, with reflections in place of rotations."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from seqmix.integrations import llama, pretrained
from seqmix.integrations.families import FAMILIES, check_fixed
from seqmix.integrations.tokenizer import Tokenizer
from seqmix.layers import LatentAttention, NoPEAttention, RoPEAttention, StreamMixer
from seqmix.models import HybridLM, retyping, storage
from seqmix.models.pattern import checked_indices
from seqmix.training import saved
from seqmix.training.vocabulary import Vocabulary, saved_vocabulary

_NEW = ("w_proj", "w_conv1d", "bt_proj", "g_proj")


def load_teacher(source: pretrained.Source) -> tuple[saved.Model, Vocabulary]:
    """A `HybridLM` if its family can be one, and otherwise its own transformers model with swapped mixers."""
    if storage.holds_model(Path(source)):
        teacher = saved.load(Path(source))
        return teacher, saved_vocabulary(Path(source), teacher.config.vocab_size)
    config = pretrained.read_config(source, FAMILIES)
    if config.model_type in llama.MODEL_TYPES:
        teacher = llama.from_config(source, config, torch.float32)
    else:
        from seqmix.integrations.transformers import swap_mixers
        from seqmix.integrations.transformers.swap.plain import SwappedLM

        check_fixed(source, config)  # before any weights are fetched
        teacher = SwappedLM(swap_mixers(pretrained.read_weights(source, config, torch.float32)))
    return teacher, Tokenizer(source, teacher.config.vocab_size)


def mixer_of(model: saved.Model, index: int) -> Any:
    return model.layers[index].mixer if isinstance(model, HybridLM) else model.mixer(index)


def choose_layers(teacher: saved.Model, wanted: Sequence[int] | None) -> list[int]:
    """Return the indices to convert, in order. The default is every layer with RoPE and no side stream.

    In a model that has none, it is every `nope` and `mla` layer.
    """
    types = [spec["type"] for spec in teacher.config.mixer_types]
    mixers = {index: mixer_of(teacher, index) for index in range(len(types))}
    ropes = [i for i, x in mixers.items() if isinstance(x, RoPEAttention) and not isinstance(x, StreamMixer)]
    others = [i for i, x in mixers.items() if isinstance(x, NoPEAttention | LatentAttention)]
    if wanted is None:
        if not (ropes or others):
            raise ValueError(f"the model has no rope layer to convert, only {', '.join(sorted(set(types)))}")
        return ropes or others
    for index in (chosen := checked_indices(wanted, len(types))):
        if index not in ropes + others:
            raise ValueError(
                f"layer {index} is a {types[index]} layer; only rope, nope and mla layers can be converted"
            )
    return chosen


def build_student(teacher: saved.Model, to: str, layers: Sequence[int], seed: int) -> saved.Model:
    """Return a float32 copy of `teacher` on the CPU, whose `layers` are of type `to`."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        if isinstance(teacher, HybridLM):
            return _hybrid_student(teacher, to, layers)
        from seqmix.integrations.transformers import swap_mixers

        return type(teacher)(swap_mixers(copy.deepcopy(teacher.pretrained).float(), to, layers))


def split_parameters(
    student: saved.Model, layers: Sequence[int]
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The parameters of the converted layers: those that were copied, and the new ones."""
    copied: list[nn.Parameter] = []
    new: list[nn.Parameter] = []
    for index in layers:
        for name, parameter in mixer_of(student, index).named_parameters():
            (new if name.startswith(_NEW) else copied).append(parameter)
    return copied, new


def _hybrid_student(teacher: HybridLM, to: str, layers: Sequence[int]) -> HybridLM:
    specs = list(teacher.config.mixer_types)
    for index in layers:
        specs[index] = retyping.retyped(mixer_of(teacher, index), specs[index], {"type": to})
    student = HybridLM(replace(teacher.config, layer_types=specs, layer_options=None)).float()
    converted = tuple(f"layers.{index}.mixer." for index in layers)
    kept = {name: x for name, x in teacher.state_dict().items() if not name.startswith(converted)}
    student.load_state_dict(student.state_dict() | kept)
    for index in layers:
        old, new = mixer_of(teacher, index), mixer_of(student, index)
        retyping.start_like(new, old)
        new.load_state_dict(retyping.fitting_weights(old, new), strict=False)
    return student
