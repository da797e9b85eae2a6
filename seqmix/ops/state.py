"""One cached call: where each row stands before and after it, and the states of the ops that it runs.

A row's place is two counts of real tokens, kept on the device:

    length    <-  length + the call's real tokens
    committed <-  max(committed, length - max_rollback)

Nothing that cannot be undone is done to a token until it is committed, and no op looks beyond ``length``. So
a rollback only lowers ``length``, and a reset only clears both counts.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from seqmix.ops import rings
from seqmix.ops.checks import Shapes
from seqmix.ops.tracing import is_readable

# The most tokens a row that the decode kernels take in one call.
MAX_DECODE_TOKENS = 16

# What one op keeps: a named tuple or a dict of tensors, or None in their place, whose first axis is the row.
State = TypeVar("State", bound=tuple[Any, ...] | dict[str, Tensor])


class CacheSeqlens(NamedTuple):
    """``length`` and ``committed``, int32 ``[B, 2]``."""

    before: Tensor
    after: Tensor


class NamedStates:
    """Every op's state in a cache, under a key that names the layer and the op: ``layers.0.mixer.conv0``."""

    def __init__(self, flat: Mapping[str, Tensor] | None = None) -> None:
        self.tensors: dict[str, dict[str, Any]] = {}
        self.kinds: dict[str, Callable[..., Any]] = {}  # each state's class; a loaded one has none until used
        self.stale: set[str] = set()  # those that a call has left out
        for name, x in (flat or {}).items():
            key, _, field = name.rpartition(".")
            self.tensors.setdefault(key, {})[field] = x

    def flat(self) -> dict[str, Tensor]:
        """The tensors that are up to date, each under its state's key and its own name."""
        return {
            f"{key}.{field}": x
            for key, fields in self.tensors.items()
            for field, x in fields.items()
            if x is not None and key not in self.stale
        }

    def map(self, function: Callable[[Tensor], Tensor]) -> "NamedStates":
        new = NamedStates()
        with torch.inference_mode(False):  # as in ``DecodeMetadata.recall``
            for key, fields in self.tensors.items():
                new.tensors[key] = {field: x if x is None else function(x) for field, x in fields.items()}
        new.kinds, new.stale = dict(self.kinds), set(self.stale)
        return new

    def add(self, key: str, empty: Any) -> None:
        """Keep the state ``empty``, or check the loaded one against it. Its axis of size 0 may grow."""
        fields, loaded = _fields(empty), self.tensors.get(key)
        if loaded is not None:
            wanted = {name: x for name, x in fields.items() if x is not None}
            if not _fits(loaded, wanted):
                raise ValueError(
                    f"the loaded cache is of another model or dtype: {key} holds {_describe(loaded)}, "
                    f"but this call needs {_describe(wanted)}"
                )
        self.tensors[key], self.kinds[key] = fields | (loaded or {}), type(empty)


class DecodeMetadata:
    """Each row's real tokens come first in the call's tensors, and padding after them.

    Args:
        seqlens: ``length`` and ``committed`` before the call.
        counts: Each row's real tokens, int32 ``[B]``. None stands for all ``tokens``.
        reach: No row is longer than this after the call, or after a replay of it.
        states: The cache's. There are none on its first call.
        lengths: Each row's ``length`` before the call, where the host knows them.
    """

    def __init__(
        self,
        seqlens: Tensor,
        tokens: int,
        counts: Tensor | None,
        max_rollback: int,
        reach: int,
        states: NamedStates,
        lengths: Sequence[int] | None = None,
    ) -> None:
        if counts is None and max_rollback == 0:
            after = seqlens + tokens
        else:
            length = seqlens[:, 0] + (tokens if counts is None else counts)
            after = torch.stack([length, torch.maximum(seqlens[:, 1], length - max_rollback)], dim=1)
        self.seqlens = CacheSeqlens(seqlens, after)
        self.tokens, self.max_rollback, self.reach = tokens, max_rollback, reach
        self.has_padding, self.is_first = counts is not None, not states.tensors
        self.is_whole_prompt = self.is_first and not self.has_padding  # so the host knows every position
        self.prefix = ""  # of the keys of the layer that is running
        self.recalled: set[str] = set()
        # What an op last checked in this call, and the options that it found. A model's layers are alike.
        self.last_checked: tuple[Any, Any] = None, None
        self.states, self._lengths = states, lengths

    def recall(
        self, op: str, create: Callable[[], State], grow: Callable[[State], State] | None = None
    ) -> State:
        """The running layer's state for ``op``: made by ``create`` at first, and passed through ``grow``.

        A layer that calls an op several times has a state for each, numbered from 0.
        """
        states, number = self.states, 0
        while (key := f"{self.prefix}{op}{number}") in self.recalled:
            number += 1
        if key in states.stale or not (self.is_first or key in states.tensors):
            raise RuntimeError(
                f"{key} has missed tokens of this cache, since an earlier call left it out; use a new cache"
            )
        if key not in states.kinds:
            # Tensors made in inference mode could never be updated outside it.
            with torch.inference_mode(False):
                states.add(key, create())
        self.recalled.add(key)
        state = states.kinds[key](**states.tensors[key])
        if grow is not None and (larger := grow(state)) is not state:
            state, states.tensors[key] = larger, _fields(larger)
        return state

    def append(self, ring: Tensor, x: Tensor) -> None:
        """Put the real tokens of this call's ``x`` into ``ring``."""
        if self.is_whole_prompt:
            rings.fill(ring, x)
        else:
            rings.write(ring, x, self.seqlens.before[:, 0], self.seqlens.after[:, 0])

    def discard_layer(self) -> None:
        """Drop the states that the running layer has made in this first call."""
        for key in [key for key in self.recalled if key.startswith(self.prefix)]:
            self.recalled.remove(key)
            del self.states.tensors[key], self.states.kinds[key]

    def stretched(self, factor: int) -> "DecodeMetadata":
        """The same call, for an op that sees each token as ``factor`` in a row."""
        inner = copy.copy(self)
        inner.seqlens = CacheSeqlens(*(factor * seqlens for seqlens in self.seqlens))
        inner.tokens, inner.max_rollback = factor * self.tokens, factor * self.max_rollback
        inner.reach, inner._lengths = factor * self.reach, None
        return inner

    def most(self, counts: Tensor, limit: int) -> int:
        """A bound on per-row counts of earlier tokens. It is ``limit`` where reading them would stall."""
        if self.is_first:
            return 0
        return min(int(counts.max()), limit) if is_readable(counts) else limit

    def may_commit_past(self, period: int) -> bool:
        """False if the host can tell that no row's ``committed`` reaches a new multiple of ``period``."""
        if self._lengths is None:
            return True
        # It is at least length - max_rollback already, and rises only to keep that so.
        return any((length - self.max_rollback) % period + self.tokens >= period for length in self._lengths)

    def checked_shapes(self, **layouts: tuple[Tensor | None, str]) -> Shapes:
        """Check an op's tensors, which must cover the rows and tokens of this call."""
        shapes = Shapes()
        shapes["B"], shapes["T"] = self.seqlens.before.shape[0], self.tokens
        for name, (x, layout) in layouts.items():
            if x is not None:
                shapes.check(name, x, layout)
        return shapes


def _fields(state: Any) -> dict[str, Any]:
    return state if isinstance(state, dict) else state._asdict()


def _fits(loaded: dict[str, Tensor], empty: dict[str, Tensor]) -> bool:
    if {n: (x.ndim, x.dtype) for n, x in loaded.items()} != {n: (x.ndim, x.dtype) for n, x in empty.items()}:
        return False
    sizes = {pair for name, x in empty.items() for pair in zip(x.shape, loaded[name].shape, strict=True)}
    different = [wanted for wanted, found in sizes if wanted != found or wanted == 0]
    return different in ([], [0])


def _describe(tensors: dict[str, Tensor]) -> str:
    return ", ".join(f"{name} {list(x.shape)} in {x.dtype}" for name, x in tensors.items())
