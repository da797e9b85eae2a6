"""The names in a cache's `state_dict`, and the checks that a loaded one must pass."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from seqmix.ops.state import NamedStates

# The entries that belong to no layer, int64 `[batch]` each. `fed` counts padding too.
COUNTS = ("lengths", "committed", "fed", "max_rollback")

# The state in which a type that takes no cache keeps its inputs.
RECOMPUTED = "recomputed"

# What `torch.compile`, activation checkpointing and FSDP add to the names of the modules that they wrap.
_WRAPPERS = re.compile(r"\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")


def layer_prefixes(owner: nn.Module) -> dict[nn.Module, str]:
    """How the keys of each layer in `owner` begin: with its name, as its weights do."""
    layers = ((name, module) for name, module in owner.named_modules() if hasattr(type(module), "mix"))
    return {layer: _WRAPPERS.sub("", f"{name}.") if name else "" for name, layer in layers}


def is_recomputed(states: NamedStates, prefix: str) -> bool:
    return f"{prefix}{RECOMPUTED}0" in states.tensors


def check_layers(states: NamedStates, prefixes: Mapping[nn.Module, str]) -> None:
    known = set(prefixes.values())
    for key in states.tensors:
        if key[: key.rfind(".") + 1] not in known:
            raise ValueError(f"the loaded cache is of another model: {key!r} names no layer of this one")


def checked_counts(
    tensors: Mapping[str, Tensor], batch_size: int, max_length: int | None, max_rollback: int
) -> tuple[Tensor, list[int]]:
    """Check a `state_dict` against a cache's options, and return its `seqlens` and `fed`."""
    if not (isinstance(tensors, Mapping) and all(isinstance(x, Tensor) for x in tensors.values())):
        raise TypeError(f"tensors must be a dict of tensors, got {type(tensors).__name__}")
    for name in COUNTS:
        if name not in tensors or tensors[name].ndim != 1 or tensors[name].dtype != torch.int64:
            raise ValueError(f"tensors must come from Cache.state_dict, but have no int64 vector {name!r}")
    for name, x in tensors.items():
        if x.shape[:1] != (batch_size,):
            raise ValueError(f"{name} must have the cache's {batch_size} rows, got shape {list(x.shape)}")
    lengths, committed, fed, saved_rollback = (tensors[name].cpu() for name in COUNTS)
    if (saved_rollback != max_rollback).any():
        raise ValueError(
            f"the saved cache has max_rollback={int(saved_rollback.max())}, but this one has {max_rollback}; "
            "give new_cache the same"
        )
    if max_length is not None and fed.max() > max_length:
        raise ValueError(f"a saved row has had {int(fed.max())} tokens, more than max_length={max_length}")
    rising = torch.stack([(lengths - max_rollback).clamp(min=0), committed, lengths, fed])
    if (rising.diff(dim=0) < 0).any() or (lengths.any() and len(tensors) == len(COUNTS)):
        raise ValueError("the saved cache is damaged: its counts of tokens do not agree")
    return torch.stack([lengths, committed], dim=1), fed.tolist()
