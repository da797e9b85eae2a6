"""A seqmix layer in a stock block. Hooks translate the block's call, so that weights keep their names."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqmix.layers import Cache, SequenceMixer, StreamMixer
from seqmix.layers.padding import BatchMetadata

#: The keyword under which the stock decoder and its blocks hand a `Pass` down.
PASS_KEYWORD = "seqmix_pass"

_running = threading.local()  # the `StreamMixer` whose block is running, with its pass and its stream


class Pass:
    """What the layers share in one pass. It is no container, which wrappers such as FSDP2's would copy."""

    def __init__(self, metadata: Sequence[BatchMetadata], cache: Cache | None) -> None:
        self.metadata, self.cache, self.has_gradients = metadata, cache, torch.is_grad_enabled()
        self.streams: dict[int, Tensor] = {}  # as they leave each block, for one that is computed again

    def end(self) -> None:
        """A checkpointed block keeps its pass alive, so the pass must not keep that block's graph alive."""
        self.streams = {i: x.detach().requires_grad_(x.requires_grad) for i, x in self.streams.items()}


def mixer_name(block: nn.Module) -> str:
    return "linear_attn" if hasattr(block, "linear_attn") else "self_attn"


def mixer_of(block: nn.Module) -> Any:
    return getattr(block, mixer_name(block))


def install(decoder: Any, index: int, layer: SequenceMixer) -> None:
    """Put `layer` in place of the mixer of block `index`."""
    block, kinds = decoder.layers[index], getattr(decoder.config, "layer_types", None)
    hooks = _Hooks(index, gives_pair=not kinds or kinds[index] != "linear_attention")
    layer.train(mixer_of(block).training)
    layer.register_forward_pre_hook(hooks.before, with_kwargs=True)
    layer.register_forward_hook(hooks.after, with_kwargs=True)
    if isinstance(layer, StreamMixer):
        block.mlp.register_forward_hook(hooks.after_mlp)
    if not any(parameter.is_meta for parameter in layer.parameters()):
        for module in layer.modules():  # or a later `init_weights` would start it afresh
            vars(module)["_is_hf_initialized"] = True
    setattr(block, mixer_name(block), layer)


@dataclass(frozen=True)
class _Hooks:
    """They leave alone a call that comes from anywhere but the block."""

    index: int
    gives_pair: bool  # A block expects weights beside its attention's output.

    def before(self, layer: SequenceMixer, arguments: Any, keywords: dict[str, Any]) -> Any:
        if (shared := keywords.get(PASS_KEYWORD)) is None:
            return None
        x = keywords["hidden_states"]
        call = {"metadata": shared.metadata[self.index], "cache": shared.cache}
        if isinstance(layer, StreamMixer):
            if shared.has_gradients and not torch.is_grad_enabled():
                raise RuntimeError(
                    f"reentrant checkpointing would lose the gradient of {type(layer).__name__}'s "
                    "side stream; pass use_reentrant=False"
                )
            earlier = [index for index in shared.streams if index < self.index]
            call["stream"] = shared.streams[max(earlier)] if earlier else layer.start_stream(x)
            _running.shared = shared
        return (x,), call

    def after(self, layer: SequenceMixer, arguments: Any, keywords: dict[str, Any], y: Any) -> Any:
        if "metadata" not in keywords:
            return None
        if isinstance(layer, StreamMixer):
            _running.layer, (y, _running.stream) = layer, y
        return (y, None) if self.gives_pair else y

    def after_mlp(self, mlp: nn.Module, arguments: Any, y: Any) -> None:
        if (layer := getattr(_running, "layer", None)) is not None:
            stream = layer.update_stream(_running.stream, y[0] if isinstance(y, tuple) else y)
            _running.shared.streams.setdefault(self.index, stream)
            _running.layer = _running.stream = _running.shared = None
