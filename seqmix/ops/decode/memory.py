"""What each op keeps between calls. Rings are described in rings.py, and the two counts in feed.py."""

from typing import NamedTuple

from torch import Tensor

# PaTH freezes its keys this many at a time.
FOLD = 64

# The slots of its tail are a multiple of this, so that an aligned run of tokens never goes round.
RUN = 16


class ConvolutionMemory(NamedTuple):
    x: Tensor  # a ring of the latest inputs, [B, slots, H, D]


class DeltaMemory(NamedTuple):
    """The state after the settled tokens, and rings of the inputs since. Without rollback there are none."""

    state: Tensor  # [B, HV, V, K] transposed, so that a step sums along memory; ignored until a token settles
    k: Tensor | None
    v: Tensor | None
    beta: Tensor | None
    g: Tensor | None


class PathMemory(NamedTuple):
    """Keys frozen at ``boundary = settled // FOLD * FOLD``, and a tail of the raw inputs since.

    The first four are the tail's rings. The others are rings too, with the heads before the slots, and go
    round only under a window.
    """

    k: Tensor
    w: Tensor
    beta: Tensor
    g: Tensor | None
    keys: (
        Tensor  # [B, H, slots, K] carried to the boundary and divided by their size; float16 for 16-bit input
    )
    sizes: Tensor  # [B, H, slots] each key's largest entry when it was frozen
    gates: Tensor | None  # [B, HQ, slots] g_{j+1} + ... + g_{boundary - 1}
    v: Tensor  # [B, H, slots, V] of the tail too


class AttentionMemory(NamedTuple):
    """``PathMemory`` for keys that never change: each freezes at once, so the boundary is ``length``."""

    keys: Tensor
    sizes: Tensor
    gates: Tensor | None  # summed afresh from g at each call, since a rollback cannot subtract -inf
    v: Tensor
    g: Tensor | None  # [B, HQ, slots]


KeyMemory = PathMemory | AttentionMemory


class Near(NamedTuple):
    """Each query's attention over the tokens from the boundary on, and what it takes past the boundary."""

    out: Tensor  # [B, T, HQ, V]
    lse: Tensor  # [B, T, HQ]
    queries: Tensor  # [B, T, HQ, K] scaled, and carried back to the boundary
    gates: Tensor | None  # [B, T, HQ] g_boundary + ... + g_i


class Crossing(NamedTuple):
    """What the tokens between the old boundary and the new one do to the keys before them."""

    product: Tensor  # [B, H, K, K] H_first ... H_last
    gates: Tensor | None  # [B, HQ] g_first + ... + g_last
