"""From token ids to hidden states: the embedding, the blocks and the final norm. Then the output layer."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.cache import Cache, run_cached
from seqmix.layers.padding import BatchMetadata, TokenSplit, batch_metadata, clear_padding
from seqmix.layers.stream import StreamMixer
from seqmix.models.block import Block
from seqmix.models.config import HybridConfig
from seqmix.models.parts import NORMS
from seqmix.ops.checks import Shapes


def check_one_stream(mixers: Iterable[object]) -> None:
    shapes = {i: [m.num_heads, m.stream_dim] for i, m in enumerate(mixers) if isinstance(m, StreamMixer)}
    for (first, shape), (second, other) in itertools.pairwise(shapes.items()):
        if shape != other:
            raise ValueError(
                f"layers {first} and {second} share a side stream and must agree on its heads and width, "
                f"got {shape} and {other}"
            )


def _mixer_of(block: nn.Module) -> Any:
    """A user may have wrapped a block, or put a module with no mixer in its place."""
    if hasattr(block, "mixer"):
        return block.mixer
    return next((module for module in block.modules() if isinstance(module, SequenceMixer)), None)


class Backbone(nn.Module):
    """The modules below a `HybridLM`'s output layer and the pass through them, shared with transformers.

    It is a base class and not a submodule, so that its tensors have their saved names with no prefix.
    """

    config: Any  # a `HybridConfig`, or one with its sizes

    def backbone(
        self,
        input_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Cache | None = None,
    ) -> Tensor:
        """Return the hidden states that the output layer reads, `[batch, time, hidden_size]`.

        Give `input_ids`, or their embeddings as `inputs_embeds`. The other keywords are those of `forward`.
        The hidden states of padding are 0.
        """
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None or not (input_ids is None or inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        return self._hidden_states(inputs, cu_seqlens, attention_mask, cache, embedded=input_ids is None)

    def new_cache(
        self,
        batch_size: int,
        max_length: int | None = None,
        max_rollback: int = 0,
        *,
        recompute: bool = False,
    ) -> Cache:
        """Return one empty cache for all the layers. The arguments are those of `SequenceMixer.new_cache`."""
        return Cache(self, batch_size, max_length=max_length, max_rollback=max_rollback, recompute=recompute)

    @property
    def _split(self) -> TokenSplit | None:
        """What `seqmix.distributed.context_parallel` has given the layers."""
        for block in self.layers:
            if (mixer := _mixer_of(block)) is not None:
                return mixer._split
        return None

    def _add_modules(self, config: HybridConfig) -> None:
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, spec) for spec in config.mixer_types)
        self.norm = NORMS[config.norm](config.hidden_size, config.norm_eps)
        check_one_stream(block.mixer for block in self.layers)

    def _hidden_states(
        self,
        inputs: Tensor,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
        cache: Cache | None,
        *,
        embedded: bool = False,
        run_block: Callable[..., Any] | None = None,
    ) -> Tensor:
        """All of `forward` but the output layer, from ids or, if `embedded`, from their embeddings.

        `run_block(index, *arguments)` stands in for the call of each block.
        """
        shapes = self._check_layout(inputs, embedded)
        metadata = self._metadata(inputs, shapes, cu_seqlens, attention_mask, cache is not None)
        real = metadata[0].real
        inputs = clear_padding(inputs, real)
        if not embedded:
            self._check_range(inputs)
            inputs = self.embed_tokens(inputs)

        def run_blocks() -> Tensor:
            x, stream = inputs, None
            for index, block in enumerate(self.layers):
                call = block if run_block is None else functools.partial(run_block, index)
                x, stream = call(x, stream, metadata[index], cache)
            return clear_padding(self.norm(x), real)

        if cache is None:
            return run_blocks()
        return run_cached(self, cache, [inputs], real, lambda decode: [run_blocks()])[0]

    def _metadata(
        self,
        inputs: Tensor,
        shapes: Shapes,
        cu_seqlens: Tensor | None,
        attention_mask: Tensor | None,
        is_cached: bool,
    ) -> list[BatchMetadata]:
        """Each block's. It is worked out once, or twice if the mixers want a masked batch in both layouts."""
        has_choice = attention_mask is not None and not is_cached
        wanted = [has_choice and getattr(_mixer_of(block), "unpad", False) for block in self.layers]
        found = {
            unpad: batch_metadata(
                inputs,
                shapes,
                cu_seqlens=cu_seqlens,
                attention_mask=attention_mask,
                unpad=unpad,
                is_cached=is_cached,
                split=self._split,
            )
            for unpad in (False, True)
            if unpad in wanted
        }
        return [found[unpad] for unpad in wanted]

    def _check_layout(self, inputs: Tensor, embedded: bool = False) -> Shapes:
        shapes, name = Shapes(), "inputs_embeds" if embedded else "input_ids"
        if embedded:
            shapes["hidden_size"] = self.config.hidden_size
            shapes.check(name, inputs, "B T hidden_size")
        else:
            shapes.check(name, inputs, "B T", (torch.int64, torch.int32))
        device = self.embed_tokens.weight.device
        if device.type != "meta" and inputs.device != device:
            raise ValueError(f"{name} must be on the model's device, {device}, got {inputs.device}")
        return shapes

    def _check_range(self, input_ids: Tensor) -> None:
        # Elsewhere a read would stall the device, and the embedding asserts the range there itself.
        if input_ids.device.type == "cpu" and not torch.compiler.is_compiling():
            outside = input_ids[(input_ids < 0) | (input_ids >= self.config.vocab_size)]
            if len(outside):
                raise ValueError(
                    f"input_ids must be in 0 to {self.config.vocab_size - 1}, got {int(outside[0])}"
                )


class LanguageModel(Backbone):
    """A backbone with the output layer, which may share the embedding's weight."""

    def _add_modules(self, config: HybridConfig) -> None:
        super()._add_modules(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self._tie()

    def _tie(self) -> None:
        """The shared weight keeps the output layer's start values: an embedding's would give huge logits."""
        if self.config.tie_word_embeddings:
            self.embed_tokens.weight = self.lm_head.weight

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to_empty` makes a new parameter for each use of a tied one."""
        was_tied = self.embed_tokens.weight is self.lm_head.weight
        super()._apply(fn, recurse)
        if was_tied:
            self._tie()
        return self
