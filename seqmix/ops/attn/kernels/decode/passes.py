"""Attention against a cache, as sequences of launches. ``TorchDecoder`` says what the shared methods do."""

from typing import Any

from torch import Tensor

from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.attn.kernels.decode import configs, fold, plain, split_kv, tail
from seqmix.ops.attn.kernels.passes import PathCall
from seqmix.ops.attn.kv_cache import FOLD, AnyKVCache, Crossing, LocalPartial, PathKVCache
from seqmix.ops.attn.softmax import natural_lse
from seqmix.ops.backends import on_device
from seqmix.ops.kernels.decode import tile_width
from seqmix.ops.kernels.launch import launch
from seqmix.ops.state import MAX_DECODE_TOKENS, CacheSeqlens

_NO_WINDOW = 2**30


class TritonDecoder:
    def __init__(
        self, seqlens: CacheSeqlens, cache: AnyKVCache, options: AttentionOptions, query_heads: int
    ) -> None:
        self.seqlens, self.cache, self.options = seqlens, cache, options
        self.scale, self.window = options.scale, min(options.window or _NO_WINDOW, _NO_WINDOW)
        self.batch, heads, slots, self.key_size = cache.keys.shape
        self.value_size, self.device = cache.v.shape[3], cache.v.device
        self.key_heads, self.query_heads, self.group = self.batch * heads, query_heads, query_heads // heads
        self.sizes = heads, self.group, slots
        width = tile_width(max(self.key_size, self.value_size))
        self.configs = configs.decode_configs(cache.v, width)
        self.constants = {"K": self.key_size, "WIDTH": width}

    def path_step(self, inputs: AttentionInputs, *, may_fold: bool) -> tuple[Tensor, Tensor]:
        """PaTH's whole call of a few tokens: three launches, and two more if a boundary may move."""
        assert isinstance(self.cache, PathKVCache)
        batch, tokens, query_heads, _ = inputs.q.shape
        cache, config = (self.seqlens, self.cache), self.configs
        sizes = *self.sizes, self.cache.k.shape[1]
        local = self._new_local(tokens)
        with on_device(self.device):
            launch(
                tail.path_decode_tail,
                batch * query_heads * tokens,
                config.tail,
                *(
                    *cache,
                    _contiguous(inputs),
                    local,
                    self.scale,
                    self.options.softcap,
                    self.window,
                    tokens,
                    *sizes,
                ),
                V=self.value_size,
                LOOP_TILE=config.tail.loop_tile,
                **self.constants,
            )
            attended = self._attend(local, tokens)
            if may_fold:
                gates = None if inputs.g is None else self._new(batch * query_heads)
                crossing = Crossing(self._new(self.key_heads * self.key_size**2), gates)
                programs = self.key_heads * (1 + -(-self.key_size // FOLD))
                launch(
                    fold.path_decode_fold, programs, config.fold, *cache, crossing, *sizes, **self.constants
                )
                self.carry(crossing)
        return attended

    def plain_step(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        """Plain attention's whole call of a few tokens: three launches, or four with a gate."""
        batch, tokens, query_heads, _ = inputs.q.shape
        local = self._new_local(tokens)
        with on_device(self.device):
            launch(
                plain.attn_decode_append,
                batch * tokens * query_heads,
                self.configs.rows,
                *(self.seqlens, self.cache, _contiguous(inputs), local),
                *(self.scale, self.options.softcap, self.window, tokens, *self.sizes),
                V=self.value_size,
                **self.constants,
            )
            if inputs.g is not None:
                self.sum_gates()
            return self._attend(local, tokens)

    def attend_within(self, inputs: AttentionInputs) -> tuple[Tensor, Tensor]:
        with on_device(self.device):
            out, lse, *_ = PathCall(inputs, self.options, reflects=inputs.w is not None).forward(
                training=False
            )
        return out, natural_lse(lse, inputs.q)

    def attend(self, local: LocalPartial) -> tuple[Tensor, Tensor]:
        with on_device(self.device):
            return self._attend(_contiguous(local), local.out.shape[1])

    def sum_gates(self) -> None:
        config, arguments = self.configs.gates, (self.seqlens, self.cache, self.window, *self.sizes)
        with on_device(self.device):
            launch(
                plain.attn_decode_gates,
                self.key_heads * self.group,
                config,
                *arguments,
                LOOP_TILE=config.loop_tile,
            )

    def carry(self, crossing: Crossing) -> None:
        rows, heads = self.batch, self.sizes[0]
        num_splits = self._num_splits(heads, self.configs.carry_programs)
        with on_device(self.device):
            launch(
                fold.path_decode_carry,
                heads * num_splits,
                self.configs.carry,
                *(
                    self.seqlens,
                    self.cache,
                    _contiguous(crossing),
                    self.window,
                    num_splits,
                    rows,
                    *self.sizes,
                ),
                LOOP_TILE=self.configs.carry.loop_tile,
                **self.constants,
            )

    def _attend(self, local: LocalPartial, tokens: int) -> tuple[Tensor, Tensor]:
        config = self.configs.attend if tokens <= MAX_DECODE_TOKENS else self.configs.attend_many
        tiles = self.key_heads * -(-tokens * self.group // config.tile)
        num_splits = self._num_splits(tiles, self.configs.attend_programs)
        queries = self.key_heads * self.group * tokens
        splits = split_kv.SplitPartials(
            self._new(queries * num_splits * self.value_size), self._new(queries * num_splits)
        )
        launch(
            split_kv.attn_decode_split_kv,
            tiles * num_splits,
            config,
            *(
                self.seqlens,
                self.cache,
                local,
                splits,
                self.options.softcap,
                self.window,
                num_splits,
                tokens,
                *self.sizes,
            ),
            V=self.value_size,
            TILE=config.tile,
            LOOP_TILE=config.loop_tile,
            STAGES=config.stages,
            RAGGED=not isinstance(self.cache, PathKVCache),
            **self.constants,
        )
        out = self.cache.v.new_empty(self.batch, tokens, self.query_heads, self.value_size)
        launch(
            split_kv.attn_decode_combine,
            queries,
            self.configs.combine,
            *(local, splits, out, num_splits),
            V=self.value_size,
            WIDTH=self.constants["WIDTH"],
            LOOP_TILE=self.configs.combine.loop_tile,
        )
        return out, local.lse

    def _num_splits(self, programs: int, wanted: int) -> int:
        """Into how many shares to split the keys. Each could hold two tiles or more."""
        return max(1, min(wanted // programs, self.sizes[2] // (2 * FOLD)))

    def _new_local(self, tokens: int) -> LocalPartial:
        lse = self.cache.sizes.new_empty(self.batch, tokens, self.query_heads)
        queries = lse.numel()
        out, carried = self._new(queries * self.value_size), self._new(queries * self.key_size)
        return LocalPartial(out, lse, carried, None if self.cache.g is None else self._new(queries))

    def _new(self, count: int) -> Tensor:
        """Room that only kernels use, and so needs no shape."""
        return self.cache.sizes.new_empty(count)


def _contiguous(tensors: Any) -> Any:
    return tensors._make([x if x is None else x.contiguous() for x in tensors])
