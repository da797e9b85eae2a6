"""A seqmix cache as the one layer of transformers' `DynamicCache`."""

from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from seqmix.layers.cache import Cache
from seqmix.models.backbone import Backbone

# transformers' default length of a draft, for the versions that do not pass it on.
_USUAL_DRAFT = 20


class ModelCacheLayer(CacheLayerMixin):
    """What a whole model has seen. Lengths count padding, as they do throughout transformers.

    `crop` may ask for any depth, but a seqmix cache fixes its own when it is made. So the ids are kept too,
    and after a deeper crop the next call reads them again, into a cache that allows that depth.
    """

    is_croppable = True
    is_sliding = False
    supports_early_init = False

    _cache: Cache | None  # None until the next call, at the start and after a deep crop
    _ids: Tensor | None  # None at the start, and once a call has been given embeddings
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
        return attention_mask[..., seen:] if attention_mask.shape[-1] == seen + tokens else attention_mask

    def prepare(self, model: Backbone, batch_size: int) -> Cache:
        """Return the seqmix cache for the next call, which `record` must follow."""
        if self._cache is not None and self.get_seq_length():
            return self._cache
        rows = batch_size if self._real is None else len(self._real)
        cache = model.new_cache(rows, max_rollback=self._wanted_rollback)
        if self._ids is not None:
            model._hidden_states(self._ids, None, self._real, cache)
        self._cache = cache
        return cache

    def record(self, input_ids: Tensor | None, real: Tensor) -> None:
        """Note a call that has ended well. `input_ids` is None if it was given embeddings."""
        if self._real is None:
            self._ids, self._real = None if input_ids is None else input_ids.clone(), real.clone()
            return
        self._ids = (
            None if self._ids is None or input_ids is None else torch.cat([self._ids, input_ids], dim=1)
        )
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
            if self._ids is None:
                raise ValueError(f"cannot crop {count} tokens from a cache fed with inputs_embeds") from error
            self._cache = None
            if self._wanted_rollback:  # drafts are growing
                self._wanted_rollback = max(self._wanted_rollback, 2 * count)
        self._ids = None if self._ids is None else self._ids[:, :-count]
        self._real = self._real[:, :-count]

    def reset(self) -> None:
        self._cache = self._ids = self._real = None

    def batch_select_indices(self, indices: Tensor) -> None:
        if self._real is None:
            return
        rows = torch.arange(len(self._real))[torch.as_tensor(indices).cpu()]
        if self._cache is not None:
            self._cache.select(rows)
        self._ids = None if self._ids is None else self._ids[rows]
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
