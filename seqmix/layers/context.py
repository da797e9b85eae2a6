"""What a layer's steps are given: the ops that look along time, bound to the call's packing or cache."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from seqmix import ops
from seqmix.ops.attn.state import cached_attention, cached_path_attention
from seqmix.ops.conv.api import short_convolution
from seqmix.ops.conv.state import cached_convolution
from seqmix.ops.delta.state import cached_delta_rule
from seqmix.ops.state import DecodeMetadata


class MixContext:
    """The call that a layer's steps are serving. Later versions may add attributes.

    A `mix` that looks along time only through these methods gets packing, padding and caching from them. It
    must call the same ones, in the same order, every time.
    """

    def __init__(self, *, cu_seqlens: Tensor | None = None) -> None:
        self._cu_seqlens = cu_seqlens

    @property
    def cu_seqlens(self) -> Tensor | None:
        """The int32 boundaries of the documents in the one packed row, or None when each row is a document.

        A masked batch arrives packed too. Tokens after the last boundary are padding: their input is 0 and
        their output is discarded. This is for a layer that mixes by itself, and so cannot take a cache: in a
        cached call, reading it raises `NotImplementedError`.
        """
        return self._cu_seqlens

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        g: Tensor | None = None,
        scale: float | None = None,
        window: int | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Return `ops.attention` over each sequence."""
        return ops.attention(
            q, k, v, g=g, scale=scale, window=window, cu_seqlens=self.cu_seqlens, backend=backend
        )

    def path_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        w: Tensor,
        beta: Tensor,
        *,
        g: Tensor | None = None,
        scale: float | None = None,
        window: int | None = None,
        backend: str = "auto",
    ) -> Tensor:
        """Return `ops.path_attention` over each sequence."""
        return ops.path_attention(
            q, k, v, w, beta, g=g, scale=scale, window=window, cu_seqlens=self.cu_seqlens, backend=backend
        )

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        beta: Tensor,
        g: Tensor | None = None,
        scale: float | None = None,
        normalize_qk: bool = False,
        backend: str = "auto",
    ) -> Tensor:
        """Return the output of `ops.delta_rule` over each sequence."""
        return ops.delta_rule(
            q,
            k,
            v,
            beta=beta,
            g=g,
            scale=scale,
            normalize_qk=normalize_qk,
            cu_seqlens=self.cu_seqlens,
            backend=backend,
        )[0]

    def _convolve(self, x: Tensor, weight: Tensor, unit_length: bool, backend: str) -> Tensor:
        return short_convolution(
            x, weight, cu_seqlens=self.cu_seqlens, unit_length=unit_length, backend=backend
        )

    def _positions(self, x: Tensor) -> Tensor:
        """Positions for the tokens of `x`, `[batch or 1, time]`. Only their differences mean anything."""
        return torch.arange(x.shape[1], device=x.device)[None]

    def _constant(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """A tensor that depends on `key` alone, and that nothing may write to. A cache computes it once."""
        return compute()

    def _stretched(self, steps: int, run: Callable[["MixContext"], Tensor]) -> Tensor:
        """Call `run` with a context whose ops see each token as `steps` in a row."""
        return run(MixContext(cu_seqlens=None if self.cu_seqlens is None else steps * self.cu_seqlens))


class CachedContext(MixContext):
    """The same ops, continuing the sequences in a cache. Each row's real tokens come before its padding."""

    def __init__(
        self, feed: DecodeMetadata, layer_name: str, constants: dict[Hashable, Tensor] | None = None
    ) -> None:
        self._feed, self._layer_name, self._recalled = feed, layer_name, feed.recalled
        self._constants = {} if constants is None else constants

    @property
    def cu_seqlens(self) -> Tensor | None:
        raise self._refusal()

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        g: Tensor | None = None,
        scale: float | None = None,
        window: int | None = None,
        backend: str = "auto",
    ) -> Tensor:
        return cached_attention(self._feed, q, k, v, g=g, scale=scale, window=window, backend=backend)

    def path_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        w: Tensor,
        beta: Tensor,
        *,
        g: Tensor | None = None,
        scale: float | None = None,
        window: int | None = None,
        backend: str = "auto",
    ) -> Tensor:
        return cached_path_attention(
            self._feed, q, k, v, w, beta, g=g, scale=scale, window=window, backend=backend
        )

    def delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        beta: Tensor,
        g: Tensor | None = None,
        scale: float | None = None,
        normalize_qk: bool = False,
        backend: str = "auto",
    ) -> Tensor:
        return cached_delta_rule(
            self._feed, q, k, v, beta=beta, g=g, scale=scale, normalize_qk=normalize_qk, backend=backend
        )

    def _convolve(self, x: Tensor, weight: Tensor, unit_length: bool, backend: str) -> Tensor:
        return cached_convolution(self._feed, x, weight, unit_length=unit_length, backend=backend)

    def _positions(self, x: Tensor) -> Tensor:
        lengths = self._feed.seqlens.before[:, :1]
        return lengths.long() if x.shape[1] == 1 else lengths + super()._positions(x)

    def _constant(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        # A cache's first call is never captured, so what is kept here has really been computed.
        if key not in self._constants:
            self._constants[key] = compute()
        return self._constants[key]

    def _stretched(self, steps: int, run: Callable[[MixContext], Tensor]) -> Tensor:
        with self._feed.stretched(steps) as feed:
            return run(CachedContext(feed, self._layer_name, self._constants))

    def check_used(self) -> None:
        """A layer that has left nothing in the cache would start afresh at every call."""
        if self._feed.recalled == self._recalled:
            raise self._refusal()

    def _refusal(self) -> NotImplementedError:
        return NotImplementedError(
            f"{self._layer_name} cannot take a cache: its mix must look along time only through the "
            "context's attention, path_attention and delta_rule"
        )
