"""The cache of a layer or a model: how far each row has come, and each layer's state under its name."""

import contextlib
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from seqmix.layers.cache_names import COUNTS, check_layers, checked_counts, is_recomputed, layer_prefixes
from seqmix.layers.options import flag, positive_int, whole_number
from seqmix.layers.precision import autocast_dtype
from seqmix.ops.state import DecodeMetadata, NamedStates

Integers = Sequence[int] | Tensor


class Cache:
    """What a layer or a model has seen of each row. Get one from `new_cache`, and pass it as `cache`.

    Cached calls and the methods below change it in place. One that refuses its arguments changes nothing.
    `torch.save` stores it without its model, and once loaded it belongs to the first module that takes it.
    """

    def __init__(
        self,
        owner: nn.Module | None,
        batch_size: int,
        *,
        max_length: int | None = None,
        max_rollback: int = 0,
        recompute: bool = False,
    ) -> None:
        self._owner = owner
        self._max_length = None if max_length is None else positive_int("max_length", max_length)
        self._max_rollback = whole_number("max_rollback", max_rollback)
        self._may_recompute = flag("recompute", recompute)
        # Slots fed to each row, padding included. The host counts them, so a replayed graph's are missed.
        self._fed = [0] * positive_int("batch_size", batch_size)
        self._fed_is_length = True  # until a call has a mask or is captured
        self._last_tokens = 0
        weights = () if owner is None else owner.parameters()
        device = next((weight.device for weight in weights if not weight.is_meta), None)
        with torch.inference_mode(False):  # The two counts are those of `DecodeMetadata`.
            self._seqlens = torch.zeros(batch_size, 2, dtype=torch.int32, device=device)
        self._states = NamedStates()
        self._prefixes: dict[nn.Module, str] = {}  # of each layer's keys
        self._constants: dict[Hashable, Any] = {}  # never written to, so clones share them
        self._dtype: torch.dtype | None = None  # None until a call has made or checked the states
        self._decode: DecodeMetadata | None = None  # of the call that is running
        self._interrupted = False

    @property
    def lengths(self) -> Tensor:
        """The real tokens that each row holds, as a new int64 `[batch]` tensor."""
        return self._seqlens[:, 0].long()

    @property
    def capturable(self) -> bool:
        """Whether its layers allow a CUDA graph. It is certain only after the first call."""
        return self._uncapturable() is None

    def state_dict(self) -> dict[str, Tensor]:
        """Return a copy of all that the cache holds, as contiguous tensors whose first axis is the row.

        A layer's tensors are under its name in the model, as in `layers.0.mixer.delta_rule0.state`.
        """
        self._check_whole()
        lengths, committed = self._seqlens.long().unbind(1)
        fed = torch.maximum(lengths.new_tensor(self._fed), lengths)
        counts = lengths, committed, fed, torch.full_like(fed, self._max_rollback)
        tensors = dict(zip(COUNTS, counts, strict=True)) | self._states.flat()
        return {name: x.clone(memory_format=torch.contiguous_format) for name, x in tensors.items()}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        """Replace the contents by a copy of `tensors`, from the `state_dict` of a cache of the same model.

        That cache must have had the same `batch_size` and `max_rollback`. If this one already holds tensors
        of the same shapes, their addresses stay as they are.
        """
        seqlens, fed = checked_counts(tensors, len(self._fed), self._max_length, self._max_rollback)
        loaded = {name: x.detach() for name, x in tensors.items() if name not in COUNTS}
        states = NamedStates(loaded)
        if self._owner is not None:
            check_layers(states, layer_prefixes(self._owner))

        def layout(tensors: dict[str, Tensor]) -> dict[str, Any]:
            return {name: (x.shape, x.dtype) for name, x in tensors.items()}

        held, device = self._states.flat(), self._seqlens.device
        self._interrupted = True
        if layout(held) == layout(loaded):
            for name, x in loaded.items():
                held[name].copy_(x)
        else:
            self._states = states.map(lambda x: x.new_empty(x.shape, device=device).copy_(x))
            self._dtype, self._last_tokens = None, 0
        self._seqlens.copy_(seqlens)
        self._fed_is_length &= fed == seqlens[:, 0].tolist()
        self._fed, self._interrupted = fed, False

    def select(self, rows: Integers) -> None:
        """Keep these rows, in this order. Repeats become independent copies.

        If the batch size stays the same, so do the addresses that a CUDA graph relies on.
        """
        rows = self._checked_rows(rows)
        if not rows:
            raise ValueError("rows must name at least one row")
        index = torch.tensor(rows, device=self._seqlens.device)
        if len(rows) == len(self._fed):
            before, self._interrupted = self._interrupted, True  # in case it stops halfway
            self._map(lambda x: x.copy_(x.index_select(0, index)))
            self._interrupted = before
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
        seqlens = self._seqlens.tolist()
        for row, (count, (length, committed)) in enumerate(zip(counts, seqlens, strict=True)):
            if not 0 <= count <= length - committed:
                raise ValueError(
                    f"n must be from 0 to {length - committed} for row {row}, got {count}: the row holds "
                    f"{length} tokens, and can go back max_rollback={self._max_rollback} from its furthest"
                )
        self._seqlens[:, 0] -= torch.tensor(counts, dtype=torch.int32, device=self._seqlens.device)
        self._fed = [
            max(fed, row[0]) - count for fed, row, count in zip(self._fed, seqlens, counts, strict=True)
        ]

    def reset(self, rows: Integers | None = None) -> None:
        """Empty these rows, or all, for new sequences. The memory stays allocated."""
        if rows is None:
            self._seqlens.zero_()
            self._fed, self._states.stale, self._interrupted = [0] * len(self._fed), set(), False
            return
        rows = self._checked_rows(rows)
        self._seqlens.index_fill_(0, torch.tensor(rows, dtype=torch.int64, device=self._seqlens.device), 0)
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

    def __getstate__(self) -> dict[str, Any]:
        return {
            "tensors": self.state_dict(),
            "max_length": self._max_length,
            "recompute": self._may_recompute,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors, options = state["tensors"], {name: state[name] for name in ("max_length", "recompute")}
        max_rollback = tensors["max_rollback"]
        with torch.device(max_rollback.device):
            Cache.__init__(self, None, len(max_rollback), max_rollback=int(max_rollback[0]), **options)
        self.load_state_dict(tensors)

    def __repr__(self) -> str:
        owner = "" if self._owner is None else f"{type(self._owner).__name__}, "
        return (
            f"Cache({owner}batch_size={len(self._fed)}, "
            f"max_length={self._max_length}, max_rollback={self._max_rollback})"
        )

    @contextlib.contextmanager
    def _feeding(self, caller: nn.Module, x: Tensor, real: Tensor | None) -> Iterator[DecodeMetadata]:
        """Check a call on `x [B, T, hidden]`, and count its tokens once it has ended well."""
        dtype, tokens, states = autocast_dtype(x), x.shape[1], self._states
        is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
        self._check_call(caller, x, dtype, is_captured)
        if self._dtype is None:
            self._prefixes, self._constants = layer_prefixes(caller), {}
            check_layers(states, self._prefixes)
        if not states.tensors:
            with torch.inference_mode(False):
                self._seqlens = self._seqlens.to(x.device)
        counts = None if real is None else real.sum(1, dtype=torch.int32)
        reach = self._max_length or max(self._fed) + tokens
        self._fed_is_length &= real is None and not is_captured
        # Knowing the lengths lets ops skip kernels. A first step skips none, to compile them for a capture.
        lengths = self._fed if self._fed_is_length and tokens == self._last_tokens else None
        decode = DecodeMetadata(self._seqlens, tokens, counts, self._max_rollback, reach, states, lengths)
        self._decode = decode
        try:
            yield decode
            self._seqlens.copy_(decode.seqlens.after)
            self._owner, self._last_tokens, self._fed = caller, tokens, [fed + tokens for fed in self._fed]
            if tokens:
                self._dtype = dtype
                if len(decode.recalled) < len(states.tensors):
                    states.stale = states.tensors.keys() - decode.recalled
        except BaseException:
            if decode.is_first:
                self._states = NamedStates()
            elif decode.recalled:
                self._interrupted = True
            raise
        finally:
            self._decode = None

    def _check_call(self, caller: nn.Module, x: Tensor, dtype: torch.dtype, is_captured: bool) -> None:
        if self._owner is not None and caller is not self._owner:
            raise ValueError(
                f"cache must come from this {type(caller).__name__}'s new_cache, "
                f"got that of another module, a {type(self._owner).__name__}"
            )
        self._check_whole()
        if x.shape[0] != len(self._fed):
            raise ValueError(f"the input must have the cache's {len(self._fed)} rows, got {len(x)}")
        if self._max_length is not None and max(self._fed) + x.shape[1] > self._max_length:
            raise ValueError(
                f"{x.shape[1]} more tokens would pass the cache's max_length={self._max_length}: "
                f"a row has had {max(self._fed)}, padding included"
            )
        if self._states.tensors and x.device != self._seqlens.device:
            raise ValueError(
                f"the input must be on the cache's device, {self._seqlens.device}, got {x.device}"
            )
        if self._dtype not in (None, dtype):
            raise TypeError(
                f"the cache holds {self._dtype}, from its first call, but this call computes in {dtype}; "
                "keep the dtype and autocast the same"
            )
        if is_captured and (layer := self._uncapturable()) is not None:
            raise NotImplementedError(f"{type(layer).__name__} cannot take a cache in a CUDA graph")
        if is_captured and (self._dtype is None or self._max_length is None):
            raise RuntimeError(
                "a CUDA graph needs a cache with max_length set, and one call before the capture"
            )

    def _check_whole(self) -> None:
        if self._interrupted:
            raise RuntimeError("the cache was left half updated by a call that failed; reset() it")

    def _uncapturable(self) -> nn.Module | None:
        prefixes = {} if self._owner is None else layer_prefixes(self._owner)
        for layer, prefix in prefixes.items():
            if not getattr(layer, "capturable", True) or is_recomputed(self._states, prefix):
                return layer
        return None

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        """Replace every tensor, all at once."""
        states = self._states.map(function)
        with torch.inference_mode(False):
            self._seqlens, self._states = function(self._seqlens), states

    def _checked_rows(self, rows: Integers) -> list[int]:
        rows = _integers("rows", rows)
        for row in rows:
            if not 0 <= row < len(self._fed):
                raise IndexError(f"rows must be from 0 to {len(self._fed) - 1}, got {row}")
        return rows


# So that `torch.load` takes a cache under its default, `weights_only=True`.
torch.serialization.add_safe_globals([Cache])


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
    run: Callable[[DecodeMetadata], list[Tensor]],
) -> list[Tensor]:
    """`run` a layer or a model on `tokens` as one cached call: no autograd, no compiler.

    The layers of a model join the model's call, so every check comes before the first change.
    """
    if not isinstance(cache, Cache):
        raise TypeError(f"cache must be None or come from new_cache, got {type(cache).__name__}")
    if torch.compiler.is_compiling():
        return torch.compiler.disable(run_cached)(caller, cache, tokens, real, run)
    if (decode := cache._decode) is not None:
        if caller not in cache._prefixes:
            raise ValueError(f"this {type(caller).__name__} joined the model after the cache's first call")
        decode.prefix = cache._prefixes[caller]
        return run(decode)
    if torch.is_grad_enabled():
        with torch.no_grad():
            results = run_cached(caller, cache, tokens, real, run)
        return [_NoBackward.apply(y, *tokens, *caller.parameters()) for y in results]
    with cache._feeding(caller, tokens[0], real) as decode:
        return run(decode)


class _NoBackward(torch.autograd.Function):
    """Makes a backward pass fail, where a detached result would give wrong gradients in silence."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, *sources: Tensor) -> Tensor:
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> None:
        raise RuntimeError("cannot backpropagate through a call with a cache; train with cache=None")
