"""`HybridLM`'s modules and their forward pass, called in transformers' way."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, can_return_tuple

from seqmix.integrations.transformers.cache import ModelCacheLayer
from seqmix.integrations.transformers.config import SeqmixConfig
from seqmix.integrations.transformers.documents import check_total, find_documents
from seqmix.layers.padding import real_tokens
from seqmix.models.backbone import Backbone
from seqmix.models.hybrid import HybridLM

# transformers has renamed this keyword and field.
_RENAMED = any(field.name == "cache" for field in dataclasses.fields(CausalLMOutputWithPast))
_CACHE = "cache" if _RENAMED else "past_key_values"


class SeqmixForCausalLM(Backbone, PreTrainedModel, GenerationMixin):
    """A `HybridLM` as a transformers model: the same modules, tensor names and logits."""

    post_init: Callable[[], None]
    loss_function: Callable[..., Tensor]
    _gradient_checkpointing_func: Callable[..., Any]

    config_class = SeqmixConfig
    supports_gradient_checkpointing = True
    _no_split_modules: ClassVar[list[str]] = ["Block"]
    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "embed_tokens.weight"}

    def __init__(self, config: SeqmixConfig) -> None:
        super().__init__(config)
        self._add_modules(config._as_hybrid())
        self.gradient_checkpointing = False
        self._is_fresh = True  # so that `post_init` does not initialise everything a second time
        self.post_init()
        self._is_fresh = False

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: DynamicCache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        cache: DynamicCache | None = None,
        # Trainer drops the columns of a data set that are not named here.
        cu_seq_lens_q: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Take the usual arguments of a causal language model. `cache` and `past_key_values` are one.

        `position_ids` only mark where packed documents start. A cache is made only if `use_cache=True`,
        because a cached call cannot be backpropagated through.
        """
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None or not (input_ids is None or inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if kwargs.get("output_attentions") or self.config.output_attentions:
            raise ValueError("output_attentions is not available: seqmix layers never form attention weights")
        shapes = self._check_layout(inputs, embedded=input_ids is None)
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache:
            cache = DynamicCache()
        past = None if cache is None else ModelCacheLayer.inside(cache)
        if past is not None and attention_mask is not None:
            attention_mask = past.new_part(attention_mask, shapes["T"])
        mask = real_tokens(shapes, None, attention_mask)
        real = inputs.new_ones(inputs.shape[:2], dtype=torch.bool) if mask is None else mask
        boundaries, packing = cu_seqlens if cu_seq_lens_q is None else cu_seq_lens_q, None
        if self._split is None:
            packing = find_documents(real, boundaries, seq_idx, position_ids)
            boundaries = None if packing is None else packing.cu_seqlens
        else:
            _check_slice(boundaries, seq_idx, position_ids, labels, kwargs.get("shift_labels"))
            if cu_seq_lens_q is not None:  # One slice's own would turn the other slices into padding.
                check_total(cu_seq_lens_q, real.sum() * self._split.ranks)
        if packing is not None and past is not None:
            raise ValueError("packed documents cannot be cached; pass use_cache=False and no cache")

        keep_states = (
            self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        )
        states: list[Tensor] = []

        def run_block(index: int, x: Tensor, *rest: Any) -> Any:
            if keep_states:
                states.append(x)
            return self._run_block(index, x, *rest)

        hidden = self._hidden_states(
            inputs if packing is None else packing.pack(inputs),
            boundaries,
            mask if packing is None else None,
            None if past is None else past.prepare(self, shapes["B"]),
            embedded=input_ids is None,
            run_block=run_block,
        )
        if past is not None:
            past.record(input_ids, real)
        states = [x if packing is None else packing.unpack(x) for x in (*states, hidden)]

        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(states[-1][:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=tuple(states) if keep_states else None, **{_CACHE: cache}
        )

    def save_pretrained(self, save_directory: str | os.PathLike[str], *rest: Any, **keywords: Any) -> None:
        """transformers leaves an earlier single file beside new shards, where it would hide them."""
        single, index = (Path(save_directory) / name for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
        before = _written(single), _written(index)
        super().save_pretrained(save_directory, *rest, **keywords)
        if _written(single) == before[0] and _written(index) != before[1]:
            single.unlink(missing_ok=True)

    def initialize_weights(self) -> None:
        """Give each tensor that no checkpoint has filled its value in a new `HybridLM`.

        transformers builds on the meta device, so these include buffers that are in no state_dict.
        Resetting the layers in place would overwrite loaded weights too.
        """
        unfilled = {} if self._is_fresh else dict(_unfilled(self))
        if not unfilled:
            return
        with torch.no_grad(), torch.device("cpu"):
            for name, fresh in _unfilled(HybridLM(self.config._as_hybrid())):
                if name in unfilled:
                    unfilled[name].copy_(fresh)

    def _run_block(self, index: int, *arguments: Any) -> Any:
        learning = self.training and torch.is_grad_enabled()
        if self.gradient_checkpointing and learning and index % self._checkpoint_every == 0:
            return self._gradient_checkpointing_func(self.layers[index], *arguments)
        return self.layers[index](*arguments)

    def _set_gradient_checkpointing(
        self,
        enable: bool = True,
        gradient_checkpointing_func: Callable[..., Any] = checkpoint,
        every_n_layers: int = 1,
    ) -> None:
        super()._set_gradient_checkpointing(enable, gradient_checkpointing_func)
        self._checkpoint_every = every_n_layers

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *rest: Any, **keywords: Any
    ) -> None:
        """Put our layer in at once: assisted decoding says how far it will crop before the first call."""
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"a seqmix model has its own cache, so cache_implementation must be None or 'dynamic', "
                f"got {generation_config.cache_implementation!r}"
            )
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *rest, **keywords)
        if model_kwargs.get(_CACHE) is not None:
            layer = ModelCacheLayer.inside(model_kwargs[_CACHE])
            if generation_config.is_assistant:
                layer.activate_past_recording(generation_config.num_assistant_tokens)


def _check_slice(
    boundaries: Tensor | None,
    seq_idx: Tensor | None,
    position_ids: Tensor | None,
    labels: Tensor | None,
    shift_labels: Tensor | None,
) -> None:
    """Refuse what would need the other ranks' tokens. No value is read, so every rank refuses alike."""
    for name, marks in (("seq_idx", seq_idx), ("position_ids", position_ids)):
        if boundaries is None and marks is not None:
            raise ValueError(
                f"under context parallelism a slice of {name} cannot show where documents start; "
                "give the whole row's cu_seqlens, or leave it out"
            )
    if labels is not None and shift_labels is None:
        raise ValueError(
            "under context parallelism labels need shift_labels beside them, shifted before slicing: "
            "a slice's last target is on the next rank"
        )


def _written(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _unfilled(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers that hold values, less those that transformers has marked as filled."""
    for name, x in itertools.chain(model.named_parameters(), model.named_buffers()):
        owner = model.get_submodule(name.rpartition(".")[0])
        if not (x.is_meta or any(getattr(part, "_is_hf_initialized", False) for part in (owner, x))):
            yield name, x
