"""The list of laws, and the function that holds a layer to them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from seqmix.layers import SequenceMixer
from seqmix.layers.options import suggest
from seqmix.ops.checks import check_flag
from seqmix.testing import caching, sequences, training
from seqmix.testing.streams import StreamSubject
from seqmix.testing.subject import Subject

Law = Callable[[Subject], None]

_PLAIN_LAWS: tuple[Law, ...] = (
    sequences.causality,
    sequences.reach,
    sequences.packing,
    sequences.padding,
    sequences.isolation,
    sequences.layouts,
    sequences.lengths,
    sequences.head_sizes,
    sequences.extremes,
    training.gradients,
    training.modes,
    training.precision,
    training.compilation,
    training.no_host_reads,
    training.meta_init,
)
_CACHE_LAWS: tuple[Law, ...] = (
    caching.cache_splits,
    caching.cache_padding,
    caching.cache_select,
    caching.cache_rollback,
    caching.cache_reset,
    caching.cache_limit,
    caching.cache_modes,
    caching.cache_saving,
    caching.cache_no_host_reads,
)
_BY_NAME = {law.__name__: law for law in (*_PLAIN_LAWS, *_CACHE_LAWS)}

#: The names of the laws, in the order in which they are checked.
LAWS: tuple[str, ...] = tuple(_BY_NAME)


def check_layer(
    layer_type: str | type[SequenceMixer],
    /,
    *,
    laws: str | Iterable[str] = LAWS,
    cacheable: bool = True,
    device: torch.device | str = "cpu",
    **options: Any,
) -> None:
    """Hold a layer type to the built-in types' laws, and raise `AssertionError` at the first it breaks.

    The laws build small layers themselves, most of them in float64 with `backend="torch"`, so the constructor
    must take `device` and `dtype`. The `compilation` law clears torch's compiler caches.

    Args:
        layer_type: A registered string, or a subclass of `SequenceMixer`, registered or not.
        laws: One name from `LAWS`, or several.
        cacheable: False for a layer that mixes by itself. In place of the cache's laws, it must then
            refuse a plain cache and work with one made with `recompute=True`.
        device: Where the layers run.
        options: The layer's options. `hidden_size` is 16 and `num_heads` 2 unless they are given.
    """
    names = [laws] if isinstance(laws, str) else list(laws)
    if not names:
        raise ValueError("laws must name at least one law")
    for name in names:
        if name not in LAWS:
            raise ValueError(f"unknown law {name!r}. {suggest(str(name), LAWS)}")
    check_flag("cacheable", cacheable)
    for key in ("dtype", "backend"):
        if key in options:
            raise TypeError(f"check_layer takes no {key}: each law chooses its own")

    subject = StreamSubject(layer_type, device, options)
    with torch.inference_mode(False), torch.enable_grad():
        subject.build()  # A bad option is the caller's mistake, and breaks no law.
        for name in sorted(set(names), key=LAWS.index):
            law = _BY_NAME[name]
            if law in _CACHE_LAWS and not cacheable:
                law = caching.refuses_a_cache
            try:
                law(subject)
            except Exception as error:
                cause = (
                    str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
                )
                raise AssertionError(f"{subject} breaks the law {name!r}: {cause}\n{law.__doc__}") from error
