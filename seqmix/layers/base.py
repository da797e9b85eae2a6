"""The base class of every layer, which owns `forward`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor, nn

from seqmix.layers.cache import Cache, run_cached
from seqmix.layers.context import CachedContext, MixContext
from seqmix.layers.options import check_option_names, positive_int, signature_options
from seqmix.layers.padding import Packing, clear_padding, real_first, real_tokens
from seqmix.ops.backends import check_backend, resolve_backend
from seqmix.ops.checks import Shapes
from seqmix.ops.state import DecodeMetadata

# What a call takes or gives for each token, `[batch, time, channels]` each: x, then any side stream.
Tokens = list[Tensor]


class TokenSplit(Protocol):
    """How a call proceeds when each of several ranks holds a slice of the tokens."""

    ranks: int

    def real_tokens(
        self, shapes: Shapes, cu_seqlens: Tensor | None, attention_mask: Tensor | None
    ) -> Tensor | None:
        """`padding.real_tokens` for this rank's slice."""

    def run_steps(
        self, layer: "SequenceMixer", tokens: Tokens, real: Tensor | None, cu_seqlens: Tensor | None
    ) -> Tokens:
        """The layer's three steps, from this rank's slice of the input to its slice of the output."""


class SequenceMixer(nn.Module, ABC):
    """A causal layer from `[batch, time, hidden_size]` to the same shape.

    This class checks the input and deals with padding and caches. A subclass supplies `project_in`, `mix`
    and `project_out`, and only `mix` may look along time.

    Args:
        hidden_size: Channels of the input and the output.
        num_heads: Number of query heads.
        head_dim: Size of a head. The default is `hidden_size // num_heads`.
        backend: The ops' backend: `"auto"`, `"triton"`, `"torch"` or `"reference"`.
    """

    #: The layer's own parameters that get `_no_weight_decay = True`, the mark that trainers look for.
    no_weight_decay: ClassVar[tuple[str, ...]] = ()

    # The function in `seqmix.ops` that a built-in type calls, so that its backend can be reported.
    _op: ClassVar[str | None] = None

    _split: TokenSplit | None = None  # set by `seqmix.distributed.context_parallel`

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        head_dim: int | None = None,
        backend: str = "auto",
        **rest: Any,
    ) -> None:
        super().__init__()
        # Subclasses pass up the keywords that they do not know, so a misspelt one ends here.
        check_option_names(type(self).__name__, rest, signature_options(type(self)).keys() - rest.keys())
        self.hidden_size = positive_int("hidden_size", hidden_size)
        self.num_heads = positive_int("num_heads", num_heads)
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(
                f"num_heads must divide hidden_size={hidden_size} unless head_dim is given, got {num_heads}"
            )
        self.head_dim = positive_int("head_dim", head_dim, default=hidden_size // num_heads)
        check_backend(backend)
        self.backend = backend

    @abstractmethod
    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        """Map each token of `x`, alone, to named tensors of shape `[batch, time, heads, ...]`."""

    @abstractmethod
    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        """Mix along time, causally and within each head and document, into `[batch, time, heads, dim]`."""

    @abstractmethod
    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        """Map each token of `mixed`, alone, to `[batch, time, hidden_size]`. `x` is there for gates."""

    def forward(
        self,
        x: Tensor,
        *,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Mix `x` along time. Padding may hold anything; its output and its gradient are 0.

        Args:
            x: `[batch, time, hidden_size]`.
            cu_seqlens: Boundaries of documents packed into a batch of one row: int32 or int64,
                `[documents + 1]`, sorted and starting at 0. Tokens after the last are padding.
            attention_mask: `[batch, time]`, 1 for a real token and 0 for padding, which may sit anywhere.
                It cannot be combined with `cu_seqlens`.
            cache: From `new_cache`. The real tokens of `x` then continue its rows, and are added to it. It
                cannot be combined with `cu_seqlens`, and the result cannot be backpropagated through.
        """
        return self._serve([x], self._check_input(x), cu_seqlens, attention_mask, cache)[0]

    def new_cache(self, batch_size: int, max_length: int | None = None, max_rollback: int = 0) -> Cache:
        """Return an empty cache for this layer. Its first call allocates it, and fixes its dtype.

        Args:
            batch_size: Number of rows.
            max_length: The most tokens that a row will be fed, padding included. With it addresses stay
                fixed, as a CUDA graph needs. Without it the cache grows by doubling.
            max_rollback: How many tokens `Cache.rollback` can undo.
        """
        return Cache(self, batch_size, max_length, max_rollback)

    def reset_parameters(self) -> None:
        """Initialise every submodule. A subclass with parameters of its own extends this."""
        reset_children(self)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, head_dim={self.head_dim}, backend={self.backend!r}"

    def _backends(self, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
        """What would run the layer's op there. It raises `ValueError` if nothing can."""
        if self._op is None:
            return {}
        return {self._op: resolve_backend(self.backend, self._op, device, dtype, self._widest_head())}

    def _derived_settings(self) -> dict[str, Any]:
        """What the layer keeps of its options, other than in tensors or attributes of the same names."""
        return {}

    def _widest_head(self) -> int:
        return self.head_dim

    def _factory(self) -> dict[str, Any]:
        """The device and dtype of the parameters so far, for a subclass that adds more."""
        weight = next(self.parameters())
        return {"device": weight.device, "dtype": weight.dtype}

    def _serve(
        self,
        given: Tokens,
        shapes: Shapes,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
    ) -> Tokens:
        find_real = real_tokens if self._split is None else self._split.real_tokens
        real = find_real(shapes, cu_seqlens, attention_mask)
        tokens = [clear_padding(x, real) for x in given]
        if self._split is not None:
            if cache is not None:
                raise ValueError("a cache needs whole sequences; call context_parallel(module, None) first")
            results = self._split.run_steps(self, tokens, real, cu_seqlens)
        elif cache is not None:
            steps = functools.partial(self._continue, tokens, real, cache)
            results = run_cached(self, cache, tokens, real, cu_seqlens, steps)
        elif real is not None and cu_seqlens is None and real.numel():
            packing = Packing.of(real)
            context = MixContext(cu_seqlens=packing.cu_seqlens)
            results = [packing.unpack(y) for y in self._run_steps([packing.pack(x) for x in tokens], context)]
        else:
            boundaries = None if cu_seqlens is None else cu_seqlens.to(torch.int32)
            results = self._run_steps(tokens, MixContext(cu_seqlens=boundaries))
        return [clear_padding(y, real) for y in results]

    def _run_steps(self, tokens: Tokens, context: MixContext) -> Tokens:
        return self._from_heads(self.mix(self._to_heads(tokens, context), context), tokens, context)

    def _to_heads(self, tokens: Tokens, context: MixContext) -> dict[str, Tensor]:
        return self.project_in(tokens[0], context)

    def _from_heads(self, mixed: Tensor, tokens: Tokens, context: MixContext) -> Tokens:
        return [self.project_out(mixed, tokens[0], context)]

    def _continue(self, tokens: Tokens, real: Tensor | None, cache: Cache, feed: DecodeMetadata) -> Tokens:
        if feed.tokens == 0:
            return self._run_steps(tokens, MixContext())
        context = CachedContext(feed, type(self).__name__, cache._constants)
        if real is None or feed.tokens == 1:
            results = self._run_steps(tokens, context)
        else:
            order, place = real_first(real)
            results = self._run_steps([x.take_along_dim(order, 1) for x in tokens], context)
            results = [y.take_along_dim(place, 1) for y in results]
        context.check_used()
        return results

    def _check_input(self, x: Tensor) -> Shapes:
        shapes = Shapes()
        shapes["hidden_size"] = self.hidden_size
        shapes.check("x", x, "B T hidden_size")
        # The usual case, without the cost of walking `parameters()`.
        first = getattr(next(iter(self._modules.values()), None), "_parameters", {}).get("weight")
        if first is not None and first.dtype == x.dtype and first.device == x.device:
            return shapes
        if any(weight.device == x.device and weight.dtype == x.dtype for weight in self.parameters()):
            return shapes
        # Offloaded weights wait on the meta device, and quantised ones are integers: neither says what x is.
        weights = [
            weight for weight in self.parameters() if weight.is_floating_point() and not weight.is_meta
        ]
        if not weights:
            return shapes
        if not any(weight.device == x.device for weight in weights):
            raise ValueError(f"x must be on the layer's device, {weights[-1].device}, got {x.device}")
        autocast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
        if not autocast and not any(weight.dtype == x.dtype for weight in weights):
            raise TypeError(f"x must have the layer's dtype, {weights[-1].dtype}, got {x.dtype}")
        return shapes

    # torch makes new parameter objects, without their marks, in assignment, `to_empty` and `deepcopy`.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark_exempt()

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 swaps parameters behind `register_parameter`'s back unless a class defines this."""
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark_exempt()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_exempt()

    def _mark_exempt(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if name in self.no_weight_decay:
                vars(parameter)["_no_weight_decay"] = True


def reset_children(module: nn.Module) -> None:
    """Call `reset_parameters` on the outermost submodules that have it."""
    for child in module.children():
        reset = getattr(child, "reset_parameters", None)
        if reset is None:
            reset_children(child)
        else:
            reset()
