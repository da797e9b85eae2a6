"""Tensor parallelism: each rank holds a share of every layer's heads, and of every MLP's width."""

from typing import TypeVar

from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from seqmix.distributed.collectives import TensorGroup
from seqmix.distributed.plans import check_heads, layers_of, sharded_parts, styles_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def tensor_parallel(module: ModuleT, mesh: DeviceMesh) -> ModuleT:
    """Shard the seqmix layers of `module` by heads, and its blocks' MLPs by width, and return it.

    Every parameter becomes a `DTensor` on `mesh`, with the name and the shape that it had and the values of
    the mesh's first rank. Those that no `shard_plan` divides are replicated. From then on the ranks pass the
    same inputs, and each gets the whole output. Call this before `fully_shard` and before making an
    optimizer.

    Args:
        module: A layer, a `HybridLM`, or any module that holds them. It is changed in place.
        mesh: A device mesh of one axis, whose size divides each of the layers' head counts.

    Raises:
        ValueError: A layer or an MLP cannot be sharded. Nothing has been changed.
    """
    from seqmix.distributed import shards  # DTensor is slow to import

    layers = layers_of(module)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'mesh must have one axis, as mesh["tensor"] has, got the shape {list(mesh.shape)}')
    if any(isinstance(parameter, shards.DTensor) for parameter in module.parameters()):
        raise ValueError("module is sharded already; call tensor_parallel once, and before fully_shard")
    for layer in layers:
        context_ranks = 1 if layer._split is None else layer._split.ranks
        check_heads(layer, tensor_ranks=mesh.size(), context_ranks=context_ranks)
    styles = {part: styles_of(part, mesh.size()) for part in sharded_parts(module)}

    shards.distribute(module, styles, mesh)
    for layer in layers:
        layer._shard = mesh.get_local_rank(), mesh.size()
        layer._tensor_group = TensorGroup(mesh.get_group())
    return module
