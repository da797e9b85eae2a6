"""A causal language model whose blocks may each use a different layer type."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from seqmix.layers.base import reset_children
from seqmix.layers.cache import Cache
from seqmix.models import generation, rebuild, storage
from seqmix.models.backbone import LanguageModel
from seqmix.models.config import HybridConfig
from seqmix.models.loss import IGNORED, token_losses


class HybridLM(LanguageModel):
    """An embedding, the pre-norm blocks that `config` describes, a final norm and an output layer."""

    config: HybridConfig

    def __init__(self, config: HybridConfig) -> None:
        super().__init__()
        if not isinstance(config, HybridConfig):
            raise TypeError(f"config must be a HybridConfig, got {type(config).__name__}")
        self.config = config
        self._add_modules(config)
        self.register_load_state_dict_post_hook(_tie_again)

    def reset_parameters(self) -> None:
        """Initialise every parameter and buffer, as is needed after `to_empty`."""
        for index, block in zip(range(self.config.num_layers), self.layers, strict=False):
            if rebuild.has_foreign_parts(block):  # which may have no `reset_parameters`
                rebuild.start_afresh(rebuild.named_tensors(block), self.config, index)
        reset_children(self)

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Map `input_ids` `[batch, time]` to next-token logits `[batch, time, vocab_size]`.

        Given `targets` `[batch, time]`, the token that follows each input, return each one's cross-entropy
        instead, without holding the logits of a large batch. It is 0 on padding and for a target of -100.

        The other keywords are those of `SequenceMixer.forward`. Padding may hold any id, and its logits
        are 0.
        """
        if targets is not None:
            self._check_layout(input_ids).check("targets", targets, "B T", (torch.int64, torch.int32))
        hidden = self.backbone(input_ids, cu_seqlens=cu_seqlens, attention_mask=attention_mask, cache=cache)
        if targets is None:
            return self.lm_head(hidden)
        if attention_mask is not None:
            targets = targets.where(attention_mask.bool(), IGNORED)
        elif cu_seqlens is not None:
            columns = torch.arange(targets.shape[1], device=targets.device)
            targets = targets.where(columns < cu_seqlens[-1], IGNORED)
        return token_losses(hidden, self.lm_head, targets, self.config.vocab_size)

    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int = 32,
        *,
        attention_mask: Tensor | None = None,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: int | Sequence[int] | None = None,
        generator: torch.Generator | None = None,
        cuda_graph: bool = True,
    ) -> Tensor:
        """Continue each row of `input_ids` `[batch, time]`, and return it followed by the new tokens.

        Args:
            input_ids: The prompts, each of at least one real token.
            max_new_tokens: How many tokens to add, unless every row ends sooner.
            attention_mask: As for `forward`. Padding stays where it is in the result.
            temperature: 0 takes the likeliest token. Above 0, logits are divided by it and sampled.
            top_k: Sample from this many of the likeliest tokens.
            top_p: Of those, sample from the fewest whose probabilities add up to this.
            eos_token_id: A token, or a list. A row that produces one has ended, and is then filled with the
                first.
            generator: The source of randomness, on the model's device. The default is torch's own.
            cuda_graph: On a CUDA device, replay the step as a graph.
        """
        sampler = generation.Sampler(temperature, top_k, top_p, generator)
        new = generation.generate_tokens(
            self, input_ids, attention_mask, max_new_tokens, sampler, eos_token_id, cuda_graph
        )
        return torch.cat([input_ids, *(token.to(input_ids.dtype) for token in new)], dim=1)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write config.json and model.safetensors into `folder`.

        If the save is interrupted, `load` finds either the earlier model or this one. Other files in the
        folder are kept, and files of those two names that are not a seqmix model are never overwritten.

        Raises:
            ValueError: The model is sharded, or `load` would build another model from the config. Nothing
                has been written.
        """
        if any(hasattr(parameter, "full_tensor") for parameter in self.parameters()):
            raise ValueError(
                "cannot save a sharded model; load get_model_state_dict(model, "
                "options=StateDictOptions(full_state_dict=True)) into a plain one, and save that"
            )
        tensors, rebuilt = rebuild.unwrapped(self.state_dict()), HybridLM._built_on("meta", self.config)
        storage.check_weights(rebuild.MISMATCH, tensors, rebuilt.state_dict())
        rebuild.check_modules(self, rebuilt)
        storage.write_model(Path(folder), self.config, tensors)

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, device: torch.device | str = "cpu") -> Self:
        """Read a model that `save` or transformers wrote. Each tensor keeps the dtype it was saved in."""
        folder = Path(folder)
        config = storage.read_config(folder)
        storage.check_depth(folder, config.num_layers)
        saved, problem = storage.read_weights(folder), storage.mismatch_in(folder)
        if config.tie_word_embeddings:
            saved = storage.complete_tie(problem, saved)
        with storage.reading(folder / storage.CONFIG):
            expected = cls._built_on("meta", config).state_dict()
        storage.check_weights(problem, saved, expected)
        # The one on the meta device will not do: a user's layer may hold tensors that are in no state_dict.
        model = cls._built_on("cpu", config).to(saved["embed_tokens.weight"].dtype)
        for name, tensor in model.state_dict(keep_vars=True).items():
            tensor.data = tensor.data.to(saved[name].dtype)
        model.load_state_dict(saved)
        return model.to(device)

    @classmethod
    def _built_on(cls, device: str, config: HybridConfig) -> Self:
        with torch.random.fork_rng(devices=[]), torch.device(device):
            return cls(config)


def _tie_again(model: HybridLM, incompatible_keys: object) -> None:
    """`load_state_dict(assign=True)` makes a new parameter for each use of a tied one."""
    model._tie()
