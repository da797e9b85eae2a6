"""A model beside what its config builds: to check that it would load the same, and to initialise it."""

import inspect
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seqmix.layers.options import signature_options
from seqmix.models.block import Block
from seqmix.models.config import HybridConfig

MISMATCH = "the model differs from its config, so it could not be loaded"

# What the compiler, activation checkpointing and FSDP put into the path of a module that they wrap.
_WRAPPERS = re.compile(r"\._(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\b")
# Parts of a repr that differ between two modules that compute the same.
_INCIDENTAL = re.compile(r" at 0x\w+|backend='\w+'")
_IGNORED = {"backend", "device", "dtype", "_spec", *vars(nn.Module())}


def unwrapped(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A `state_dict` under the names that it would have if no module were wrapped."""
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and all the buffers, saved or not."""
    return unwrapped(dict(itertools.chain(module.named_parameters(), module.named_buffers())))


def start_afresh(tensors: Mapping[str, Tensor], config: HybridConfig, index: int) -> None:
    """Copy into these `tensors` of block `index` from a new one, which has what only a constructor sets."""
    with torch.device("cpu"):
        block = Block(config, config.mixer_types[index])
    copy_from(block, tensors)


@torch.no_grad()
def copy_from(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Fill each of `tensors`, which may be sharded, with the one that has its name and shape in `module`."""
    from torch.distributed.tensor import DTensor, distribute_tensor  # slow to import

    new = named_tensors(module)
    for name, tensor in tensors.items():
        if name in new and new[name].shape == tensor.shape:
            value = new[name].detach()
            if isinstance(tensor, DTensor):
                value = distribute_tensor(value, tensor.device_mesh, tensor.placements)
            tensor.copy_(value)


def has_foreign_parts(block: nn.Module) -> bool:
    return not all(
        _class_name(part).startswith(("seqmix.layers.", "seqmix.models.", "torch."))
        for part in block.modules()
    )


def check_modules(model: nn.Module, rebuilt: nn.Module) -> None:
    """Raise unless each submodule of `rebuilt` is in `model` with the same class, members and options."""
    found = {_WRAPPERS.sub("", path): part for path, part in model.named_modules(remove_duplicate=False)}
    for path, twin in list(rebuilt.named_modules())[1:]:
        for change in _changes(found[path], twin) if path in found else ["is missing"]:
            raise ValueError(f"{MISMATCH}: {path} {change}; set model.config to one that describes it")


def _changes(part: nn.Module, twin: nn.Module) -> Iterator[str]:
    if _class_name(part) != _class_name(twin):
        yield f"is a {_class_name(part)} instead of a {_class_name(twin)}"
    if _forward_name(part) != _forward_name(twin):
        yield "has had its forward replaced"
    for name in sorted(_members(part) - _members(twin)):
        yield f"has an added {name}"
    # In a part that this very spec built, an attribute that is no option is the part's own scratch state.
    spec, options = vars(twin).get("_spec", {}), signature_options(type(twin))
    is_foreign = vars(part).get("_spec", {}) != spec
    for name, expected in vars(twin).items():
        is_filled_in = spec.get(name, 0) is None and expected is not None
        if (is_foreign or name.lstrip("_") in options) and not is_filled_in and name not in _IGNORED:
            actual = getattr(part, name, None)
            if not isinstance(expected, Tensor) and _shown(actual) != _shown(expected):
                yield f"has {name} {actual!r} instead of {expected!r}"
    if _shown(part.extra_repr()) != _shown(twin.extra_repr()):
        yield f"has ({part.extra_repr()}) instead of ({twin.extra_repr()})"


def _class_name(module: nn.Module) -> str:
    """By name, as a notebook defines a class many times. FSDP2 gives a module a subclass of its own."""
    cls = next(cls for cls in type(module).__mro__ if not cls.__name__.startswith("FSDP"))
    return f"{cls.__module__}.{cls.__qualname__}"


def _forward_name(module: nn.Module) -> str | None:
    """Under any wrappers that the compiler or accelerate has put around it."""
    return getattr(inspect.unwrap(module.forward), "__qualname__", None)


def _members(module: nn.Module) -> set[str]:
    members = {**module._modules, **module._parameters}
    return {name for name, member in members.items() if member is not None} - {"_flat_param"}  # FSDP's


def _shown(value: Any) -> object:
    return value if isinstance(value, int | float) else _INCIDENTAL.sub("", repr(value))
