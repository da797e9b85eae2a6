"""The arguments of a transformers decoder, read into seqmix's terms: padding, documents and the cache."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from seqmix.integrations.transformers.cache import ModelCacheLayer
from seqmix.integrations.transformers.documents import check_total, find_documents
from seqmix.layers.padding import Packing, TokenSplit, real_tokens
from seqmix.models.backbone import Backbone
from seqmix.ops.checks import Shapes


@dataclass
class Call:
    """One call of a decoder.

    Attributes:
        inputs: The ids, or if `embedded` their embeddings.
        mask: False on the padding of `inputs`. None if no mask was given.
        real: The same, and never None.
        packing: The batch as one row, if any of its rows holds several documents.
        boundaries: The documents of that row, or under context parallelism of all the ranks' slices.
        past: The one layer of `cache`.
    """

    inputs: Tensor
    embedded: bool
    shapes: Shapes
    mask: Tensor | None
    real: Tensor
    packing: Packing | None
    boundaries: Tensor | None
    cache: DynamicCache | None
    past: ModelCacheLayer | None
    split: TokenSplit | None

    @classmethod
    def read(
        cls,
        model: Backbone,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: DynamicCache | None,
        inputs_embeds: Tensor | None,
        use_cache: bool | None,
        /,
        **others: Any,
    ) -> Self:
        """Check the arguments. `others` are the call's further keywords."""
        inputs, split = inputs_embeds if input_ids is None else input_ids, model._split
        if inputs is None or not (input_ids is None or inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        if others.get("is_causal", getattr(model.config, "is_causal", True)) is False:
            raise ValueError("is_causal=False is not available: seqmix layers are causal")
        shapes = model._check_layout(inputs, embedded=input_ids is None)
        if cache is None and use_cache and not torch.is_grad_enabled():
            cache = DynamicCache()
        past = None if cache is None else ModelCacheLayer.inside(cache)
        if past is not None and attention_mask is not None:
            attention_mask = past.new_part(attention_mask, shapes["T"])
        mask = real_tokens(shapes, None, attention_mask)
        real = inputs.new_ones(inputs.shape[:2], dtype=torch.bool) if mask is None else mask
        flash, seq_idx = others.get("cu_seq_lens_q"), others.get("seq_idx")
        boundaries, packing = others.get("cu_seqlens") if flash is None else flash, None
        if split is None:
            packing = find_documents(real, boundaries, seq_idx, position_ids)
            boundaries = None if packing is None else packing.cu_seqlens
        else:
            _check_slice(boundaries, seq_idx, position_ids)
            if flash is not None:  # One slice's own would turn the other slices into padding.
                check_total(flash, real.sum() * split.ranks)
        if packing is not None and (use_cache or past is not None):
            raise ValueError("packed documents cannot be cached; pass use_cache=False and no cache")
        return cls(inputs, input_ids is None, shapes, mask, real, packing, boundaries, cache, past, split)

    def finish(self, wants_cache: bool) -> DynamicCache | None:
        """Note that the call has ended well, and return the cache that continues it."""
        if self.past is not None:
            self.past.record(None if self.embedded else self.inputs, self.real)
        elif self.packing is None and self.split is None and wants_cache:
            self.cache = DynamicCache()
            ModelCacheLayer.inside(self.cache).defer(self.inputs, self.real)
        return self.cache


def check_sliced_labels(labels: Tensor | None, shift_labels: Tensor | None) -> None:
    """For a language model under context parallelism."""
    if labels is not None and shift_labels is None:
        raise ValueError(
            "under context parallelism labels need shift_labels beside them, shifted before slicing: "
            "a slice's last target is on the next rank"
        )


def check_whole_rows(split: TokenSplit | None) -> None:
    """For a sequence classifier, which would score each slice as if it were the row."""
    if split is not None:
        raise ValueError(
            "a sequence classifier needs each row's last token, which context parallelism gives to one rank; "
            "call context_parallel(model, None) first"
        )


def _check_slice(boundaries: Tensor | None, seq_idx: Tensor | None, position_ids: Tensor | None) -> None:
    """Refuse what would need the other ranks' tokens. No value is read, so every rank refuses alike."""
    for name, marks in (("seq_idx", seq_idx), ("position_ids", position_ids)):
        if boundaries is None and marks is not None:
            raise ValueError(
                f"under context parallelism a slice of {name} cannot show where documents start; "
                "give the whole row's cu_seqlens, or leave it out"
            )
