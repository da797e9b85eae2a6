"""A swapped language model behind `HybridLM`'s interface, for the commands and the training loop."""

import copy
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from seqmix.integrations.pretrained import explained, read_weights
from seqmix.integrations.transformers.swap import blocks
from seqmix.integrations.transformers.swap.classes import SwappedConfig, mixer_specs
from seqmix.layers import Cache
from seqmix.models import storage
from seqmix.models.loss import token_losses

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class SwappedLMConfig:
    """The contents of such a model's config.json, less what does not describe the model."""

    stored: Mapping[str, Any]

    @classmethod
    def of(cls, config: Any) -> Self:
        stored = json.loads(config.to_json_string()) | {"mixer_types": list(mixer_specs(config))}
        unstable = ("transformers_version", "architectures", "dtype")
        return cls({key: value for key, value in stored.items() if key not in unstable})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls.of(cls(stored).parsed())

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(dict(self.stored))

    def parsed(self) -> Any:
        with explained("cannot read the config"):
            return SwappedConfig.from_dict(self.to_dict())

    def write_model(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """Write what `save_pretrained` would, in the safe steps of `HybridLM.save`."""
        name = AutoModelForCausalLM._model_mapping[type(self.parsed())].__name__
        dtype = str(tensors[_HEAD].dtype).removeprefix("torch.")
        kept = {
            key: x for key, x in tensors.items() if key != _HEAD or not self.stored["tie_word_embeddings"]
        }
        storage.write_files(folder, {**self.stored, "architectures": [name], "dtype": dtype}, kept)

    vocab_size = property(lambda self: self.stored["vocab_size"])
    hidden_size = property(lambda self: self.stored["hidden_size"])
    num_layers = property(lambda self: self.stored["num_hidden_layers"])
    mixer_types = property(lambda self: self.stored["mixer_types"])
    extra = property(lambda self: self.stored)


class _Head(nn.Linear):
    """The output layer, with Gemma's cap on the logits."""

    softcap: float | None

    def forward(self, input: Tensor) -> Tensor:
        logits = super().forward(input)
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)


class SwappedLM(nn.Module):
    """The decoder and the output layer of a swapped model, which stays at hand as `pretrained`."""

    pretrained: Any

    def __init__(self, pretrained: Any) -> None:
        super().__init__()
        theirs, head = pretrained.config, pretrained.lm_head
        # A checkpoint that holds two different tensors is left untied, whatever its config says.
        theirs.tie_word_embeddings = head.weight is pretrained.model.embed_tokens.weight
        vars(self)["pretrained"], self.config = pretrained, SwappedLMConfig.of(theirs)
        self.model = pretrained.model
        self.lm_head = _Head(head.in_features, head.out_features, bias=False, device="meta")
        self.lm_head.weight = head.weight
        is_gemma = theirs.model_type.startswith("gemma")
        self.lm_head.softcap = theirs.final_logit_softcapping if is_gemma else None

    @classmethod
    def build(cls, config: SwappedLMConfig) -> Self:
        return cls(AutoModelForCausalLM.from_config(config.parsed(), dtype=torch.float32))

    @classmethod
    def load(cls, folder: Path) -> Self:
        config = SwappedLMConfig(storage.read_stored(folder))
        return cls(read_weights(folder, config.parsed(), "auto"))

    def save(self, folder: str | os.PathLike[str]) -> None:
        self.config.write_model(Path(folder), self.state_dict())

    def forward(
        self, input_ids: Tensor, *, targets: Tensor | None = None, cu_seqlens: None = None, **call: Any
    ) -> Tensor:
        hidden = self.backbone(input_ids, **call)
        if targets is None:
            return self.lm_head(hidden)
        return token_losses(hidden, self.lm_head, targets, self.config.vocab_size)

    def backbone(self, input_ids: Tensor, **call: Any) -> Tensor:
        return self.model.backbone(input_ids, **call)

    def new_cache(self, *arguments: Any, **keywords: Any) -> Cache:
        return self.model.new_cache(*arguments, **keywords)

    def mixer(self, index: int) -> Any:
        return blocks.mixer_of(self.layers[index])

    layers = property(lambda self: self.model.layers)
    _hidden_states = property(lambda self: self.model._hidden_states)
    _check_layout = property(lambda self: self.model._check_layout)
