"""One cached call: where each row stands before and after it, and the states of the ops that it runs.

A row's place is two counts of real tokens, kept on the device:

    length    <-  length + the call's real tokens
    committed <-  max(committed, length - max_rollback)

Nothing that cannot be undone is done to a token until it is committed, and no op looks beyond ``length``. So
a rollback only lowers ``length``, and a reset only clears both counts.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from seqmix.ops.checks import Shapes

# The most tokens a row that the decode kernels take in one call.
MAX_DECODE_TOKENS = 16

# A named tuple of tensors, or None in their place, whose first axis is the batch.
State = TypeVar("State", bound=tuple[Any, ...])


class CacheSeqlens(NamedTuple):
    """``length`` and ``committed``, int32 ``[B, 2]``."""

    before: Tensor
    after: Tensor


class DecodeMetadata:
    """Each row's real tokens come first in the call's tensors, and padding after them.

    Args:
        seqlens: ``length`` and ``committed`` before the call.
        counts: Each row's real tokens, int32 ``[B]``. None stands for all ``tokens``.
        reach: No row is longer than this after the call, or after a replay of it.
        states: The cache's, one for each op in the order in which they run. Empty on its first call.
        lengths: Each row's ``length`` before the call, where the host knows them.
    """

    def __init__(
        self,
        seqlens: Tensor,
        tokens: int,
        counts: Tensor | None,
        max_rollback: int,
        reach: int,
        states: list[Any],
        lengths: Sequence[int] | None = None,
    ) -> None:
        if counts is None and max_rollback == 0:
            after = seqlens + tokens
        else:
            length = seqlens[:, 0] + (tokens if counts is None else counts)
            after = torch.stack([length, torch.maximum(seqlens[:, 1], length - max_rollback)], dim=1)
        self.seqlens = CacheSeqlens(seqlens, after)
        self.tokens, self.max_rollback, self.reach = tokens, max_rollback, reach
        self.is_first = not states
        self.recalled = 0
        self._states, self._lengths = states, lengths

    def recall(self, create: Callable[[], State], grow: Callable[[State], State] | None = None) -> State:
        """The state of the next op: made by ``create`` on the first call, and passed through ``grow``."""
        if self.is_first:
            # Tensors made in inference mode could never be updated outside it.
            with torch.inference_mode(False):
                self._states.append(create())
        if grow is not None:
            self._states[self.recalled] = grow(self._states[self.recalled])
        self.recalled += 1
        return self._states[self.recalled - 1]

    @contextlib.contextmanager
    def stretched(self, steps: int) -> Iterator["DecodeMetadata"]:
        """The same call, for an op that sees each token as ``steps`` in a row."""
        inner = copy.copy(self)
        inner.seqlens = CacheSeqlens(*(steps * seqlens for seqlens in self.seqlens))
        inner.tokens, inner.max_rollback = steps * self.tokens, steps * self.max_rollback
        inner.reach, inner._lengths = steps * self.reach, None
        try:
            yield inner
        finally:
            self.recalled = inner.recalled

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


def is_readable(x: Tensor) -> bool:
    return x.device.type == "cpu"
