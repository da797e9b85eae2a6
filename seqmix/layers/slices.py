"""Context parallelism by states: a rank mixes every head of its own tokens, and sends what they leave behind.

The delta rule and linear attention are linear in the state. So a slice that starts from ``S`` gives

    o_t = o0_t + S' p_t        and ends at        A S + B

where ``o0`` and ``B`` come from running it on a state of 0, and ``p`` and ``A`` from running it on the
identity with values of 0. Every rank does both at once, and chains the earlier ranks' ``[A | B]`` into its
``S``. No history is dropped. The convolution needs only the last ``width - 1`` tokens before the slice.

Every rank runs the same operations, so that their backward passes meet in the same collectives. What belongs
to another document is selected away before any arithmetic, since a product with 0 would let a NaN through.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix import ops
from seqmix.layers.padding import BatchMetadata, TokenSplit, clear_padding, select
from seqmix.layers.precision import no_autocast, upcast
from seqmix.ops.conv.api import short_convolutions
from seqmix.ops.conv.arguments import Operand
from seqmix.ops.varlen import varlen_of


class Slice:
    """This rank's `tokens` of each row, the real ones first.

    Args:
        counts: `[batch or 1, ranks]`, the tokens of each row on each rank that the mask leaves.
        cu_seqlens: The boundaries of the whole row, if it is packed.
    """

    def __init__(self, split: TokenSplit, tokens: int, counts: Tensor, cu_seqlens: Tensor | None) -> None:
        self._split, self._tokens, self._counts, self._whole_bounds = split, tokens, counts, cu_seqlens
        self._ends = counts.cumsum(1)
        self._count = counts[:, split.rank, None]
        self._start = self._ends[:, split.rank, None] - self._count
        self._token = torch.arange(tokens, device=counts.device)
        if cu_seqlens is None:
            self._bounds, self.positions = None, self._start + self._token
        else:
            shifted = cu_seqlens - self._start[0]
            self._bounds = shifted.clamp(0, tokens).int()
            self.positions = varlen_of(shifted, tokens).positions
        self._origin = self._start - self.positions[:, :1]  # where the slice's first document starts

    @classmethod
    def of(cls, x: Tensor, metadata: BatchMetadata, split: TokenSplit) -> Self:
        tokens = x.shape[1]
        if metadata.whole_mask is not None:
            return cls(split, tokens, metadata.whole_mask.unflatten(1, (split.ranks, tokens)).sum(2), None)
        counts = torch.full((1, split.ranks), tokens, device=x.device)
        return cls(split, tokens, counts, None if metadata.varlen is None else metadata.varlen.cu_seqlens)

    def stretched(self, factor: int) -> "Slice":
        bounds = None if self._whole_bounds is None else factor * self._whole_bounds
        return Slice(self._split, factor * self._tokens, factor * self._counts, bounds)

    def short_convolutions(self, operands: Sequence[Operand], **options: Any) -> list[Tensor]:
        halo, bounds = max([weight.shape[-1] for _, weight, _ in operands]) - 1, self._bounds
        if halo == 0:
            return short_convolutions(operands, cu_seqlens=bounds, **options)
        if bounds is not None:  # The halo joins the document of the first token.
            bounds = torch.where(bounds > 0, bounds + halo, 0)
        extended = [
            (torch.cat([self._tokens_before(x, halo), x], 1), weight, bias) for x, weight, bias in operands
        ]
        return [y[:, halo:] for y in short_convolutions(extended, cu_seqlens=bounds, **options)]

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, *, beta: Tensor, **options: Any) -> Tensor:
        return self._scan(ops.delta_rule, q, k, v, beta=self._without_padding(beta), **options)

    def linear_attention(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self._scan(ops.linear_attention, q, self._without_padding(k), v, **options)

    def _without_padding(self, x: Tensor) -> Tensor:
        """A step with no gate and nothing to write leaves the state as it is."""
        return clear_padding(x, self._token < self._count)

    def _scan(
        self, op: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, g: Tensor | None = None, **options: Any
    ) -> Tensor:
        bounds, options["g"] = self._bounds, None if g is None else self._without_padding(g)
        out, offset = op(q, k, v, cu_seqlens=bounds, output_final_state=True, **options)

        # Of a packed row, only the document that began on an earlier rank reads the incoming state.
        resumed = None if bounds is None else (self.positions > self._token) & (self._token < bounds[-1])
        rows, heads, size = v.shape[0], v.shape[2], k.shape[3]
        reads, transition = op(
            *(q, k, v.new_zeros(*v.shape[:3], size)),
            initial_state=torch.eye(size, device=v.device).expand(rows, heads, size, size),
            cu_seqlens=None if resumed is None else F.pad(resumed.sum(1), (1, 0)),
            output_final_state=True,
            **options,
        )
        assert offset is not None and transition is not None
        if bounds is not None and resumed is not None:  # Only the last document goes on to the next rank.
            offset = offset.index_select(0, (bounds[1:-1] < self._tokens).sum(0, keepdim=True))
            transition = clear_padding(transition, resumed[:, -1])

        with no_autocast(v.device):
            state = self._incoming_state(transition, offset)
            inherited = torch.einsum("bthk,bhkv->bthv", upcast(reads), state)
        return (out + clear_padding(inherited, resumed)).to(out.dtype)

    def _incoming_state(self, transition: Tensor, offset: Tensor) -> Tensor:
        """Chain the maps of the earlier ranks that hold some of the slice's first document."""
        split = self._split
        maps = split.from_each(torch.cat([transition, offset], dim=-1))
        is_earlier = torch.arange(split.ranks, device=maps.device) < split.rank
        maps = select((is_earlier & (self._ends > self._origin)).T, maps, 0.0)
        state = torch.zeros_like(offset)
        for affine in maps.roll(-split.rank, 0):  # The later ranks come first, and leave the state at 0.
            a, b = affine.split([transition.shape[-1], offset.shape[-1]], dim=-1)
            state = a @ state + b
        return state

    def _tokens_before(self, x: Tensor, count: int) -> Tensor:
        """The document's `count` real tokens before the slice, from however many ranks, or else zeros."""
        back = torch.arange(-count, 0, device=x.device)
        row = torch.arange(x.shape[0], device=x.device)[:, None]
        tails = self._split.from_each(x[row, (self._count + back).clamp(min=0)])
        wanted = self._start + back
        owner = (self._ends[:, None] <= wanted[..., None]).sum(2)
        slot = (wanted - self._ends.gather(1, owner) + count).clamp(min=0)
        return clear_padding(tails[owner, row, slot], wanted >= self._origin)
