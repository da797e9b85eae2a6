"""A seqmix cache as the one layer of transformers' `DynamicCache`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from seqmix.layers.cache import Cache
from seqmix.models.backbone import Backbone

#: transformers has renamed this keyword and output field.
CACHE_KEYWORD = next(
    field.name
    for field in dataclasses.fields(CausalLMOutputWithPast)
    if field.name in ("cache", "past_key_values")
)
# transformers' default length of a draft, for the versions that do not pass it on.
_USUAL_DRAFT = 20


class ModelCacheLayer(CacheLayerMixin):
    """What a whole model has seen. Lengths count padding, as they do throughout transformers.

    `crop` may ask for any depth, but a seqmix cache fixes its own when it is made. So the ids are kept too,
    and after a deeper crop the next call reads them again, into a cache that allows that depth. In the same
    way a call that nobody may continue, or that must be differentiable, leaves only its inputs here.
    """

    is_croppable = True
    is_sliding = False
    supports_early_init = False

    _cache: Cache | None  # None until the next call, at the start, after `defer` and after a deep crop
    _inputs: Tensor | None  # None at the start, and once `_cache` holds tokens that came as embeddings
    _real: Tensor | None  # [B, T], False on padding; None at the start

    def __init__(self) -> None:
        super().__init__()
        self._wanted_rollback = 0
        self.reset()

    @classmethod
    def inside(cls, cache: Any) -> Self:
        """Return the layer of a `DynamicCache`. An empty one is given a new layer in place of its own."""
        if not isinstance(cache, DynamicCache) or cache.offloading:
            given = "one that offloads" if isinstance(cache, DynamicCache) else type(cache).__name__
            raise TypeError(f"a seqmix model takes a plain DynamicCache, got {given}")
        if not (cache.layers and isinstance(cache.layers[0], cls)):
            if cache.get_seq_length():
                raise ValueError("the cache was filled by a model that is not a seqmix model")
            cache.layers, cache.layer_class_to_replicate = [cls()], None
        return cache.layers[0]

    def new_part(self, attention_mask: Tensor, tokens: int) -> Tensor:
        """transformers' mask covers the cached tokens too, and seqmix's only the `tokens` of this call."""
        seen = self.get_seq_length()
        if self._real is None or attention_mask.shape != (len(self._real), seen + tokens):
            return attention_mask
        earlier = attention_mask[:, :seen].bool()
        if not torch.equal(earlier, self._real):
            if self._inputs is None:
                raise ValueError("attention_mask cannot change for tokens that were cached as inputs_embeds")
            self._cache, self._real = None, earlier.clone()
        return attention_mask[:, seen:]

    def prepare(self, model: Backbone, batch_size: int, run_block: Callable[..., Any] | None = None) -> Cache:
        """Return the seqmix cache for the next call, which `record` must follow."""
        if self._cache is not None and self.get_seq_length():
            return self._cache
        rows = batch_size if self._real is None else len(self._real)
        cache = model.new_cache(rows, max_rollback=self._wanted_rollback, recompute=True)
        if self._inputs is not None:
            embedded = self._inputs.is_floating_point()
            model._hidden_states(
                self._inputs, None, self._real, cache, embedded=embedded, run_block=run_block
            )
            self._inputs = None if embedded else self._inputs
        self._cache = cache
        return cache

    def defer(self, inputs: Tensor, real: Tensor) -> None:
        """Note the ids or embeddings of a first call that ran with no cache."""
        self._inputs, self._real = inputs.detach().clone(), real.clone()

    def record(self, input_ids: Tensor | None, real: Tensor) -> None:
        """Note a call that has ended well. `input_ids` is None if it was given embeddings."""
        if self._real is None:
            self._inputs, self._real = None if input_ids is None else input_ids.clone(), real.clone()
        elif self._inputs is None or input_ids is None:
            self._inputs, self._real = None, torch.cat([self._real, real], dim=1)
        else:
            self._inputs = torch.cat([self._inputs, input_ids], dim=1)
            self._real = torch.cat([self._real, real], dim=1)

    def get_seq_length(self) -> int:
        return 0 if self._real is None else self._real.shape[1]

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None) -> None:
        depth = _USUAL_DRAFT if recurrent_states_to_keep is None else int(recurrent_states_to_keep)
        self._wanted_rollback = max(self._wanted_rollback, depth)

    def crop(self, tokens_to_remove: int) -> None:
        count = -int(tokens_to_remove)
        if count < 0:
            raise ValueError(f"crop takes minus the number of tokens to remove, got {-count}")
        if count == 0 or self._real is None:
            return
        if count >= self.get_seq_length():
            self.reset()
            return
        try:
            if self._cache is not None:
                self._cache.rollback(self._real[:, -count:].sum(1))
        except ValueError as error:
            if self._inputs is None:
                raise ValueError(f"cannot crop {count} tokens from a cache fed with inputs_embeds") from error
            self._cache = None
            if self._wanted_rollback:  # drafts are growing
                self._wanted_rollback = max(self._wanted_rollback, 2 * count)
        self._inputs = None if self._inputs is None else self._inputs[:, :-count]
        self._real = self._real[:, :-count]

    def reset(self) -> None:
        self._cache = self._inputs = self._real = None

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._real is None:
            return
        rows = torch.arange(len(self._real))[torch.as_tensor(indices).cpu()]
        if self._cache is not None:
            self._cache.select(rows)
        self._inputs = None if self._inputs is None else self._inputs[rows]
        self._real = self._real[rows]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self._real is not None:
            self.batch_select_indices(torch.arange(len(self._real)).repeat_interleave(repeats))

    def update(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise TypeError(
            "this cache belongs to a seqmix model, and cannot hold another model's keys and values"
        )

    lazy_initialization = update


class OwnCacheGeneration:
    """The base, before `GenerationMixin`, of a model whose `generate` runs on a `ModelCacheLayer`."""

    def _prepare_cache_for_generation(
        self, generation_config: Any, model_kwargs: dict[str, Any], *rest: Any, **keywords: Any
    ) -> None:
        """Put our layer in at once: assisted decoding says how far it will crop before the first call."""
        if generation_config.cache_implementation not in (None, "dynamic"):
            raise ValueError(
                f"a seqmix model has its own cache, so cache_implementation must be None or 'dynamic', "
                f"got {generation_config.cache_implementation!r}"
            )
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *rest, **keywords)  # type: ignore[misc]
        if model_kwargs.get(CACHE_KEYWORD) is not None:
            layer = ModelCacheLayer.inside(model_kwargs[CACHE_KEYWORD])
            if generation_config.is_assistant:
                layer.activate_past_recording(generation_config.num_assistant_tokens)


# So that `torch.load` takes a saved cache under its default, `weights_only=True`.
torch.serialization.add_safe_globals([DynamicCache, ModelCacheLayer])
