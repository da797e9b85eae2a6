"""The base class of every layer, which owns `forward`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from seqmix.layers.cache import Cache, run_cached
from seqmix.layers.cache_names import RECOMPUTED, is_recomputed
from seqmix.layers.context import MixContext, NotCacheable
from seqmix.layers.history import extend
from seqmix.layers.options import check_option_names, positive_int, signature_options
from seqmix.layers.padding import (
    BatchMetadata,
    Packing,
    TokenSplit,
    batch_metadata,
    clear_padding,
    overflowed,
    select,
)
from seqmix.layers.slices import Slice
from seqmix.ops import rings
from seqmix.ops.backends import check_backend, resolve_backend
from seqmix.ops.checks import Shapes
from seqmix.ops.state import DecodeMetadata

# What a call takes or gives for each token, `[batch, time, channels]` each: x, then any side stream.
Tokens = list[Tensor]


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

    #: The parameters that get `_no_weight_decay = True`, the mark that trainers look for.
    no_weight_decay: tuple[str, ...] = ()

    #: Whether a masked batch reaches `mix` as one packed row, so that the ops skip its padding. Set it if
    #: `mix` keeps a NaN inside its document, as the ops do. A subclass that redefines `mix` starts at False.
    unpad: ClassVar[bool] = False

    #: Whether context parallelism passes states between the ranks, and leaves each its own tokens of every
    #: head. Set it if `mix` looks along time only through `delta_rule`, `short_convolution` and `positions`.
    #: A subclass that redefines `mix` starts at False.
    passes_states: ClassVar[bool] = False

    #: Whether it draws random numbers in training. `check_layer` then compares results after `eval()`.
    is_random: ClassVar[bool] = False

    #: False if a cached call reads values on the host, and so cannot be captured in a CUDA graph.
    capturable: ClassVar[bool] = True

    #: How tensor parallelism divides each submodule or parameter, by name: `"colwise"` if its first axis
    #: goes by head, `"rowwise"` for the output projection, or `"replicate"` if all heads share it. A subclass
    #: that redefines `project_in` or `project_out` must set it again.
    shard_plan: ClassVar[dict[str, str]] = {}

    #: The function in `seqmix.ops` that `mix` calls, if any, for `backends`.
    op_name: ClassVar[str | None] = None

    _split: TokenSplit | None = None  # set by `seqmix.distributed.context_parallel`
    _observers: tuple[Callable[[Tokens, BatchMetadata, Cache | None], None], ...] = ()  # `seqmix.inspection`
    _shard = (0, 1)  # which share of the heads, out of how many; set by `seqmix.distributed.tensor_parallel`
    _tensor_group: Any = None  # and the ranks that have the shares

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for promise in ("unpad", "passes_states"):
            if is_outdated(cls, promise, "mix"):
                setattr(cls, promise, False)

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
        check_option_names(type(self).__name__, rest, self.default_options().keys() - rest.keys())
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
        metadata: BatchMetadata | None = None,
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
            metadata: What a `HybridLM` passes in place of `cu_seqlens` and `attention_mask`, having worked
                it out once for all its layers.
        """
        return self._serve([x], self._check_input(x), cu_seqlens, attention_mask, cache, metadata)[0]

    def new_cache(
        self,
        batch_size: int,
        max_length: int | None = None,
        max_rollback: int = 0,
        *,
        recompute: bool = False,
    ) -> Cache:
        """Return an empty cache for this layer. Its first call allocates it, and fixes its dtype.

        Args:
            batch_size: Number of rows.
            max_length: The most tokens that a row will be fed, padding included. With it addresses stay
                fixed, as a CUDA graph needs. Without it the cache grows by doubling.
            max_rollback: How many tokens `Cache.rollback` can undo.
            recompute: Let a type that takes no cache keep its inputs, and run each whole sequence again at
                every call. Otherwise it raises `NotImplementedError`.
        """
        return Cache(self, batch_size, max_length=max_length, max_rollback=max_rollback, recompute=recompute)

    def reset_parameters(self) -> None:
        """Initialise every submodule. A subclass with parameters of its own extends this."""
        reset_children(self)

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, head_dim={self.head_dim}, backend={self.backend!r}"

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Map each option to its default, or to `inspect.Parameter.empty`. They are read from `__init__`."""
        return signature_options(cls)

    def factory_kwargs(self) -> dict[str, Any]:
        """Return the `device` and `dtype` of the parameters so far, for a subclass that adds more."""
        weight = next(self.parameters())
        return {"device": weight.device, "dtype": weight.dtype}

    def own_heads(self, x: Tensor, dim: int) -> Tensor:
        """Return the heads of `x`, along `dim`, that this rank has under tensor parallelism, or else all."""
        rank, ranks = self._shard
        return x if ranks == 1 else x.chunk(ranks, dim)[rank]

    def sum_of_shares(self, x: Tensor) -> Tensor:
        """Return the sum of every rank's `x` under tensor parallelism, as for a norm across heads, or `x`."""
        return x if self._tensor_group is None else self._tensor_group.share(self._tensor_group.sum(x))

    def attention_defaults(self) -> dict[str, Any]:
        """Return the options that the context's attention takes unless `mix` gives others."""
        return {}

    def backends(self, device: torch.device, dtype: torch.dtype) -> dict[str, str]:
        """Map `op_name` to the backend that would run it there. Raise `ValueError` if none can."""
        if self.op_name is None:
            return {}
        return {self.op_name: resolve_backend(self.backend, self.op_name, device, dtype, self.op_head_dim())}

    def op_head_dim(self) -> int:
        """Return the size of the widest head that the op gets."""
        return self.head_dim

    def _serve(
        self,
        given: Tokens,
        shapes: Shapes,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
        metadata: BatchMetadata | None,
    ) -> Tokens:
        if metadata is None:
            metadata = batch_metadata(
                given[0],
                shapes,
                cu_seqlens=cu_seqlens,
                attention_mask=attention_mask,
                unpad=self.unpad,
                is_cached=cache is not None,
                split=self._split,
            )
        elif cu_seqlens is not None or attention_mask is not None:
            raise ValueError("metadata stands for cu_seqlens and attention_mask, so give neither with it")
        real, packing, varlen = metadata.real, metadata.packing, metadata.varlen
        tokens = [clear_padding(x, real) for x in given]
        for observe in self._observers:
            observe(tokens, metadata, cache)
        if self._split is not None:
            run = self._run_slice if self.passes_states else self._run_split
            return [clear_padding(y, real) for y in run(tokens, metadata, self._split)]

        if packing is not None:
            tokens = [packing.pack(x) for x in tokens]
        if cache is None:
            results = self._run_stages(tokens, self._mix_context(tokens[0], varlen=varlen))
        else:
            results = run_cached(
                self, cache, tokens, real, functools.partial(self._run_on_cache, tokens, cache)
            )
        return [clear_padding(y if packing is None else packing.unpack(y), real) for y in results]

    def _mix_context(self, x: Tensor, **call: Any) -> MixContext:
        return MixContext(
            x.shape, x.device, self.backend, attention_defaults=self.attention_defaults(), **call
        )

    def _run_stages(self, tokens: Tokens, context: MixContext) -> Tokens:
        mix = self.mix if self.unpad or self.passes_states else self._guarded_mix
        return self._from_heads(mix(self._to_heads(tokens, context), context), tokens, context)

    def _run_split(self, tokens: Tokens, metadata: BatchMetadata, split: TokenSplit) -> Tokens:
        """Project this rank's tokens, and mix every token of its heads."""
        packing, varlen, own = metadata.packing, metadata.varlen, self._mix_context(tokens[0], is_slice=True)
        heads = split.to_heads(self._to_heads(tokens, own))
        if packing is not None:
            heads = {name: packing.pack(x) for name, x in heads.items()}
        context = self._mix_context(next(iter(heads.values())), varlen=varlen, split=split)
        mixed = (self.mix if self.unpad else self._guarded_mix)(heads, context)
        mixed = split.to_tokens(mixed if packing is None else packing.unpack(mixed))
        return self._from_heads(mixed, tokens, own)

    def _run_slice(self, tokens: Tokens, metadata: BatchMetadata, split: TokenSplit) -> Tokens:
        """Mix every head of this rank's tokens, from the states that the earlier ranks leave."""
        x, real = tokens[0], metadata.real
        if x.numel() == 0:
            return self._run_stages(tokens, self._mix_context(x))
        context = self._mix_context(x, by_states=Slice.of(x, metadata, split))
        if real is None or metadata.whole_mask is None:
            return self._run_stages(tokens, context)
        packing = Packing.of(real, unpad=False)
        return [packing.unpack(y) for y in self._run_stages([packing.pack(x) for x in tokens], context)]

    def _guarded_mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        """`mix` may keep documents apart by multiplying with 0, which a NaN would pass. So it meets none.

        It gets zeros from a document's first overflow on, and its output there becomes NaN.
        """
        if context.has_cache or context.cu_seqlens is None:
            return self.mix(heads, context)
        token = torch.arange(context.positions.shape[1], device=context.positions.device)
        latest = torch.where(overflowed(heads.values()), token, -1).cummax(1).values
        sound = latest < token - context.positions
        mixed = self.mix({name: clear_padding(x, sound) for name, x in heads.items()}, context)
        return select(sound, mixed, torch.nan)

    def _run_on_cache(self, tokens: Tokens, cache: Cache, decode: DecodeMetadata) -> Tokens:
        if decode.tokens == 0:
            return self._run_stages(tokens, self._mix_context(tokens[0]))
        if is_recomputed(decode.states, decode.prefix):
            return self._run_from_start(tokens, decode)
        recalled = len(decode.recalled)
        try:
            results = self._run_stages(
                tokens, self._mix_context(tokens[0], decode=decode, constants=cache._constants)
            )
            if len(decode.recalled) == recalled:  # With no state, it would start afresh at every call.
                raise NotCacheable
        except NotCacheable:
            if not (cache._may_recompute and decode.is_first):
                raise NotImplementedError(
                    f"{type(self).__name__} cannot take a cache: its mix must look along time only through "
                    "the context's methods. With new_cache(recompute=True) it runs each whole sequence again"
                ) from None
            decode.discard_layer()
            return self._run_from_start(tokens, decode)
        return results

    def _run_from_start(self, tokens: Tokens, decode: DecodeMetadata) -> Tokens:
        whole = list(extend(decode, RECOMPUTED, tokens))
        results = self._run_stages(whole, self._mix_context(whole[0]))
        return [rings.take(y, decode.seqlens.before[:, 0], decode.tokens) for y in results]

    def _to_heads(self, tokens: Tokens, context: MixContext) -> dict[str, Tensor]:
        return self.project_in(tokens[0], context)

    def _from_heads(self, mixed: Tensor, tokens: Tokens, context: MixContext) -> Tokens:
        return [self.project_out(mixed, tokens[0], context)]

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
        is_nested = any("." in name for name in self.no_weight_decay)
        for name, parameter in self.named_parameters(recurse=is_nested):
            if name in self.no_weight_decay:
                vars(parameter)["_no_weight_decay"] = True


def is_outdated(cls: type, promise: str, *methods: str) -> bool:
    """Whether `cls` inherits the attribute `promise` from above a class that redefines one of `methods`."""
    nearest = next((base for base in cls.__mro__ if {promise, *methods} & vars(base).keys()), object)
    return promise not in vars(nearest)


def reset_children(module: nn.Module) -> None:
    """Call `reset_parameters` on the outermost submodules that have it."""
    for child in module.children():
        reset = getattr(child, "reset_parameters", None)
        if reset is None:
            reset_children(child)
        else:
            reset()
