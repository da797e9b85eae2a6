"""`swap_mixers`: build every new layer aside, and only then change the model."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqmix.integrations import weights
from seqmix.integrations.families import FAMILIES, attention_spec, check_fixed, check_option
from seqmix.integrations.transformers.swap import blocks, classes
from seqmix.layers import ForgetProjection, SequenceMixer
from seqmix.models import retyping
from seqmix.models.backbone import check_one_stream
from seqmix.models.pattern import LayerSpec, build_mixer, checked_indices, parse_pattern, resolve_layers
from seqmix.models.storage import check_weights

Model = TypeVar("Model", bound=nn.Module)


def swap_mixers(
    model: Model, into: str | Mapping[str, Any] | None = None, layers: Sequence[int] | None = None
) -> Model:
    """Replace every attention and delta module of a transformers `model` by a seqmix layer, and return it.

    The model is changed in place, and computes what it did unless `into` is given. Its other modules stay.
    Call this before adding adapters, sharding or making an optimiser. A swapped model can be swapped again.

    Args:
        model: A text model of a known family: the bare decoder, or that with a language-model or
            classification head.
        into: The type that the chosen layers become, as `"path"` or `{"type": "path", "w_rank": 16}`. Each
            keeps those of its options and weights that the type has too.
        layers: Their indices, from 0. The default is every layer of softmax attention.

    Raises:
        ValueError: The family, an option or a module has no equal in seqmix. Nothing has been changed.
    """
    theirs: Any = model
    _check_model(theirs)
    decoder, config = theirs.base_model, copy.deepcopy(theirs.config)
    mixers = [_reproduced(theirs, config, index) for index in range(len(decoder.layers))]
    if into is not None:
        target = _one_type(into)
        for index in _chosen(mixers, layers):
            mixers[index] = _retyped(mixers[index], target)
    elif layers is not None:
        raise ValueError("layers chooses the layers that become the type `into`, so it needs `into`")
    check_one_stream(mixers)
    config.__class__ = classes.config_class(config.model_type)
    config.mixer_types = [vars(mixer)["_spec"] for mixer in mixers]

    for index, mixer in enumerate(mixers):
        if mixer is not blocks.mixer_of(decoder.layers[index]):
            blocks.install(decoder, index, mixer)
            for x in mixer.parameters():  # One at a time, the parts of a fused weight get their own memory.
                x.data = x.data if x.untyped_storage().nbytes() == x.nbytes else x.data.clone()
    classes.adopt(theirs, config)
    if into is not None:  # An adapter that named this base would be loaded onto the stock model.
        theirs.name_or_path = decoder.name_or_path = config.name_or_path = ""
    return model


def _check_model(model: Any) -> None:
    name = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, with no adapter or wrapper, got {name}")
    if model.config.model_type not in FAMILIES and model.config.get_text_config().model_type in FAMILIES:
        family = FAMILIES[model.config.get_text_config().model_type]
        mapping = f", key_mapping={family.key_mapping}" if family.key_mapping else ""
        raise ValueError(
            f"{name} reads more than text, which seqmix cannot reproduce; load its text model with "
            f"{family.prefix}ForCausalLM.from_pretrained(name{mapping})"
        )
    check_option(name, "model_type", model.config.model_type, *FAMILIES)
    check_fixed(name, model.config)
    if any(hasattr(x, "device_mesh") for x in model.parameters()):
        raise ValueError(f"this {name} is sharded; call swap_mixers first")
    known = classes.model_classes(model.config.model_type)
    for part in (model, model.base_model):
        if type(part) not in (*known, *known.values()):
            names = ", ".join(stock.__name__ for stock in known)
            raise ValueError(f"seqmix cannot tell what a {type(part).__name__} computes; it knows {names}")
    if len(model.base_model.layers) != model.config.num_hidden_layers:
        raise ValueError(
            f"this {name} has {len(model.base_model.layers)} layers, but its config says "
            f"num_hidden_layers={model.config.num_hidden_layers}"
        )
    if len(devices := {str(x.device) for x in model.base_model.layers.parameters()}) > 1 or any(
        hasattr(module, "_hf_hook") for module in model.modules()
    ):
        raise ValueError(
            f"this {name} is offloaded or spread over devices ({', '.join(sorted(devices))}); load it on one"
        )


def _reproduced(model: Any, config: Any, index: int) -> SequenceMixer:
    """The layer that computes what the mixer of block `index` does, on that one's own memory."""
    old, name = blocks.mixer_of(model.base_model.layers[index]), type(model).__name__
    for path, part in old.named_modules():
        is_foreign = hasattr(part, "in_features") and type(part) not in (nn.Linear, ForgetProjection)
        if is_foreign or "forward" in vars(part):
            raise ValueError(
                f"{path or 'the mixer'} of layer {index} is a changed {type(part).__name__}; "
                "merge any adapter, and undo any quantisation or patch, before swap_mixers"
            )
    if isinstance(old, SequenceMixer) and "_spec" in vars(old):
        return old
    if weights.is_readable(old):
        kind, options, tensors = weights.read_layer(old)
        spec = {"type": kind, **options}
    elif weights.origin_of(old) == f"transformers.{FAMILIES[config.model_type].prefix}Attention":
        spec, tensors = attention_spec(name, config, index), old.state_dict()
        if spec.get("output_gate"):
            tensors = _with_own_gate(tensors, spec["num_heads"])
    else:
        raise ValueError(f"layer {index} of this {name} is a {type(old).__name__}, which seqmix cannot read")
    layer = _built(spec, config.hidden_size, torch.device("meta"))
    check_weights(f"layer {index} of this {name} does not match its config", tensors, layer.state_dict())
    _assign(layer, tensors, old)
    return layer


def _with_own_gate(tensors: dict[str, Tensor], heads: int) -> dict[str, Tensor]:
    """Each head of Qwen's `q_proj` has the rows of its query, then those of its gate."""
    for kind in ("weight", "bias"):
        if (fused := tensors.get(f"q_proj.{kind}")) is not None:
            q, gate = fused.unflatten(0, (heads, 2, -1)).unbind(1)
            tensors |= {f"q_proj.{kind}": q.flatten(0, 1), f"o_gate_proj.{kind}": gate.flatten(0, 1)}
    return tensors


def _retyped(old: SequenceMixer, into: LayerSpec) -> SequenceMixer:
    like = max(old.parameters(), key=torch.numel)
    spec = retyping.retyped(old, vars(old)["_spec"], into)
    layer = _built(spec, old.hidden_size, like.device).to(like.dtype)
    retyping.start_like(layer, old)
    _assign(layer, retyping.fitting_weights(old, layer), old)
    return layer


def _built(spec: LayerSpec, hidden_size: int, device: torch.device) -> SequenceMixer:
    [whole] = resolve_layers([spec], {}, 1, spec["num_heads"])
    with device:
        return build_mixer(whole, hidden_size)


def _assign(layer: nn.Module, tensors: Mapping[str, Tensor], old: nn.Module) -> None:
    """What was frozen stays so. A weight that has changed its name or shape goes by the whole of `old`."""
    before = {name: x.requires_grad for name, x in old.named_parameters()}
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name not in tensors or before.get(name, any(before.values())))
    layer.load_state_dict({name: x.detach() for name, x in tensors.items()}, strict=False, assign=True)


def _one_type(into: object) -> LayerSpec:
    is_type = isinstance(into, str) or (isinstance(into, Mapping) and "type" in into)
    if not is_type or len(specs := parse_pattern([into])) != 1:  # type: ignore[list-item]
        raise TypeError(f'into must be one layer type, as "path" or {{"type": "path"}}, got {into!r}')
    return specs[0]


def _chosen(mixers: Sequence[SequenceMixer], layers: Sequence[int] | None) -> list[int]:
    if layers is not None:
        return checked_indices(layers, len(mixers))
    chosen = [index for index, mixer in enumerate(mixers) if retyping.is_softmax(mixer)]
    if not chosen:
        raise ValueError("the model has no layer of softmax attention; choose others with layers=")
    return chosen
