"""Modules whose parameters are DTensors at rest, and this rank's plain shards while they run.

So optimizers, clipping, FSDP2 and checkpoints see whole tensors, and the layers and their kernels never meet
a DTensor. That package is slow to import, so this module is imported only where it is needed.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# The compiler refuses side effects under activation checkpointing, even those that are undone at once.
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as unchecked
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from seqmix.distributed.collectives import TensorGroup
from seqmix.distributed.plans import sharded_axis
from seqmix.layers import StreamMixer

Styles = Mapping[str, str]


def distribute(module: nn.Module, parts: Mapping[nn.Module, Styles], mesh: DeviceMesh) -> None:
    """Shard the parameters of `parts` in their styles, and replicate the rest of `module`'s."""
    axes = {
        parameter: sharded_axis(styles[name], parameter.ndim)
        for part, styles in parts.items()
        for name, parameter in part.named_parameters()
    }
    replacements = {old: _distributed(old, axes.get(old), mesh) for old in module.parameters()}
    for _, owner, name, old in _slots(module):
        setattr(owner, name, replacements[old])

    group = TensorGroup(mesh.get_group())
    inside = {inner for part in parts for inner in part.modules()}
    for part, styles in parts.items():
        _wrap(part, "forward", _run_sharded, group, styles)
        if isinstance(part, StreamMixer):
            _wrap(part, "start_stream", _run_replicated, True)
            _wrap(part, "update_stream", _run_replicated, True)
    for other in module.modules():
        if other not in inside and other._parameters:
            _wrap(other, "forward", _run_replicated, False)
        if other not in inside and isinstance(other, nn.Embedding):
            _wrap(other, "forward", _embed, group)
    if hasattr(module, "generate"):
        _wrap(module, "generate", _generate, group)


def _distributed(parameter: nn.Parameter, axis: int | None, mesh: DeviceMesh) -> nn.Parameter:
    tensor = distribute_tensor(parameter.detach(), mesh, [Replicate() if axis is None else Shard(axis)])
    new = nn.Parameter(tensor, parameter.requires_grad)
    vars(new).update(vars(parameter))  # trainers' marks
    return new


def _wrap(module: nn.Module, method: str, wrapper: Callable[..., Any], *arguments: Any) -> None:
    """Unlike a closure, a partial follows its module through `deepcopy`. Unlike hooks, it has a `finally`."""
    inner = getattr(module, method)
    setattr(
        module, method, functools.update_wrapper(functools.partial(wrapper, module, inner, *arguments), inner)
    )


def _run_sharded(
    part: nn.Module, forward: Callable[..., Any], group: TensorGroup, styles: Styles, x: Tensor, **call: Any
) -> Any:
    """Run this rank's heads on the whole input, and add up the ranks' outputs."""

    def own(path: str, parameter: DTensor) -> Tensor:
        local = parameter.to_local()
        if parameter.placements[0].is_shard():
            return local
        is_bias = styles[path] == "rowwise"  # which the sum must hold once
        return group.share(local) * (group.rank == 0) if is_bias else group.share(local)

    stream = call.get("stream") if isinstance(part, StreamMixer) else None
    with _holding(part, own, recurse=True):
        if stream is None:
            return group.sum(forward(group.share(x), **call))
        y, stream = forward(group.share(x), **(call | {"stream": group.share(stream)}))
    return group.sum(y), group.join_heads(stream)


def _run_replicated(
    module: nn.Module, method: Callable[..., Any], recurse: bool, *args: Any, **kwargs: Any
) -> Any:
    """Every rank does the same work here, so each gets the whole gradient."""
    with _holding(module, lambda path, parameter: parameter.to_local(), recurse=recurse):
        return method(*args, **kwargs)


def _embed(module: nn.Module, forward: Callable[..., Tensor], group: TensorGroup, input: Tensor) -> Tensor:
    group.check_same_ids(input)
    return forward(input)


def _generate(
    model: nn.Module, generate: Callable[..., Any], group: TensorGroup, *args: Any, **kwargs: Any
) -> Any:
    """The ranks must sample the same tokens, so all go on from the first one's random state."""
    device, generator = next(model.parameters()).device, kwargs.get("generator")
    if not isinstance(generator, torch.Generator):
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
    generator.set_state(group.from_first(generator.get_state().to(device)).cpu())
    return generate(*args, **kwargs)


@contextmanager
def _holding(module: nn.Module, local: Callable[[str, DTensor], Tensor], recurse: bool) -> Iterator[None]:
    """Put `local` tensors in the parameters' places. One that FSDP2 has yet to gather has more placements."""
    slots = [
        (path, owner, name, parameter)
        for path, owner, name, parameter in _slots(module, recurse)
        if isinstance(parameter, DTensor) and len(parameter.placements) == 1
    ]
    try:
        for path, owner, name, parameter in slots:
            unchecked(_put, owner, name, local(path, parameter))
        yield
    finally:
        for _, owner, name, parameter in slots:
            unchecked(_put, owner, name, parameter)


def _put(owner: Any, name: str, tensor: Tensor) -> None:
    owner._parameters[name] = tensor


def _slots(module: nn.Module, recurse: bool = True) -> list[tuple[str, nn.Module, str, Any]]:
    """Each parameter's path, the module that holds it, its name there, and itself."""
    return [
        (f"{prefix}.{name}" if prefix else name, owner, name, parameter)
        for prefix, owner in (module.named_modules() if recurse else [("", module)])
        for name, parameter in owner._parameters.items()
        if parameter is not None
    ]
