"""The backbone alone, with the output layer, and with a classifier, as transformers models."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.utils import can_return_tuple

from seqmix.integrations.transformers.base import SeqmixPreTrainedModel
from seqmix.integrations.transformers.cache import CACHE_KEYWORD, OwnCacheGeneration
from seqmix.integrations.transformers.calls import check_sliced_labels, check_whole_rows
from seqmix.integrations.transformers.config import SeqmixConfig
from seqmix.models.backbone import LanguageModel
from seqmix.models.config import HybridConfig
from seqmix.models.loss import IGNORED, token_losses

# What a model with a head shares with its `base_model`.
_SHARED = (
    *("embed_tokens", "layers", "norm"),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "_checkpoint_every"),
)


class SeqmixModel(SeqmixPreTrainedModel):
    """A `HybridLM` without its output layer, which returns hidden states."""

    _keys_to_ignore_on_load_unexpected: ClassVar[list[str]] = [r"^lm_head\."]

    def __init__(self, config: SeqmixConfig) -> None:
        super().__init__(config)
        self._build()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: DynamicCache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        cache: DynamicCache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Take the arguments of `SeqmixForCausalLM.forward`, less those of the output layer."""
        cache = past_key_values if cache is None else cache
        return self._decode(
            input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs
        )

    @classmethod
    def _view_of(cls, owner: SeqmixPreTrainedModel) -> "SeqmixModel":
        """A model made of `owner`'s own modules."""
        view = cls.__new__(cls)
        SeqmixPreTrainedModel.__init__(view, owner.config)
        view._is_fresh, view.supports_gradient_checkpointing = True, False
        view.post_init()  # while it is empty, so that it acts on nothing
        view._is_fresh, view.supports_gradient_checkpointing, view.training = False, True, owner.training
        for name in _SHARED:
            if hasattr(owner, name):
                setattr(view, name, getattr(owner, name))
        object.__setattr__(view, "_owner", owner)  # not as a submodule
        return view

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _SHARED and "_owner" in vars(self):
            setattr(self._owner, name, value)


class _ModelWithHead(SeqmixPreTrainedModel):
    def __init__(self, config: SeqmixConfig) -> None:
        super().__init__(config)
        self._build()

    @property
    def base_model(self) -> SeqmixModel:
        """The model below the head. It is no submodule, which would give every tensor's name a prefix."""
        return SeqmixModel._view_of(self)


class SeqmixForCausalLM(LanguageModel, _ModelWithHead, OwnCacheGeneration, GenerationMixin):
    """A `HybridLM` as a transformers model: the same modules, tensor names and logits."""

    _tied_weights_keys: ClassVar[dict[str, str]] = {"lm_head.weight": "embed_tokens.weight"}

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
        skip_logits: bool | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Take the usual arguments of a causal language model. `cache` and `past_key_values` are one.

        `position_ids` only mark where packed documents start. A cache that this call makes is filled at once
        if `use_cache=True` and gradients are off, and otherwise by the next call that is given it.

        With `skip_logits=True` the loss comes without logits, which are never held whole. That is the
        default in `Trainer`'s training steps, which are known by their `num_items_in_batch`.
        """
        if self._split is not None:
            check_sliced_labels(labels, kwargs.get("shift_labels"))
        can_skip = labels is not None and self.loss_function is ForCausalLMLoss
        if skip_logits and not can_skip:
            raise ValueError("skip_logits=True needs labels, and the model's default loss_function")
        if skip_logits is None:
            skip_logits = can_skip and self.training and kwargs.get("num_items_in_batch") is not None
        out = self._decode(
            input_ids,
            attention_mask,
            position_ids,
            past_key_values if cache is None else cache,
            inputs_embeds,
            use_cache,
            output_hidden_states=output_hidden_states,
            cu_seq_lens_q=cu_seq_lens_q,
            cu_seqlens=cu_seqlens,
            seq_idx=seq_idx,
            **kwargs,
        )
        hidden = _kept(out.last_hidden_state, logits_to_keep)
        logits, loss = None if skip_logits else self.lm_head(hidden), None
        if labels is not None and logits is None:
            loss = self._fused_loss(hidden, labels, **kwargs)
        elif labels is not None and logits is not None:
            loss = self.loss_function(logits=logits, labels=labels, vocab_size=logits.shape[-1], **kwargs)
        return CausalLMOutputWithPast(loss=loss, logits=logits, **_passed_on(out))

    def _fused_loss(
        self,
        hidden: Tensor,
        labels: Tensor,
        *,
        shift_labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = IGNORED,
        **kwargs: Any,
    ) -> Tensor:
        """What `ForCausalLMLoss` gives."""
        targets = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        is_scored = targets != ignore_index
        targets = targets.where(is_scored, IGNORED).to(hidden.device)
        total = token_losses(hidden, self.lm_head, targets, self.config.vocab_size).sum()
        count = is_scored.sum() if num_items_in_batch is None else num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def _get_name(self) -> str:
        """Trainer knows a causal model by this name, which a subclass, such as FSDP2's, must not change."""
        return SeqmixForCausalLM.__name__


class SeqmixForSequenceClassification(_ModelWithHead):
    """A classifier or reward model, which scores each row by its last token that is not padding."""

    _keys_to_ignore_on_load_unexpected: ClassVar[list[str]] = [r"^lm_head\."]
    accepts_loss_kwargs = False  # so Trainer divides the loss by the number of batches that it accumulates

    def _add_modules(self, config: HybridConfig) -> None:
        super()._add_modules(config)
        self.num_labels = self.config.num_labels
        self.score = nn.Linear(config.hidden_size, self.num_labels, bias=False)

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
        cache: DynamicCache | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        """Padding is what `attention_mask` hides, and every `config.pad_token_id`."""
        check_whole_rows(self._split)
        cache = past_key_values if cache is None else cache
        out = self._decode(input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs)
        hidden = out.last_hidden_state
        rows, tokens = hidden.shape[:2]
        columns = torch.arange(tokens, device=hidden.device).expand(rows, tokens)
        if attention_mask is not None:
            columns = columns * attention_mask[:, -tokens:].to(columns)
        if input_ids is not None and self.config.pad_token_id is not None:
            columns = columns * (input_ids != self.config.pad_token_id).to(columns)
        logits = self.score(hidden.take_along_dim(columns.amax(1)[:, None, None], dim=1)[:, 0])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutputWithPast(loss=loss, logits=logits, **_passed_on(out))


def _passed_on(out: BaseModelOutputWithPast) -> dict[str, Any]:
    return {name: getattr(out, name) for name in (CACHE_KEYWORD, "hidden_states", "attentions")}


def _kept(hidden: Tensor, logits_to_keep: int | Tensor) -> Tensor:
    """A count of last positions; positions for all rows or for each; or a mask of the tokens."""
    if isinstance(logits_to_keep, int):
        return hidden[:, -logits_to_keep:]
    if getattr(logits_to_keep, "ndim", 1) < 2:
        return hidden[:, logits_to_keep]
    if logits_to_keep.dtype == torch.bool:
        return hidden[logits_to_keep]
    return hidden.take_along_dim(logits_to_keep[..., None], dim=1)
