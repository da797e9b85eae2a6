"""Context parallelism: each rank projects a slice of the tokens, and mixes a share of the heads."""

from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqmix.distributed.exchange import Exchange
from seqmix.layers import MixContext, SequenceMixer
from seqmix.layers.base import Tokens
from seqmix.layers.padding import Packing, real_tokens
from seqmix.models.hybrid import Backbone
from seqmix.ops.checks import Shapes

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def context_parallel(module: ModuleT, group: dist.ProcessGroup | None) -> ModuleT:
    """Spread each sequence over the ranks of `group`, in every seqmix layer of `module`, and return it.

    From then on rank `r` passes the `r`-th of equal, consecutive slices of the tokens and of
    `attention_mask`, and gets that slice of the output. `cu_seqlens` describes the whole row and is the
    same on every rank. A parameter's gradient is the sum of the ranks' gradients, so DDP or FSDP2 must
    reduce over these ranks too. The parameters and `state_dict` do not change.

    Args:
        module: A layer, a `HybridLM`, or any module that holds them. It is changed in place.
        group: A process group whose size divides each of the layers' head counts. None turns context
            parallelism off, as a call with a cache needs.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    if not isinstance(group, dist.ProcessGroup | None):
        raise TypeError(
            "group must be a process group that this rank is in, such as mesh.get_group(name), "
            f"got {type(group).__name__}"
        )
    members = [member for member in module.modules() if isinstance(member, SequenceMixer | Backbone)]
    if not members:
        raise ValueError(f"module must hold a seqmix layer, and this {type(module).__name__} has none")
    if group is not None:
        for member in members:
            counts = {
                name: n for name, n in vars(member).items() if name.endswith("_heads") and type(n) is int
            }
            _check_heads(member, counts, group.size())
    split = None if group is None else _GroupSplit(Exchange(group))
    for member in members:
        member._split = split
    return module


class _GroupSplit:
    """The `TokenSplit` of a process group."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self.ranks = exchange, exchange.size

    def real_tokens(
        self, shapes: Shapes, cu_seqlens: Tensor | None, attention_mask: Tensor | None
    ) -> Tensor | None:
        if attention_mask is not None:
            return real_tokens(shapes, cu_seqlens, attention_mask)
        shapes["T"] *= self._exchange.size
        real = real_tokens(shapes, cu_seqlens, None)
        return None if real is None else self._exchange.own_part(real, 1)

    def run_steps(
        self, layer: SequenceMixer, tokens: Tokens, real: Tensor | None, cu_seqlens: Tensor | None
    ) -> Tokens:
        exchange, tokenwise, x = self._exchange, _SliceContext(), tokens[0]
        self._check_equal_slices(x)
        heads = layer._to_heads(tokens, tokenwise)
        _check_heads(layer, {f"heads of {name}": h.shape[2] for name, h in heads.items()}, exchange.size)
        heads = {name: exchange.to_heads(h) for name, h in heads.items()}
        if real is not None and cu_seqlens is None and x.numel():
            packing = Packing.of(exchange.gather(real.to(torch.uint8)).bool())
            packed = {name: packing.pack(h) for name, h in heads.items()}
            mixed = packing.unpack(layer.mix(packed, _HeadsContext(exchange, packing.cu_seqlens)))
        else:
            boundaries = None if cu_seqlens is None else cu_seqlens.to(torch.int32)
            mixed = layer.mix(heads, _HeadsContext(exchange, boundaries))
        return layer._from_heads(exchange.to_tokens(mixed), tokens, tokenwise)

    def _check_equal_slices(self, x: Tensor) -> None:
        """An all-to-all of unequal parts would hang or read garbage. On a GPU this does not wait."""
        own = torch.stack([x.new_full((1,), size, dtype=torch.int64) for size in x.shape[:2]])
        shapes = self._exchange.gather(own)
        message = "under context parallelism every rank must pass the same [batch, time]"
        if x.is_cuda or torch.compiler.is_compiling():
            torch._assert_async((shapes == own).all(), message)
        elif (shapes != own).any():
            raise ValueError(f"{message}, got {shapes.T.tolist()}; pad the sequences at their end")


class _HeadsContext(MixContext):
    """For `mix`, which has every token of this rank's heads."""

    def __init__(self, exchange: Exchange, cu_seqlens: Tensor | None) -> None:
        super().__init__(cu_seqlens=cu_seqlens)
        self._exchange = exchange

    def _convolve(self, x: Tensor, weight: Tensor, unit_length: bool, backend: str) -> Tensor:
        return super()._convolve(x, self._exchange.own_part(weight, 0), unit_length, backend)


class _SliceContext(MixContext):
    """For the projections, which would miss the other ranks' tokens if they looked along time."""

    @property
    def cu_seqlens(self) -> Tensor | None:
        raise NotImplementedError(
            "under context parallelism only mix may look along time: project_in and project_out have "
            "a slice of the tokens"
        )


def _check_heads(layer: nn.Module, counts: dict[str, int], size: int) -> None:
    for name, count in counts.items():
        if count % size:
            raise ValueError(
                f"context parallelism over {size} ranks needs head counts that are multiples of {size}, "
                f"but {type(layer).__name__} has {name}={count}"
            )
