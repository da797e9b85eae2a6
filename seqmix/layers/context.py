"""What a layer looks along time with: the ops, bound to the call's documents or to its cache."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from seqmix import ops
from seqmix.layers.history import cached_history, visible_in_documents
from seqmix.layers.options import positive_int
from seqmix.layers.padding import TokenSplit
from seqmix.layers.past import Past, cached_past, past_of
from seqmix.layers.precision import autocast_dtype
from seqmix.layers.recurrence import Recurrence, cached_recurrence, run_recurrence
from seqmix.layers.slices import Slice
from seqmix.ops.attn.state import cached_attention, cached_path_attention
from seqmix.ops.conv.api import short_convolutions
from seqmix.ops.conv.arguments import Operand
from seqmix.ops.conv.state import cached_convolutions
from seqmix.ops.linear.state import cached_delta_rule, cached_linear_attention
from seqmix.ops.state import DecodeMetadata
from seqmix.ops.tracing import needs_gradients
from seqmix.ops.varlen import Varlen, varlen_of

Value = TypeVar("Value")


class NotCacheable(Exception):
    """A cached `mix` has looked along time by itself."""


class MixContext:
    """The call that a layer is serving. Later versions may add attributes.

    A `mix` that looks along time only through these members gets packing, padding, a cache and context
    parallelism from them. It must make the same calls, in the same order, every time. The ops run on the
    layer's backend unless they are given a `backend`.
    """

    def __init__(
        self,
        size: Sequence[int],
        device: torch.device,
        backend: str = "auto",
        *,
        varlen: Varlen | None = None,
        decode: DecodeMetadata | None = None,
        constants: dict[Hashable, Any] | None = None,
        split: TokenSplit | None = None,
        is_slice: bool = False,
        by_states: Slice | None = None,
        attention_defaults: dict[str, Any] | None = None,
    ) -> None:
        self._rows, self._tokens, self._device = size[0], size[1], device
        self._varlen, self._decode, self._split, self._is_slice = varlen, decode, split, is_slice
        self._by_states, self._attention_defaults = by_states, attention_defaults or {}
        self._constants = {} if constants is None else constants
        self._positions: Tensor | None = None
        self._cast: tuple[Tensor, Tensor] | None = None
        #: The layer's backend.
        self.backend = backend

    def attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Return `ops.attention` over each sequence, with these `options`.

        They default to a `SoftmaxMixer`'s own. Under context parallelism `sinks` are still every head's.
        """
        options = self._attention_options(options)
        if self._decode is not None:
            return cached_attention(self._decode, q, k, v, **options)
        return ops.attention(q, k, v, cu_seqlens=self._documents(), **options)

    def path_attention(
        self, q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, **options: Any
    ) -> Tensor:
        """Return `ops.path_attention` over each sequence, with `options` as for `attention`."""
        options = self._attention_options(options)
        if self._decode is not None:
            return cached_path_attention(self._decode, q, k, v, w, beta, **options)
        return ops.path_attention(q, k, v, w, beta, cu_seqlens=self._documents(), **options)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Return the output of `ops.delta_rule` over each sequence, with these `options`."""
        options.setdefault("backend", self.backend)
        if self._decode is not None:
            return cached_delta_rule(self._decode, q, k, v, **options)
        if self._by_states is not None:
            return self._by_states.delta_rule(q, k, v, **options)
        return ops.delta_rule(q, k, v, cu_seqlens=self._documents(), **options)[0]

    def linear_attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        """Return the output of `ops.linear_attention` over each sequence, with these `options`."""
        options.setdefault("backend", self.backend)
        if self._decode is not None:
            return cached_linear_attention(self._decode, q, k, v, **options)
        if self._by_states is not None:
            return self._by_states.linear_attention(q, k, v, **options)
        return ops.linear_attention(q, k, v, cu_seqlens=self._documents(), **options)[0]

    def short_convolution(
        self, x: Tensor, weight: Tensor, *, bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        """Return what `ShortConvolution` does, with a `weight` of shape `[heads * dim, 1, width]`."""
        return self.short_convolutions([(x, weight, bias)], **options)[0]

    def short_convolutions(self, operands: Sequence[Operand], **options: Any) -> list[Tensor]:
        """Return `short_convolution` for each `(x, weight, bias)`. Up to three can share a launch."""
        options.setdefault("backend", self.backend)
        if self._decode is not None:
            return cached_convolutions(self._decode, operands, **options)
        if self._by_states is not None:
            return self._by_states.short_convolutions(operands, **options)
        if self._split is not None:
            own = self._split.own_part
            operands = [
                (x, own(weight, 0), bias if bias is None else own(bias, 0)) for x, weight, bias in operands
            ]
        return short_convolutions(operands, cu_seqlens=self.cu_seqlens, **options)

    def recurrence(self, fn: Recurrence, *inputs: Tensor, state_shape: Sequence[int]) -> Tensor:
        """Run a recurrence of your own over each sequence, and return its output.

        A cache keeps the state, and to roll back it runs `fn` again on the inputs that it has kept.

        Args:
            fn: Called as `fn(*inputs, initial_state=..., cu_seqlens=...)`, it returns the output,
                `[batch, time, ...]`, and each sequence's final state. If `cu_seqlens` is None each row is a
                sequence. Otherwise there is one row, and the int32 boundaries cut all of it into sequences,
                some of which may be empty. Anything that varies from token to token must come as an input.
            inputs: `[batch, time, ...]` each.
            state_shape: Of one sequence's state. States are `[sequences, *state_shape]` and start at 0. They
                are float32, or float64 if the first input is.
        """
        self._check_tokens("recurrence", inputs)
        if self._decode is not None:
            return cached_recurrence(self._decode, fn, inputs, state_shape)
        return run_recurrence(fn, inputs, state_shape, self.cu_seqlens)

    def history(self, *tensors: Tensor) -> tuple[tuple[Tensor, ...], Tensor]:
        """Return `tensors` with all earlier tokens, and a mask of those that each new token may see.

        Each tensor goes from `[batch, time, ...]` to `[batch, S, ...]`, where `S` may include unused slots
        that hold 0. The mask is boolean, `[batch, time, S]`. A token sees its own sequence, up to itself.
        """
        self._check_tokens("history", tensors)
        if self._decode is not None:
            return cached_history(self._decode, tensors)
        self._documents()  # A slice has no history.
        return tensors, visible_in_documents(self.positions).expand(self._rows, -1, -1)

    def past(self, *tensors: Tensor, window: int | None = None) -> tuple[tuple[Tensor, ...], Past]:
        """Return `tensors` after the earlier tokens that a cache has kept, and a `Past` that attends.

        It is `history` for long sequences: there is no mask, and a `window` bounds what is kept.
        """
        self._check_tokens("past", tensors)
        window = None if window is None else positive_int("window", window)
        if self._decode is not None:
            return cached_past(self._decode, tensors, window, self._attention_options({}))
        return tensors, past_of(self.positions, window, self.cu_seqlens, self._attention_options({}))

    @property
    def positions(self) -> Tensor:
        """Each token's position from the start of its document, int64 `[batch or 1, time]`."""
        if self._by_states is not None:
            return self._by_states.positions
        if (varlen := self._documents()) is not None:
            return varlen.positions
        if self._positions is None:
            if self._decode is None:
                self._positions = torch.arange(self._tokens, device=self._device)[None]
            elif self._tokens == 1:
                self._positions = self._decode.seqlens.before[:, :1].long()
            else:
                new = torch.arange(self._tokens, device=self._device)
                self._positions = self._decode.seqlens.before[:, :1] + new
        return self._positions

    @property
    def cu_seqlens(self) -> Tensor | None:
        """The int32 boundaries of the documents in the one packed row, or None when each row is a document.

        Tokens after the last boundary are padding: their input is 0 and their output is discarded. This is
        for a `mix` that looks along time by itself, and a type that reads it takes no cache.
        """
        if self._decode is not None:
            raise NotCacheable
        varlen = self._documents()
        return None if varlen is None else varlen.cu_seqlens

    @property
    def has_cache(self) -> bool:
        """Whether this call continues the rows of a cache."""
        return self._decode is not None

    def autocast(self, x: Tensor) -> Tensor:
        """Cast `x` as `torch.autocast` would, once for all that `project_in` and `project_out` do with it."""
        dtype = autocast_dtype(x)
        if dtype == x.dtype:
            return x
        if torch.compiler.is_compiling():
            return x.to(dtype)
        source, cast = self._cast or (None, x)
        if source is not x or cast.dtype != dtype or cast.requires_grad != needs_gradients((x,)):
            self._cast = x, (cast := x.to(dtype))
        return cast

    def constant(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which depends on `key` alone and is never changed. A cache computes it once."""
        if torch.compiler.is_compiling():  # A guard on the key could tie the graph to one layer.
            return compute()
        # A cache's first call is never captured, so what is kept here has really been computed.
        if key not in self._constants:
            self._constants[key] = compute()
        return self._constants[key]

    def stretched(self, factor: int) -> "MixContext":
        """Return the context for tensors in which each token has become `factor` in a row."""
        tokens, varlen = factor * self._tokens, self._documents() if self._by_states is None else None
        return MixContext(
            (self._rows, tokens),
            self._device,
            self.backend,
            varlen=None if varlen is None else varlen_of(factor * varlen.cu_seqlens, tokens),
            decode=None if self._decode is None else self._decode.stretched(factor),
            constants=self._constants,
            split=self._split,
            by_states=None if self._by_states is None else self._by_states.stretched(factor),
            attention_defaults=self._attention_defaults,
        )

    def _attention_options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = {"backend": self.backend, **self._attention_defaults, **given}
        if self._split is not None and options.get("sinks") is not None:
            options["sinks"] = self._split.own_part(options["sinks"], 0)
        return options

    def _documents(self) -> Varlen | None:
        if self._is_slice:
            raise NotImplementedError(
                "under context parallelism only mix may look along time: project_in and project_out have "
                "a slice of the tokens"
            )
        if self._by_states is not None:
            raise NotImplementedError(
                "under context parallelism a type with passes_states = True may look along time only "
                "through delta_rule, linear_attention, short_convolution and positions"
            )
        return self._varlen

    def _check_tokens(self, method: str, tensors: Sequence[Tensor]) -> None:
        if not tensors:
            raise TypeError(f"context.{method} needs at least one tensor")
        for x in tensors:
            if not isinstance(x, Tensor):
                raise TypeError(f"context.{method} takes tensors, got {type(x).__name__}")
            if x.shape[:2] != (self._rows, self._tokens):
                raise ValueError(
                    f"context.{method} takes tensors shaped [batch={self._rows}, time={self._tokens}, ...], "
                    f"got {list(x.shape)}"
                )
