"""`HybridLM`'s modules and their forward pass, called in transformers' way."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, can_return_tuple

from seqmix.integrations.transformers import initialization
from seqmix.integrations.transformers.cache import CACHE_KEYWORD, ModelCacheLayer
from seqmix.integrations.transformers.config import SeqmixConfig
from seqmix.integrations.transformers.documents import check_total, find_documents
from seqmix.layers.padding import real_tokens
from seqmix.models import rebuild
from seqmix.models.backbone import Backbone
from seqmix.models.block import Block
from seqmix.models.hybrid import HybridLM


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
        output_hidden_states: bool | int | Sequence[int] | None = None,
        cache: DynamicCache | None = None,
        # Trainer drops the columns of a data set that are not named here.
        cu_seq_lens_q: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        seq_idx: Tensor | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Take the usual arguments of a causal language model. `cache` and `past_key_values` are one.

        `position_ids` only mark where packed documents start. A cache that this call makes is filled at once
        if `use_cache=True` and gradients are off, and otherwise by the next call that is given it.
        """
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None or not (input_ids is None or inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if kwargs.get("output_attentions") or self.config.output_attentions:
            raise ValueError("output_attentions is not available: seqmix layers never form attention weights")
        if kwargs.get("is_causal", getattr(self.config, "is_causal", True)) is False:
            raise ValueError("is_causal=False is not available: seqmix layers are causal")
        shapes = self._check_layout(inputs, embedded=input_ids is None)
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache and not torch.is_grad_enabled():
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
        if packing is not None and (use_cache or past is not None):
            raise ValueError("packed documents cannot be cached; pass use_cache=False and no cache")

        wanted = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        last = min(len(self.layers), self.config.num_layers)
        chosen = _chosen_states(wanted, last + 1)
        states: dict[int, Tensor] = {}

        def run_block(index: int, x: Tensor, *rest: Any) -> Any:
            if index in chosen:
                states[index] = x
            return self._run_block(index, x, *rest)

        hidden = self._hidden_states(
            inputs if packing is None else packing.pack(inputs),
            boundaries,
            mask if packing is None else None,
            None if past is None else past.prepare(self, shapes["B"], self._run_block),
            embedded=input_ids is None,
            run_block=run_block,
        )
        if past is not None:
            past.record(input_ids, real)
        elif packing is None and self._split is None and self._wants_cache(use_cache):
            cache = DynamicCache()
            ModelCacheLayer.inside(cache).defer(inputs, real)
        states = {i: x if packing is None else packing.unpack(x) for i, x in {**states, last: hidden}.items()}
        hidden_states = tuple(states[i] if i in chosen else None for i in range(last + 1)) if chosen else None

        logits = self.lm_head(_kept(states[last], logits_to_keep))
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(
            loss=loss, logits=logits, hidden_states=hidden_states, **{CACHE_KEYWORD: cache}
        )

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        *rest: Any,
        **keywords: Any,
    ) -> None:
        """Save as any transformers model does, unless loading would build another model from the config."""
        # transformers itself describes adapters and quantised modules.
        if not (getattr(self, "_hf_peft_config_loaded", False) or getattr(self, "hf_quantizer", None)):
            rebuild.check_modules(self, HybridLM._built_on("meta", self.config._as_hybrid()))
        state_dict = rebuild.unwrapped(self.state_dict() if state_dict is None else state_dict)
        single, index = (Path(save_directory) / name for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME))
        before = _written(single), _written(index)
        super().save_pretrained(save_directory, is_main_process, state_dict, *rest, **keywords)
        # transformers leaves an earlier single file beside new shards, where it would hide them.
        if _written(single) == before[0] and _written(index) != before[1]:
            single.unlink(missing_ok=True)

    def resize_token_embeddings(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        mean_resizing: bool = True,
    ) -> nn.Embedding:
        """As for any model. Without `mean_resizing`, new rows are drawn with the old rows' deviation."""
        old = self.config.vocab_size
        embedding = super().resize_token_embeddings(new_num_tokens, pad_to_multiple_of, mean_resizing)
        if not mean_resizing and self.config.vocab_size > old:
            for weight in (embedding.weight.detach(), self.lm_head.weight.detach()):
                weight[old:].normal_().mul_(weight[:old].std())
        return embedding

    def _init_weights(self, module: nn.Module) -> None:
        """Every route of initialisation calls this on each module, after that module's children."""
        if not initialization.unfilled(module):
            return
        if isinstance(module, Block):
            for index, layer in zip(range(self.config.num_layers), self.layers, strict=False):
                if module in layer.modules():  # the layer may be a wrapper
                    rebuild.start_afresh(initialization.unfilled(module), self.config._as_hybrid(), index)
        elif not initialization.reset(module, tied=self.config.tie_word_embeddings):
            super()._init_weights(module)

    def _initialize_weights(self, module: nn.Module, *rest: Any, **keywords: Any) -> None:
        """The other argument would have transformers skip modules with no tensors of their own, as blocks."""
        if self._is_fresh:
            vars(module)["_is_hf_initialized"] = True
        super()._initialize_weights(module)

    def _get_name(self) -> str:
        """Trainer knows a causal model by this name, which a subclass, such as FSDP2's, must not change."""
        return SeqmixForCausalLM.__name__

    def _wants_cache(self, use_cache: bool | None) -> bool:
        return (self.config.use_cache if use_cache is None else use_cache) and not self._is_checkpointing()

    def _is_checkpointing(self) -> bool:
        return self.gradient_checkpointing and self.training and torch.is_grad_enabled()

    def _run_block(self, index: int, *arguments: Any) -> Any:
        if index >= self.config.num_layers:  # as in Llama, for an early exit
            return arguments[:2]
        if self._is_checkpointing() and index % self._checkpoint_every == 0:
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
        if model_kwargs.get(CACHE_KEYWORD) is not None:
            layer = ModelCacheLayer.inside(model_kwargs[CACHE_KEYWORD])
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


def _chosen_states(wanted: bool | int | Sequence[int] | None, count: int) -> list[int]:
    """`output_hidden_states` asks for all, for none, or for those at some indices."""
    if wanted is None or isinstance(wanted, bool):
        return list(range(count if wanted else 0))
    return [i % count for i in ([wanted] if isinstance(wanted, int) else wanted) if -count <= i < count]


def _kept(hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """A count of last positions; positions for all rows or for each; or a mask of the tokens."""
    if isinstance(logits_to_keep, int):
        return hidden[:, -logits_to_keep:]
    if getattr(logits_to_keep, "ndim", 1) < 2:
        return hidden[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return hidden[logits_to_keep]
    return hidden.take_along_dim(logits_to_keep[..., None], dim=1)


def _written(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None
