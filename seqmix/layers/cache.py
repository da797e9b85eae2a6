"""The cache of a layer or a model: how far each row has come, and what the ops remember of it."""

import contextlib
import numbers
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from seqmix.layers.options import positive_int, whole_number
from seqmix.layers.precision import narrow_dtype
from seqmix.ops.state import DecodeMetadata

Integers = Sequence[int] | Tensor


class Cache:
    """What a layer or a model has seen of each row. Get one from `new_cache`, and pass it as `cache`.

    Cached calls and the methods below change it in place. One that refuses its arguments changes nothing.
    """

    def __init__(self, owner: nn.Module, batch_size: int, max_length: int | None, max_rollback: int) -> None:
        self._owner = owner
        self._max_length = None if max_length is None else positive_int("max_length", max_length)
        self._max_rollback = whole_number("max_rollback", max_rollback)
        self._basic = basic_cache_type(owner)
        if self._basic and max_rollback:
            raise NotImplementedError(
                f"{self._basic} cannot roll back, so its cache needs max_rollback=0, got {max_rollback}"
            )
        # Slots fed to each row, padding included. The host counts them, so a replayed graph's are missed.
        self._fed = [0] * positive_int("batch_size", batch_size)
        self._fed_is_length = True  # until a call has a mask or is captured
        self._last_tokens = 0
        device = next((weight.device for weight in owner.parameters() if not weight.is_meta), None)
        with torch.inference_mode(False):
            self._marks = torch.zeros(batch_size, 2, dtype=torch.int32, device=device)  # see `Feed`
        self._memories: list[Any] = []
        self._constants: dict[Hashable, Tensor] = {}  # never written to, so clones share them
        self._dtype: torch.dtype | None = None
        self._feed: DecodeMetadata | None = None
        self._interrupted = False

    @property
    def lengths(self) -> Tensor:
        """The real tokens that each row holds, as a new int64 `[batch]` tensor."""
        return self._marks[:, 0].long()

    def select(self, rows: Integers) -> None:
        """Keep these rows, in this order. Repeats become independent copies.

        If the batch size stays the same, so do the addresses that a CUDA graph relies on.
        """
        rows = self._checked_rows(rows)
        if not rows:
            raise ValueError("rows must name at least one row")
        index = torch.tensor(rows, device=self._marks.device)
        if len(rows) == len(self._fed):
            with self._changing():
                self._map(lambda x: x.copy_(x.index_select(0, index)))
        else:
            self._map(lambda x: x.index_select(0, index))
        self._fed = [self._fed[row] for row in rows]

    def rollback(self, n: int | Integers) -> None:
        """Forget each row's last `n` real tokens. `n` is one count, or one for each row.

        A row can go back `max_rollback` tokens from the furthest that it has been, in one call or several.
        """
        one_count = isinstance(n, numbers.Number) or (isinstance(n, Tensor) and n.ndim == 0)
        counts = _integers(
            "n", [n.item() if isinstance(n, Tensor) else n] * len(self._fed) if one_count else n
        )
        if len(counts) != len(self._fed):
            raise ValueError(
                f"n must hold one count for each of the {len(self._fed)} rows, got {len(counts)}"
            )
        marks = self._marks.tolist()
        for row, (count, (length, settled)) in enumerate(zip(counts, marks, strict=True)):
            if not 0 <= count <= length - settled:
                raise ValueError(
                    f"n must be from 0 to {length - settled} for row {row}, got {count}: the row holds "
                    f"{length} tokens, and can go back max_rollback={self._max_rollback} from its furthest"
                )
        self._marks[:, 0] -= torch.tensor(counts, dtype=torch.int32, device=self._marks.device)
        self._fed = [
            max(fed, mark[0]) - count for fed, mark, count in zip(self._fed, marks, counts, strict=True)
        ]

    def reset(self, rows: Integers | None = None) -> None:
        """Empty these rows, or all, for new sequences. The memory stays allocated."""
        if rows is None:
            self._marks.zero_()
            self._fed, self._interrupted = [0] * len(self._fed), False
            return
        rows = self._checked_rows(rows)
        self._marks.index_fill_(0, torch.tensor(rows, dtype=torch.int64, device=self._marks.device), 0)
        for row in rows:
            self._fed[row] = 0

    def clone(self) -> Self:
        """Return a cache for the same layer or model that shares no memory with this one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _fed=list(self._fed))
        twin._map(torch.clone)
        return twin

    def __copy__(self) -> Self:
        """A shallow copy would share the tensors but not the host's counts, so calls would corrupt both."""
        return self.clone()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.clone()

    def __repr__(self) -> str:
        return (
            f"Cache({type(self._owner).__name__}, batch_size={len(self._fed)}, "
            f"max_length={self._max_length}, max_rollback={self._max_rollback})"
        )

    @contextlib.contextmanager
    def _feeding(self, caller: nn.Module, x: Tensor, real: Tensor | None) -> Iterator[DecodeMetadata]:
        """Check a call on `x [B, T, hidden]`, and count its tokens once it has ended well.

        The layers of a model join the model's call, so every check comes before the first change.
        """
        if self._feed is not None:
            yield self._feed
            return
        dtype, tokens = narrow_dtype(x), x.shape[1]
        is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
        self._check_call(caller, x, dtype, is_captured)
        if not self._memories:
            self._map(lambda marks: marks.to(x.device))
        counts = None if real is None else real.sum(1, dtype=torch.int32)
        reach = self._max_length or max(self._fed) + tokens
        self._fed_is_length &= real is None and not is_captured
        # Knowing the lengths lets ops skip kernels. A first step skips none, to compile them for a capture.
        lengths = self._fed if self._fed_is_length and tokens == self._last_tokens else None
        feed = DecodeMetadata(self._marks, tokens, counts, self._max_rollback, reach, self._memories, lengths)
        self._feed = feed
        try:
            yield feed
            self._marks.copy_(feed.seqlens.after)
            self._dtype, self._last_tokens, self._fed = dtype, tokens, [fed + tokens for fed in self._fed]
        except BaseException:
            if feed.is_first:
                self._memories.clear()
            elif feed.recalled:
                self._interrupted = True
            raise
        finally:
            self._feed = None

    def _check_call(self, caller: nn.Module, x: Tensor, dtype: torch.dtype, is_captured: bool) -> None:
        if caller is not self._owner:
            raise ValueError(
                f"cache must come from this {type(caller).__name__}'s new_cache, "
                f"got that of another module, a {type(self._owner).__name__}"
            )
        if self._interrupted:
            raise RuntimeError("the cache was left half updated by a call that failed; reset() it")
        if x.shape[0] != len(self._fed):
            raise ValueError(f"the input must have the cache's {len(self._fed)} rows, got {len(x)}")
        if self._max_length is not None and max(self._fed) + x.shape[1] > self._max_length:
            raise ValueError(
                f"{x.shape[1]} more tokens would pass the cache's max_length={self._max_length}: "
                f"a row has had {max(self._fed)}, padding included"
            )
        if self._memories and x.device != self._marks.device:
            raise ValueError(f"the input must be on the cache's device, {self._marks.device}, got {x.device}")
        if self._memories and dtype != self._dtype:
            raise TypeError(
                f"the cache holds {self._dtype}, from its first call, but this call computes in {dtype}; "
                "keep the dtype and autocast the same"
            )
        may_be_captured = self._memories and self._max_length is not None and not self._basic
        if is_captured and not may_be_captured:
            if self._basic:
                raise NotImplementedError(f"{self._basic} cannot take a cache in a CUDA graph")
            raise RuntimeError(
                "a CUDA graph needs a cache with max_length set, and one call before the capture"
            )

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Leave the cache marked as unusable if the enclosed change stops halfway."""
        before, self._interrupted = self._interrupted, True
        yield
        self._interrupted = before

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace every tensor, all at once."""
        with torch.inference_mode(False):
            memories = [m._make(x if x is None else function(x) for x in m) for m in self._memories]
            self._marks, self._memories = function(self._marks), memories

    def _checked_rows(self, rows: Integers) -> list[int]:
        rows = _integers("rows", rows)
        for row in rows:
            if not 0 <= row < len(self._fed):
                raise IndexError(f"rows must be from 0 to {len(self._fed) - 1}, got {row}")
        return rows


def basic_cache_type(owner: nn.Module) -> str | None:
    """The type of the first layer in `owner` whose cache can neither roll back nor enter a CUDA graph."""
    return next(
        (vars(layer)["_basic_cache"] for layer in owner.modules() if "_basic_cache" in vars(layer)), None
    )


def _integers(name: str, given: Any) -> list[int]:
    items = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(items, Sequence) or any(
        isinstance(item, bool) or not isinstance(item, numbers.Integral) for item in items
    ):
        raise TypeError(f"{name} must hold integers, in a sequence or a tensor of one axis, got {given!r}")
    return [int(item) for item in items]


def run_cached(
    caller: nn.Module,
    cache: Cache,
    tokens: list[Tensor],
    real: Tensor | None,
    cu_seqlens: Tensor | None,
    steps: Callable[[DecodeMetadata], list[Tensor]],
) -> list[Tensor]:
    """Run the `steps` of a layer or a model on `tokens` as one cached call: no autograd, no compiler."""
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be None or come from new_cache, got {type(cache).__name__}")
    if cu_seqlens is not None:
        raise ValueError("give cu_seqlens or cache, not both; a cache takes one sequence a row, with a mask")
    if torch.compiler.is_compiling():
        return torch.compiler.disable(run_cached)(caller, cache, tokens, real, cu_seqlens, steps)
    if torch.is_grad_enabled():
        with torch.no_grad():
            results = run_cached(caller, cache, tokens, real, cu_seqlens, steps)
        return [_NoBackward.apply(y, *tokens, *caller.parameters()) for y in results]
    with cache._feeding(caller, tokens[0], real) as feed:
        return steps(feed)


class _NoBackward(torch.autograd.Function):
    """Makes a backward pass fail, where a detached result would give wrong gradients in silence."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *sources: Tensor) -> Tensor:
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> None:
        raise RuntimeError("cannot backpropagate through a call with a cache; train with cache=None")
