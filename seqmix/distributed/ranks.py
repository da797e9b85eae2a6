"""The processes of one training run: how they meet, divide a batch, and hold the model."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqmix.distributed.context import context_parallel
from seqmix.models import HybridLM

_T = TypeVar("_T")


@dataclass(frozen=True)
class Ranks:
    """This process's place in a grid of `data_size` by `context_size`. Neighbours share sequences.

    A process that runs alone has no group, and none of its methods communicate.
    """

    device: torch.device
    rank: int = 0
    size: int = 1
    context_size: int = 1
    is_grouped: bool = False
    context_group: "dist.ProcessGroup | None" = None

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def data_size(self) -> int:
        return self.size // self.context_size

    def own_rows(self, batch_size: int) -> slice:
        return _part(batch_size, self.rank // self.context_size, self.data_size)

    def own_tokens(self, seq_len: int) -> slice:
        return _part(seq_len, self.rank % self.context_size, self.context_size)

    def total(self, x: Tensor) -> Tensor:
        """Sum `x` over the ranks, outside autograd."""
        x = x.detach().clone()
        if self.is_grouped:
            dist.all_reduce(x)
        return x

    def agree(self, value: object) -> bool:
        """Whether every rank has this same `value`."""
        return all(other == value for other in self.on_each(lambda: value))

    def on_each(self, action: Callable[[], _T]) -> list[_T]:
        """Run `action` on every rank, and give each of them all the results, or the first error."""
        if not self.is_grouped:
            return [action()]
        outcomes: list[Any] = [None] * self.size
        try:
            own: object = action()
        except (ValueError, OSError) as error:
            own = error
        dist.all_gather_object(outcomes, own)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def on_leader(self, action: Callable[[], _T]) -> _T:
        """Run `action` on the leader, and give every rank its result or its error."""
        results: list[Any] = self.on_each(action if self.is_leader else lambda: None)
        return results[0]

    def spread(self, model: HybridLM, shard: bool, compute_dtype: torch.dtype) -> nn.Module:
        """Put `model` on the devices: sharded by FSDP2, or else whole on each rank, under DDP.

        Both average the gradients over all the ranks, which suits a loss that is the mean over each rank's
        own tokens.
        """
        if not self.is_grouped:
            return model.to(self.device)
        context_parallel(model, self.context_group)
        if not shard:
            return nn.parallel.DistributedDataParallel(model.to(self.device))
        self.shard([*model.layers, model], compute_dtype)
        return model

    def shard(self, modules: Iterable[nn.Module], compute_dtype: torch.dtype) -> None:
        """Make each of `modules`, inner ones first, a unit of FSDP2."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # slow to import

        mesh = dist.device_mesh.init_device_mesh(self.device.type, (self.size,))
        policy = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
        for module in modules:  # each moves to the device only as it is sharded
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=True)

    def whole_weights(self, model: nn.Module) -> dict[str, Tensor]:
        """Return, to the leader, the plain `state_dict` of a model from `spread`."""
        if not self.is_grouped:
            return model.state_dict()
        from seqmix.distributed import state

        return state.gather_weights(model)


def is_launched() -> bool:
    """Whether torchrun, or a launcher that sets the same variables, started this process."""
    return all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"))


def own_device(device: torch.device) -> torch.device:
    """Return this process's device of that type: under a launcher, the one with its local rank."""
    if not is_launched() or device.type == "cpu":
        return device
    if device.index is not None:
        raise ValueError(
            f"under torchrun each process takes its own device: give {device.type}, not {device}"
        )
    index, count = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
    if index >= count:
        raise ValueError(f"there is no {device.type}:{index} here; lower --nproc-per-node to {count}")
    return torch.device(device.type, index)


@contextmanager
def joined(device: torch.device, context_size: int | None) -> Iterator[Ranks]:
    """Meet the other launched processes. A default group that already exists is used, and left open."""
    if not is_launched():
        yield Ranks(device)
        return
    is_ours, is_cpu = not dist.is_initialized(), device.type == "cpu"
    if not is_cpu:
        torch.accelerator.set_device_index(device)
    if is_ours:
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, device_id=None if is_cpu else device)
    size, group = dist.get_world_size(), None
    if context_size is not None:
        if size % context_size:
            raise ValueError(f"must divide the number of processes, {size}, got {context_size}")
        mesh = dist.device_mesh.init_device_mesh(device.type, (size // context_size, context_size))
        group = mesh.get_group(1)
    yield Ranks(device, dist.get_rank(), size, context_size or 1, is_grouped=True, context_group=group)
    if is_ours:  # Not after an error: the other ranks may be inside a collective, and this would wait.
        dist.destroy_process_group()


def _part(length: int, index: int, count: int) -> slice:
    return slice(index * length // count, (index + 1) * length // count)
