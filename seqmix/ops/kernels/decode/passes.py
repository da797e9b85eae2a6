"""Attention against a cache, as sequences of launches. ``PortableFrozen`` says what the shared methods do."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqmix.ops.decode.feed import STEP_TOKENS, Progress
from seqmix.ops.decode.memory import FOLD, Crossing, KeyMemory, Near, PathMemory
from seqmix.ops.kernels.decode import attention, fold, plain, settings, tail
from seqmix.ops.kernels.launch import launch, on_device

_NO_WINDOW = 2**30


class Inputs(NamedTuple):
    k: Tensor
    v: Tensor
    w: Tensor | None
    beta: Tensor | None
    g: Tensor | None


class KernelFrozen:
    def __init__(self, progress: Progress, memory: KeyMemory, window: int | None, query_heads: int) -> None:
        self.progress, self.memory, self.window = progress, memory, min(window or _NO_WINDOW, _NO_WINDOW)
        self.batch, heads, slots, self.key_size = memory.keys.shape
        self.value_size, self.device = memory.v.shape[3], memory.v.device
        self.key_heads, self.query_heads, self.group = self.batch * heads, query_heads, query_heads // heads
        self.sizes = heads, self.group, slots
        width = settings.tile_width(max(self.key_size, self.value_size))
        self.settings = settings.decode_settings(memory.v, width)
        self.constants = {"K": self.key_size, "WIDTH": width}

    def step(self, q: Tensor, inputs: Inputs, scale: float, may_fold: bool) -> Tensor:
        """PaTH's whole call of a few tokens: three launches, and two more if a boundary may move."""
        assert isinstance(self.memory, PathMemory)
        batch, tokens, query_heads, _ = q.shape
        cache, setting = (self.progress, self.memory), self.settings
        sizes = *self.sizes, self.memory.k.shape[1]
        near = self._new_near(batch * tokens * query_heads)
        with on_device(self.device):
            launch(
                tail.walk,
                batch * query_heads * tokens,
                setting.walk,
                *(*cache, q.contiguous(), _contiguous(inputs), near, scale, self.window, tokens, *sizes),
                V=self.value_size,
                STEP=setting.walk.step,
                **self.constants,
            )
            out = self._attend(near, tokens)
            if may_fold:
                gates = None if inputs.g is None else self._new(batch * query_heads)
                crossing = Crossing(self._new(self.key_heads * self.key_size**2), gates)
                programs = self.key_heads * (1 + -(-self.key_size // FOLD))
                launch(fold.fold, programs, setting.fold, *cache, crossing, *sizes, **self.constants)
                self.carry(crossing)
        return out

    def plain_step(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, scale: float) -> Tensor:
        """Plain attention's whole call of a few tokens: three launches, or four with a gate."""
        batch, tokens, query_heads, _ = q.shape
        near, inputs = self._new_near(batch * tokens * query_heads), _contiguous(Inputs(k, v, None, None, g))
        with on_device(self.device):
            launch(
                plain.admit,
                batch * tokens * query_heads,
                self.settings.rows,
                *(self.progress, self.memory, q.contiguous(), inputs, near),
                *(scale, self.window, tokens, *self.sizes),
                V=self.value_size,
                **self.constants,
            )
            if g is not None:
                self.sum_gates()
            return self._attend(near, tokens)

    def attend_within(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        w: Tensor | None,
        beta: Tensor | None,
        g: Tensor | None,
        scale: float,
    ) -> tuple[Tensor, Tensor]:
        window, prune = None if self.window == _NO_WINDOW else self.window, q.dtype.itemsize == 2
        out, log_totals, *_ = torch.ops.seqmix.path_attention(q, k, v, w, beta, g, scale, window, None, prune)
        return out, math.log(2) * log_totals.view(len(q), q.shape[2], -1)[..., : q.shape[1]].mT

    def attend(self, near: Near) -> Tensor:
        with on_device(self.device):
            return self._attend(_contiguous(near), near.out.shape[1])

    def sum_gates(self) -> None:
        setting, arguments = self.settings.gates, (self.progress, self.memory, self.window, *self.sizes)
        with on_device(self.device):
            launch(plain.sum_gates, self.key_heads * self.group, setting, *arguments, STEP=setting.step)

    def carry(self, crossing: Crossing) -> None:
        rows, heads = self.batch, self.sizes[0]
        parts = self._parts(heads, self.settings.carry_programs)
        with on_device(self.device):
            launch(
                fold.carry,
                heads * parts,
                self.settings.carry,
                *(self.progress, self.memory, _contiguous(crossing), self.window, parts, rows, *self.sizes),
                STEP=self.settings.carry.step,
                **self.constants,
            )

    def _attend(self, near: Near, tokens: int) -> Tensor:
        setting = self.settings.attend if tokens <= STEP_TOKENS else self.settings.attend_many
        tiles = self.key_heads * -(-tokens * self.group // setting.tile)
        parts = self._parts(tiles, self.settings.attend_programs)
        queries = self.key_heads * self.group * tokens
        far = attention.Far(self._new(queries * parts * self.value_size), self._new(queries * parts))
        launch(
            attention.attend,
            tiles * parts,
            setting,
            *(self.progress, self.memory, near, far, self.window, parts, tokens, *self.sizes),
            V=self.value_size,
            TILE=setting.tile,
            STEP=setting.step,
            STAGES=setting.stages,
            RAGGED=not isinstance(self.memory, PathMemory),
            **self.constants,
        )
        out = self.memory.v.new_empty(self.batch, tokens, self.query_heads, self.value_size)
        launch(
            attention.combine,
            queries,
            self.settings.combine,
            *(near, far, out, parts),
            V=self.value_size,
            WIDTH=self.constants["WIDTH"],
            STEP=self.settings.combine.step,
        )
        return out

    def _parts(self, programs: int, wanted: int) -> int:
        """Into how many shares to split the keys. Each could hold two tiles or more."""
        return max(1, min(wanted // programs, self.sizes[2] // (2 * FOLD)))

    def _new_near(self, queries: int) -> Near:
        out, carried = self._new(queries * self.value_size), self._new(queries * self.key_size)
        return Near(out, self._new(queries), carried, None if self.memory.g is None else self._new(queries))

    def _new(self, count: int) -> Tensor:
        """Room that only kernels use, and so needs no shape."""
        return self.memory.sizes.new_empty(count)


def _contiguous(tensors: Any) -> Any:
    return tensors._make([x if x is None else x.contiguous() for x in tensors])
