"""A stock decoder with seqmix layers: its own pass, with seqmix's padding, documents and cache."""

import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache
from transformers.utils import can_return_tuple

from seqmix.inspection import AttentionMap, record_attention_maps
from seqmix.integrations.transformers import initialization
from seqmix.integrations.transformers.cache import CACHE_KEYWORD
from seqmix.integrations.transformers.calls import Call
from seqmix.integrations.transformers.swap import blocks
from seqmix.layers import Cache, SequenceMixer
from seqmix.layers.cache import run_cached
from seqmix.layers.padding import BatchMetadata, clear_padding
from seqmix.models import rebuild
from seqmix.models.backbone import Backbone
from seqmix.models.pattern import build_mixer

# The stock pass takes a mask of four axes as it is, and builds no positions if it is given some.
_UNREAD = {
    "attention_mask": torch.empty(0, 0, 0, 0, device="cpu"),
    "position_ids": torch.empty(1, 0, device="cpu"),
    "use_cache": False,
    "output_attentions": False,
    "return_dict": True,
}


class NoRotation(nn.Module):
    """In place of the decoder's table of rotations. Each layer turns its own heads."""

    def forward(self, *arguments: Any, **keywords: Any) -> None:
        return None


class SwappedDecoder(Backbone):
    """The first base of such a decoder's class. The stock class is the last."""

    gradient_checkpointing: bool

    __call__ = nn.Module.__call__  # `speed_up` replaces the stock class's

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
    ) -> Any:
        """Take the stock decoder's arguments. `position_ids` only mark where packed documents start."""
        cache = past_key_values if cache is None else cache
        call = Call.read(
            self, input_ids, attention_mask, position_ids, cache, inputs_embeds, use_cache, **kwargs
        )
        metadata = self._metadata_of(call, position_ids)
        prepared = None if call.past is None else call.past.prepare(self, len(call.inputs))
        has_maps = kwargs.get("output_attentions")
        has_maps = self.config.output_attentions if has_maps is None else has_maps
        recording: AbstractContextManager[list[AttentionMap]]
        recording = record_attention_maps(self) if has_maps else nullcontext([])
        with recording as maps:
            out = self._run(call.inputs, call.embedded, metadata, prepared, kwargs)
        is_checkpointing = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        wants_cache = self.config.use_cache if use_cache is None else use_cache
        cache = call.finish(wants_cache and not is_checkpointing)
        attentions = tuple(found.weights for found in maps) if has_maps else None
        return dataclasses.replace(out, attentions=attentions, **{CACHE_KEYWORD: cache})

    def _hidden_states(
        self,
        inputs: Tensor,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
        *,
        embedded: bool = False,
        run_block: Callable[..., Any] | None = None,
    ) -> Tensor:
        shapes = self._check_layout(inputs, embedded)
        metadata = self._metadata(inputs, shapes, cu_seqlens, attention_mask, cache is not None)
        return self._run(inputs, embedded, metadata, cache, {}).last_hidden_state

    def _metadata_of(self, call: Call, position_ids: Tensor | None) -> list[BatchMetadata]:
        """The blocks see the batch as it was given, so each mixer packs its documents itself."""
        mask = call.mask
        if call.split is None and not torch.compiler.is_compiling():
            _check_no_gaps(position_ids, call.real)
            mask = None if mask is None or mask.all() else mask  # which saves each layer its masking
        if call.packing is None:
            return self._metadata(call.inputs, call.shapes, call.boundaries, mask, call.past is not None)
        packed = call.packing.pack(call.inputs)
        shapes = self._check_layout(packed, call.embedded)
        metadata = self._metadata(packed, shapes, call.boundaries, None, False)
        packing = None if mask is None and len(call.inputs) == 1 else call.packing
        return [each._replace(real=mask, packing=packing) for each in metadata]

    def _run(
        self,
        inputs: Tensor,
        embedded: bool,
        metadata: Sequence[BatchMetadata],
        cache: Cache | None,
        keywords: dict[str, Any],
    ) -> Any:
        real, stock_pass, outputs = metadata[0].real, super().forward, []
        inputs = clear_padding(inputs, real)
        inputs = inputs if embedded else self.embed_tokens(inputs)

        def run_blocks() -> Tensor:
            shared = blocks.Pass(metadata, cache)
            call = keywords | _UNREAD | {blocks.PASS_KEYWORD: shared}
            outputs.append(stock_pass(inputs_embeds=inputs, **call))
            shared.end()
            return clear_padding(outputs[0].last_hidden_state, real)

        if cache is None:
            hidden = run_blocks()
        else:
            [hidden] = run_cached(self, cache, [inputs], real, lambda decode: [run_blocks()])
        outputs[0].last_hidden_state = hidden
        return outputs[0]

    def _initialize_weights(self, module: nn.Module, *rest: Any, **keywords: Any) -> None:
        """The stock code does not know how a layer starts. It calls this after each module's children."""
        if isinstance(module, SequenceMixer) and not getattr(module, "_is_hf_initialized", False):
            if unfilled := initialization.unfilled(module):
                with torch.device("cpu"):
                    fresh = build_mixer(vars(module)["_spec"], module.hidden_size)
                rebuild.copy_from(fresh, unfilled)
            vars(module)["_is_hf_initialized"] = True
        else:
            super()._initialize_weights(module, *rest, **keywords)  # type: ignore[misc]


def _check_no_gaps(position_ids: Tensor | None, real: Tensor) -> None:
    """The stock rotations would follow a jump, and the layers count the tokens."""
    if position_ids is not None and real.shape[1] > 1 and position_ids.shape[1:] == real.shape[1:]:
        jumps = (position_ids.diff() > 1).to(real.device) & real[:, 1:] & real[:, :-1]
        if jumps.any():
            raise ValueError("position_ids must rise by 1 within a document: seqmix layers count the tokens")
