"""Attention against a cache, as sequences of launches. ``PortableFrozen`` says what the shared methods do."""

import math
from typing import Any, NamedTuple

import torch
import triton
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
        batch, heads, slots, self.key_size = memory.keys.shape
        self.value_size, self.device = memory.v.shape[3], memory.v.device
        self.key_heads, self.group = batch * heads, query_heads // heads
        self.sizes = heads, self.group, slots
        width = settings.tile_width(max(self.key_size, self.value_size))
        self.settings = settings.decode_settings(memory.v, width)
        self.constants = {"K": self.key_size, "WIDTH": width}

    def step(
        self, q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Tensor | None, scale: float
    ) -> Tensor:
        """PaTH's whole call of a few tokens: six launches, and nothing else on the device."""
        assert isinstance(self.memory, PathMemory)
        batch, tokens, query_heads, _ = q.shape
        cache, setting = (self.progress, self.memory), self.settings
        sizes = *self.sizes, self.memory.k.shape[1]
        near = self._new_near(q, g)
        crossing = Crossing(
            self._new(self.key_heads, self.key_size, self.key_size),
            None if g is None else self._new(batch, query_heads),
        )
        with on_device(self.device):
            launch(
                tail.append,
                self.key_heads * tokens,
                setting.rows,
                *(*cache, _contiguous(Inputs(k, v, w, beta, g)), tokens, *sizes),
                V=self.value_size,
                **self.constants,
            )
            launch(
                tail.walk,
                batch * query_heads * tokens,
                setting.walk,
                *(*cache, q.contiguous(), near, scale, self.window, tokens, *sizes),
                V=self.value_size,
                STEP=setting.walk.step,
                **self.constants,
            )
            out = self.attend(near)
            launch(
                fold.fold,
                self.key_heads * (1 + triton.cdiv(self.key_size, FOLD)),
                setting.fold,
                *(*cache, crossing, *sizes),
                **self.constants,
            )
            self.carry(crossing)
        return out

    def plain_step(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor | None, scale: float) -> Tensor:
        """Plain attention's whole call of a few tokens: three launches, or four with a gate."""
        near, inputs = self._new_near(q, g), _contiguous(Inputs(k, v, None, None, g))
        with on_device(self.device):
            launch(
                plain.admit,
                near.lse.numel(),
                self.settings.rows,
                *(self.progress, self.memory, q.contiguous(), inputs, near),
                *(scale, self.window, q.shape[1], *self.sizes),
                V=self.value_size,
                **self.constants,
            )
        if g is not None:
            self.sum_gates()
        return self.attend(near)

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
        near, tokens = _contiguous(near), near.out.shape[1]
        setting = self.settings.attend if tokens <= STEP_TOKENS else self.settings.attend_many
        tiles = self.key_heads * triton.cdiv(tokens * self.group, setting.tile)
        parts = self._parts(tiles, self.settings.attend_programs)
        far = attention.Far(
            self._new(*near.lse.shape, parts, self.value_size), self._new(*near.lse.shape, parts)
        )
        out = self.memory.v.new_empty(near.out.shape)
        with on_device(self.device):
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
            launch(
                attention.combine,
                near.lse.numel(),
                self.settings.combine,
                *(near, far, out, parts),
                V=self.value_size,
                WIDTH=self.constants["WIDTH"],
                STEP=self.settings.combine.step,
            )
        return out

    def sum_gates(self) -> None:
        setting, arguments = self.settings.gates, (self.progress, self.memory, self.window, *self.sizes)
        with on_device(self.device):
            launch(plain.sum_gates, self.key_heads * self.group, setting, *arguments, STEP=setting.step)

    def carry(self, crossing: Crossing) -> None:
        rows, heads = self.memory.keys.shape[:2]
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

    def _parts(self, programs: int, wanted: int) -> int:
        """Into how many shares to split the keys. Each could hold two tiles or more."""
        return max(1, min(wanted // programs, self.memory.v.shape[2] // (2 * FOLD)))

    def _new_near(self, q: Tensor, g: Tensor | None) -> Near:
        queries, gates = q.shape[:3], None if g is None else self._new(*g.shape)
        return Near(self._new(*queries, self.value_size), self._new(*queries), self._new(*q.shape), gates)

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)


def _contiguous(tensors: Any) -> Any:
    return tensors._make(x if x is None else x.contiguous() for x in tensors)
