"""Training and decoding in a model whose layers are of one type, or follow one pattern."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.decode.driving import Wrong, cache_bytes, checked, mean_us, replayer
from benchmarks.harness import timing
from benchmarks.harness.results import Record
from benchmarks.kernels.problem import DTYPE
from benchmarks.layers.suite import limit
from benchmarks.zoo.shape import Shape, judge, last_row_only, with_gradients
from seqmix import HybridConfig, HybridLM
from seqmix.layers import Cache, SequenceMixer
from seqmix.testing.accuracy import Tensors, relative_error
from seqmix.testing.subject import set_decay

# New gates forget within a few tokens, and pruning would then skip nearly all of the attention.
DECAY = 1e-3

# For one token of a mixer, whose input carries the roundings of all the blocks before it.
MIXER_LIMIT = 1e-1


def make_model(name: str, shape: Shape) -> HybridLM:
    torch.manual_seed(0)
    config = HybridConfig(
        vocab_size=shape.vocab,
        hidden_size=shape.hidden_size,
        num_heads=shape.heads,
        num_layers=shape.layers,
        layer_types=name,
        intermediate_size=shape.intermediate_size,
    )
    with torch.device(shape.device):
        return as_if_trained(HybridLM(config))


@torch.no_grad()
def as_if_trained(module: nn.Module) -> nn.Module:
    """In bf16, with weak decay, and with no weights at 0, where they would hide a fault.

    It is in `eval()`, so that a random layer can be checked.
    """
    for parameter in module.parameters():
        if not parameter.any():
            parameter.normal_(0, 0.02)
    set_decay(module, DECAY)
    return module.to(DTYPE).eval()


def in_float64(module: nn.Module) -> nn.Module:
    return _on_torch(copy.deepcopy(module).double())


def training(name: str, shape: Shape) -> Record:
    step, figures = checked_training(name, shape)
    return {**timing.cost(step, torch.device(shape.device)), **figures}


def training_step(name: str, shape: Shape) -> Callable[[], Tensors]:
    return partial(_train, *_training_problem(name, shape))


def checked_training(name: str, shape: Shape) -> tuple[Callable[[], Tensors], Record]:
    """A step that has agreed with float64, and its figures."""
    model, ids, upstream = _training_problem(name, shape)
    exact = _train(in_float64(model), ids[-1:], upstream[-1:].double())
    error, wrong = judge(_train(model, ids, last_row_only(upstream)), exact)
    if wrong:
        raise Wrong(f"over the limit: {', '.join(wrong)}")
    figures = {"error": error, "parameters": sum(weight.numel() for weight in model.parameters())}
    return partial(_train, model, ids, upstream), figures


@torch.no_grad()
def decoding(name: str, shape: Shape) -> Record:
    model, device = make_model(name, shape), torch.device(shape.device)
    # Two steps set the graph up, and one is checked.
    prompts = torch.randint(shape.vocab, (shape.decode_batch, shape.length - shape.steps - 3), device=device)
    token, cache = prompts[:, :1].clone(), model.new_cache(shape.decode_batch, shape.length)
    model(prompts, cache=cache)
    reference = in_float64(model)
    mixed, exactly_mixed = _watch_mixers(model), _watch_mixers(reference)
    step = replayer(lambda: model(token, cache=cache), device)
    exact = reference(torch.cat([prompts, token, token, token], 1)[-1:])[:, -1:]
    error = checked(relative_error(step()[-1:], exact), limit("out"))
    # New attention averages over the whole row, and adds too little to the logits for a fault to show there.
    for index, y in mixed.items():
        checked(relative_error(y, exactly_mixed[index]), MIXER_LIMIT)
    us = mean_us(step, shape.steps, device)
    return {"us": us, "error": error, "state_bytes": _state_bytes(cache, shape)}


@torch.no_grad()
def state_bytes(name: str, shape: Shape) -> int:
    """The figure of `decoding`, with no kernel to compile: a cache takes all its room on its first token."""
    model = _on_torch(make_model(name, shape))
    cache = model.new_cache(shape.decode_batch, shape.length)
    model(torch.zeros(shape.decode_batch, 1, dtype=torch.long, device=shape.device), cache=cache)
    return _state_bytes(cache, shape)


def reach_training_kernels(name: str, shape: Shape) -> None:
    _train(*_training_problem(name, shape))


def reach_kernels(name: str, shape: Shape) -> None:
    """For the warm-up, where many processes share the card. A second layer shows what the first hands on."""
    model, ids, upstream = _training_problem(name, replace(shape, layers=2, batch=2))
    _train(model, ids, upstream)
    with torch.no_grad():
        ids = ids[:1].repeat(shape.decode_batch, 1)
        cache = model.new_cache(shape.decode_batch, shape.length)
        model(ids[:, : shape.length - shape.steps - 3], cache=cache)
        model(ids[:, :1].clone(), cache=cache)


def _on_torch(module: nn.Module) -> nn.Module:
    for layer in module.modules():
        if isinstance(layer, SequenceMixer):
            layer.backend = "torch"
    return module


def _state_bytes(cache: Cache, shape: Shape) -> int:
    """Of one row, in the mean layer."""
    return cache_bytes(cache) // (shape.decode_batch * shape.layers)


def _watch_mixers(model: nn.Module) -> dict[int, Tensor]:
    """Each mixer's latest output for the last token of the last row. A graph's replay updates it too."""
    outputs = {}

    def keep(index: int, mixer: nn.Module, inputs: object, result: Tensor | tuple[Tensor, Tensor]) -> None:
        outputs[index] = (result if isinstance(result, Tensor) else result[0])[-1, -1]

    for index, block in enumerate(model.layers):
        block.mixer.register_forward_hook(partial(keep, index))
    return outputs


def _training_problem(name: str, shape: Shape) -> tuple[HybridLM, Tensor, Tensor]:
    model = make_model(name, shape)
    ids = torch.randint(shape.vocab, (shape.batch, shape.length), device=shape.device)
    return model, ids, torch.randn(*ids.shape, shape.vocab, device=shape.device, dtype=DTYPE)


def _train(model: nn.Module, ids: Tensor, upstream: Tensor) -> Tensors:
    return with_gradients(model, model(ids), upstream, {})
