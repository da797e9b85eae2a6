"""Producing tokens one at a time: a prefill, then a cached step that a GPU replays as a graph."""

import contextlib
import functools
import gc
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from seqmix.layers.options import positive_int, whole_number
from seqmix.layers.padding import real_tokens
from seqmix.layers.precision import upcast
from seqmix.models.backbone import LanguageModel
from seqmix.ops.checks import check_flag


@dataclass(frozen=True)
class Sampler:
    """Chooses the next token of each row. The fields are those of `HybridLM.generate`."""

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    generator: torch.Generator | None = None

    def __post_init__(self) -> None:
        if not 0 <= _number("temperature", self.temperature) < math.inf:
            raise ValueError(f"temperature must be 0 or a positive number, got {self.temperature}")
        if self.top_k is not None:
            positive_int("top_k", self.top_k)
        if self.top_p is not None and not 0 < _number("top_p", self.top_p) <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, got {self.top_p}")
        if not isinstance(self.generator, torch.Generator | None):
            raise TypeError(f"generator must be a torch.Generator or None, got {self.generator!r}")

    def __call__(self, logits: Tensor) -> Tensor:
        """From `[batch, vocab]` to `[batch, 1]`."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        logits, tokens = upcast(logits), None
        if self.top_k is not None or self.top_p is not None:
            logits, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        # With the peak at 0 and the temperature in range, nothing overflows.
        temperature = max(self.temperature, torch.finfo(logits.dtype).tiny)
        chances = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
        if self.top_p is not None:
            chances = torch.where(chances.cumsum(-1) - chances <= self.top_p, chances, 0)
        choice = torch.multinomial(chances, 1, generator=self.generator)
        return choice if tokens is None else tokens.gather(-1, choice)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


@torch.no_grad()
def generate_tokens(
    model: LanguageModel,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    max_new_tokens: int,
    sampler: Sampler,
    eos_token_id: int | Sequence[int] | None = None,
    cuda_graph: bool = True,
) -> Iterator[Tensor]:
    """Yield each new column of tokens, `[batch, 1]`. The arguments are those of `HybridLM.generate`."""
    last = _last_real(model, input_ids, attention_mask)
    check_flag("cuda_graph", cuda_graph)
    end_tokens = _end_tokens(eos_token_id, model.config.vocab_size)
    if sampler.generator is not None and sampler.generator.device.type != input_ids.device.type:
        raise ValueError(f"generator must be on {input_ids.device}, got {sampler.generator.device}")
    if (max_new_tokens := whole_number("max_new_tokens", max_new_tokens)) == 0:
        return

    graphed = cuda_graph and input_ids.is_cuda
    max_length = input_ids.shape[1] + max_new_tokens if graphed else None
    cache = model.new_cache(len(input_ids), max_length, recompute=True)
    hidden = model._hidden_states(input_ids, None, attention_mask, cache)
    logits = model.lm_head(hidden.take_along_dim(last[:, None, None], 1))
    del hidden

    step: Callable[[Tensor], Tensor] = functools.partial(model, cache=cache)
    if graphed and cache.capturable:
        step = GraphedStep(step)
    ends = torch.tensor(end_tokens, dtype=torch.int64, device=input_ids.device)
    ended = torch.zeros_like(input_ids[:, :1], dtype=torch.bool)
    for remaining in reversed(range(max_new_tokens)):
        token = sampler(logits[:, 0])
        if end_tokens:
            token = token.masked_fill(ended, end_tokens[0])
            ended = (token == ends).any(1, keepdim=True)
        yield token
        if remaining == 0 or (end_tokens and ended.all()):
            return
        logits = step(token)


def _end_tokens(given: int | Sequence[int] | None, vocab_size: int) -> list[int]:
    if given is None:
        return []
    tokens = [whole_number("eos_token_id", x) for x in (given if isinstance(given, Sequence) else [given])]
    if max(tokens, default=0) >= vocab_size:
        raise ValueError(f"eos_token_id must be in 0 to {vocab_size - 1}, got {max(tokens)}")
    return tokens


def _last_real(model: LanguageModel, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
    """The index of each prompt's last real token."""
    real = real_tokens(model._check_layout(input_ids), None, attention_mask)
    if input_ids.numel() == 0:
        raise ValueError(f"input_ids must hold at least one row and one token, got {list(input_ids.shape)}")
    if real is None:
        return input_ids.new_full(input_ids.shape[:1], input_ids.shape[1] - 1, dtype=torch.int64)
    empty = (~real.any(1)).nonzero()
    if len(empty):
        raise ValueError(f"attention_mask must leave each row a real token, but row {int(empty[0])} has none")
    return (real * torch.arange(real.shape[1], device=real.device)).amax(1)


class GraphedStep:
    """Runs a cached step eagerly once, which compiles its kernels, and from then on as a CUDA graph.

    Each call overwrites the result of the one before.
    """

    def __init__(self, step: Callable[[Tensor], Tensor]) -> None:
        self._step, self._is_warm = step, False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        with torch.cuda.device(x.device):
            if not self._is_warm:
                return self._warm_up(x)
            if self._captured is None:
                self._captured = self._capture(x.clone())
            self._captured[1].copy_(x)
            return self.replay()

    def replay(self) -> Tensor:
        """Run the captured step again on the input that it last had."""
        assert self._captured is not None
        graph, _, result = self._captured
        graph.replay()
        return result

    def _warm_up(self, x: Tensor) -> Tensor:
        """On the stream of the capture, so that cuBLAS has its workspace there beforehand."""
        side, main = _side_stream(x.device), torch.cuda.current_stream()
        side.wait_stream(main)
        with torch.cuda.stream(side):
            result = self._step(x)
        main.wait_stream(side)
        self._is_warm = True
        return result

    def _capture(self, source: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        """Capturing runs nothing, so the cache stays where it is."""
        graph = torch.cuda.CUDAGraph()
        with capture(graph, _side_stream(source.device)):
            result = self._step(source)
        return graph, source, result


@contextlib.contextmanager
def capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    """``torch.cuda.graph`` with no garbage collection, which would spoil it by freeing any older graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
