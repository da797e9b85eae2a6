"""Layers of flash-linear-attention and transformers, as seqmix layers with the same weights.

Classes are recognised by name, so neither package is imported here.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from seqmix.layers.base import SequenceMixer
from seqmix.layers.registry import build
from seqmix.models.storage import check_weights

Tensors = dict[str, Tensor]

_SILU = ("silu", "swish")


class _Recipe(NamedTuple):
    layer_type: str
    options: dict[str, Any]
    tensors: Tensors


def import_layer(module: nn.Module, *, backend: str = "auto") -> SequenceMixer:
    """Return a seqmix layer that computes what `module` does, with a copy of its weights.

    Each tensor keeps its device and dtype. An option that seqmix cannot reproduce raises a `ValueError`
    that names it.

    Args:
        module: flash-linear-attention's `PaTHAttention`, `ForgettingAttention`, `DeltaNet`,
            `GatedDeltaNet`, `KimiDeltaAttention`, `GatedDeltaNet2`, `GatedLinearAttention` or `Mamba2`; or
            the recurrent layer of transformers' Qwen3-Next, Qwen3.5, OLMo-hybrid, Kimi Linear, Bailing
            hybrid, GLM-5-Next or Mamba2; or Kimi Linear's attention.
        backend: The new layer's backend.
    """
    source: Any = module
    (layer_type, options, tensors), origin = read_layer(module), origin_of(module)
    layer = build(layer_type, source.hidden_size, device="meta", backend=backend, **options)
    check_weights(f"this {origin} does not fit a {layer_type} layer", tensors, layer.state_dict())
    layer.load_state_dict({name: x.clone() for name, x in tensors.items()}, assign=True)
    return layer.train(module.training)


def origin_of(module: nn.Module) -> str:
    """Its package and class. A subclass has another, as it may compute something else."""
    return f"{type(module).__module__.partition('.')[0]}.{type(module).__name__}"


def is_readable(module: nn.Module) -> bool:
    return origin_of(module) in _READERS


def read_layer(module: nn.Module) -> _Recipe:
    """The type, options and tensors of the layer that `import_layer` builds. The tensors are no copies."""
    if not is_readable(module):
        raise TypeError(f"module must be one of {', '.join(_READERS)}; got {origin_of(module)}")
    return _READERS[origin_of(module)](module)


def _require(module: nn.Module, option: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise ValueError(
            f"seqmix cannot reproduce this {type(module).__name__}'s {option}={value!r}, "
            f"only {option}={allowed[0]!r}"
        )


def _fla_path(module: Any) -> _Recipe:
    _require(module, "use_w_shortconv", module.use_w_shortconv, True)
    _require(module, "conv_bias", module.w_conv1d.bias is not None, False)
    options = _softmax_options(module) | {
        "w_rank": module.w_proj[0].out_features if isinstance(module.w_proj, nn.Sequential) else None,
        "conv_size": module.w_conv1d.weight.shape[-1],
    }
    if not isinstance(module.maybe_q_norm, nn.Identity):
        options |= {"qk_norm": True, "norm_eps": module.maybe_q_norm.eps}
    if module.use_forget_gate:
        return _Recipe("path_fox", options | {"scale_gate": True}, module.state_dict())
    return _Recipe("path", options, module.state_dict())


def _fla_fox(module: Any) -> _Recipe:
    _require(module, "qkv_bias", module.qkv_bias, False)
    # Its norms have a weight for each head, and ours share one.
    _require(module, "qk_norm", module.qk_norm, False)
    # Its window trims the cache and nothing else, so it has no one meaning.
    _require(module, "window_size", module.window_size, None)
    options = _softmax_options(module) | {"output_gate": bool(module.use_output_gate)}
    return _Recipe("fox", options, module.state_dict())


def _softmax_options(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in ("num_heads", "num_kv_heads", "head_dim")}


def _fla_deltanet(module: Any) -> _Recipe:
    for option, value in {
        "use_beta": True,
        "use_gate": False,
        "qk_activation": "silu",
        "qk_norm": "l2",
    }.items():
        _require(module, option, getattr(module, option), value)
    return _fla_delta(module, "deltanet")


def _fla_gated_deltanet(module: Any) -> _Recipe:
    _require(module, "use_gate", module.use_gate, True)
    _require(module, "output_gate_activation", module.o_norm.activation, *_SILU)
    return _fla_delta(module, "gated_deltanet")


def _fla_kda(module: Any) -> _Recipe:
    _require(module, "output gate activation", module.o_norm.activation, "sigmoid")
    return _fla_delta(module, "kda", gate_bias=True, max_decay=_negated(module.lower_bound))


def _fla_gated_deltanet2(module: Any) -> _Recipe:
    _require(module, "output gate activation", module.o_norm.activation, "sigmoid")
    return _fla_delta(module, "gated_deltanet2")


def _fla_gla(module: Any) -> _Recipe:
    _require(module, "feature_map", module.feature_map_fn, None)
    _require(module, "clamp_min", module.clamp_min, None)
    _require(module, "use_output_gate", module.use_output_gate, True)
    _require(module, "conv_bias", module.use_short_conv and module.conv_bias, False)
    name = "g_norm_swish_gate" if module.fuse_norm_and_gate else "g_norm"
    if not module.fuse_norm_and_gate:
        _require(module, "gate_fn", module.gate_fn, sys.modules[type(module).__module__].ACT2FN["swish"])
    _require(module, "elementwise_affine", getattr(module, name).elementwise_affine, True)
    options = {
        **{key: getattr(module, key) for key in ("num_heads", "num_kv_heads", "head_v_dim")},
        "head_dim": module.head_k_dim,
        "conv_size": module.conv_size if module.use_short_conv else None,
        "gate_rank": module.gk_proj[0].out_features,
        "gate_normalizer": module.gate_logit_normalizer,
        "norm_eps": getattr(module, name).eps,
    }
    return _Recipe("gla", options, _renamed(module.state_dict(), **{name: "o_norm"}))


def _fla_mamba2(module: Any) -> _Recipe:
    for option, value in {"D_has_hdim": False, "rmsnorm": True, "norm_before_gate": False}.items():
        _require(module, option, getattr(module, option), value)
    _require(module, "dt_limit", tuple(module.dt_limit), (0.0, math.inf))
    return _mamba2(module, module.norm_eps)


def _transformers_mamba2(module: Any) -> _Recipe:
    _require(module, "time_step_limit", tuple(module.time_step_limit), (0.0, math.inf))
    # In some versions its norm spans all the groups.
    group_size = getattr(module.norm, "group_size", module.intermediate_size)
    _require(module, "n_groups", module.n_groups, module.intermediate_size // group_size)
    return _mamba2(module, module.norm.variance_epsilon)


def _mamba2(module: Any, norm_eps: float) -> _Recipe:
    _require(module, "hidden_act", module.activation, *_SILU)
    _require(module, "use_bias", module.use_bias, False)
    tensors = _renamed(module.state_dict(), norm="o_norm", out_proj="o_proj")
    keys, values = module.n_groups * module.ssm_state_size, module.intermediate_size
    _split(
        tensors, "in_proj", g_proj=values, v_proj=values, k_proj=keys, q_proj=keys, dt_proj=module.num_heads
    )
    filters = {"v_conv1d": values, "k_conv1d": keys, "q_conv1d": keys}
    _split(tensors, "conv1d", **filters)
    if module.use_conv_bias:
        biases = tensors.pop("conv1d.bias").split(list(filters.values()))
        tensors |= {f"{name}.bias": bias for name, bias in zip(filters, biases, strict=True)}
    options = {
        "num_heads": module.n_groups,
        "head_dim": module.ssm_state_size,
        "num_v_heads": module.num_heads,
        "head_v_dim": module.head_dim,
        "conv_size": module.conv_kernel_size,
        "conv_bias": bool(module.use_conv_bias),
        "norm_eps": norm_eps,
    }
    return _Recipe("mamba2", options, tensors)


def _negated(bound: float | None) -> float | None:
    return None if bound is None else -bound


def _fla_delta(module: Any, layer_type: str, **options: Any) -> _Recipe:
    tensors = module.state_dict()
    if module.use_short_conv:
        _require(module, "conv_bias", module.conv_bias, False)
    else:  # SiLU alone, which is what a convolution with one tap of 1 computes
        for name in "qkv":
            projection = getattr(module, f"{name}_proj")
            tensors[f"{name}_conv1d.weight"] = projection.weight.new_ones(projection.out_features, 1, 1)
    return _Recipe(layer_type, _delta_options(module, tensors, module.o_norm.eps) | options, tensors)


def _delta_options(module: Any, tensors: Tensors, norm_eps: float) -> dict[str, Any]:
    return {
        "num_heads": module.key_dim // module.head_k_dim,
        "head_dim": module.head_k_dim,
        "num_v_heads": module.value_dim // module.head_v_dim,
        "head_v_dim": module.head_v_dim,
        "conv_size": tensors["q_conv1d.weight"].shape[-1],
        "allow_neg_eigval": bool(getattr(module, "allow_neg_eigval", False)),
        "norm_eps": norm_eps,
    }


def _olmo_hybrid(module: Any) -> _Recipe:
    return _transformers_delta(module, module.state_dict(), module.o_norm)


def _qwen3_5(module: Any) -> _Recipe:
    tensors = module.state_dict()
    _split(tensors, "in_proj_qkv", q_proj=module.key_dim, k_proj=module.key_dim, v_proj=module.value_dim)
    return _qwen(module, _renamed(tensors, in_proj_z="g_proj", in_proj_b="b_proj", in_proj_a="a_proj"))


def _qwen3_next(module: Any) -> _Recipe:
    tensors, groups = module.state_dict(), module.num_k_heads
    keys, values, heads = module.key_dim, module.value_dim, module.num_v_heads
    _split(tensors, "in_proj_qkvz", groups, q_proj=keys, k_proj=keys, v_proj=values, g_proj=values)
    _split(tensors, "in_proj_ba", groups, b_proj=heads, a_proj=heads)
    return _qwen(module, tensors)


def _qwen(module: Any, tensors: Tensors) -> _Recipe:
    return _transformers_delta(module, _renamed(tensors, norm="o_norm", out_proj="o_proj"), module.norm)


def _transformers_delta(module: Any, tensors: Tensors, norm: Any) -> _Recipe:
    _require(module, "hidden_act", module.activation, *_SILU)
    _require(module, "output gate activation", norm.activation, *_SILU)
    _split(tensors, "conv1d", q_conv1d=module.key_dim, k_conv1d=module.key_dim, v_conv1d=module.value_dim)
    return _Recipe("gated_deltanet", _delta_options(module, tensors, norm.variance_epsilon), tensors)


def _kimi_linear(module: Any) -> _Recipe:
    return _transformers_kda(module, getattr(module.forget_gate, "safe_gate_lower_bound", None))


def _bailing_hybrid(module: Any) -> _Recipe:
    return _transformers_kda(module, module.forget_gate.lower_bound if module.forget_gate.safe_gate else None)


def _transformers_kda(module: Any, lower_bound: float | None) -> _Recipe:
    _require(module, "hidden_act", module.activation, *_SILU)
    _require(module, "output gate activation", module.o_norm.activation, "sigmoid")
    tensors = {name.removeprefix("forget_gate."): x for name, x in module.state_dict().items()}
    tensors = _renamed(
        tensors, f_a_proj="f_proj.0", f_b_proj="f_proj.1", g_a_proj="g_proj.0", g_b_proj="g_proj.1"
    )
    tensors["A_log"] = tensors["A_log"].flatten()
    _split(tensors, "conv1d", q_conv1d=module.qkv_dim, k_conv1d=module.qkv_dim, v_conv1d=module.qkv_dim)
    options = {
        "num_heads": module.num_heads,
        "head_dim": module.head_dim,
        "conv_size": module.conv_kernel_size,
        "norm_eps": module.o_norm.variance_epsilon,
        "max_decay": _negated(lower_bound),
        "low_rank": hasattr(module, "g_a_proj"),
    }
    return _Recipe("kda", options, tensors)


def _kimi_latent(module: Any) -> _Recipe:
    _require(module, "attention_dropout", module.attention_dropout, 0)
    options = {
        "num_heads": module.num_heads,
        "head_dim": module.qk_head_dim,
        "head_v_dim": module.v_head_dim,
        "rope_dim": module.qk_rope_head_dim,
        "rope_base": None,
        "kv_lora_rank": module.kv_lora_rank,
        "q_lora_rank": module.q_lora_rank,
        "bias": module.o_proj.bias is not None,
        "norm_eps": module.kv_a_layernorm.variance_epsilon,
    }
    return _Recipe("mla", options, module.state_dict())


def _split(tensors: Tensors, fused: str, groups: int = 1, **rows: int) -> None:
    """Replace the weight of `fused` by its parts. Each of its `groups` holds a slice of every part."""
    weight = tensors.pop(f"{fused}.weight", None)
    if weight is None or len(weight) != sum(rows.values()):
        raise ValueError(
            f"{fused}.weight must be a plain tensor of {sum(rows.values())} rows; "
            "merge any adapter and undo any quantisation first"
        )
    parts = weight.unflatten(0, (groups, -1)).split([count // groups for count in rows.values()], dim=1)
    tensors.update({f"{name}.weight": part.flatten(0, 1) for name, part in zip(rows, parts, strict=True)})


def _renamed(tensors: Tensors, **names: str) -> Tensors:
    weights = {f"{old}.weight": f"{new}.weight" for old, new in names.items()}
    return {weights.get(name, name): x for name, x in tensors.items()}


_READERS: dict[str, Callable[[Any], _Recipe]] = {
    "fla.PaTHAttention": _fla_path,
    "fla.ForgettingAttention": _fla_fox,
    "fla.DeltaNet": _fla_deltanet,
    "fla.GatedDeltaNet": _fla_gated_deltanet,
    "fla.KimiDeltaAttention": _fla_kda,
    "fla.GatedDeltaNet2": _fla_gated_deltanet2,
    "fla.GatedLinearAttention": _fla_gla,
    "fla.Mamba2": _fla_mamba2,
    "transformers.Qwen3NextGatedDeltaNet": _qwen3_next,
    "transformers.Qwen3_5GatedDeltaNet": _qwen3_5,
    "transformers.Qwen3_5MoeGatedDeltaNet": _qwen3_5,
    "transformers.OlmoHybridGatedDeltaNet": _olmo_hybrid,
    "transformers.KimiLinearAttention": _kimi_latent,
    "transformers.KimiLinearDeltaAttention": _kimi_linear,
    "transformers.Glm5NextTextLinearAttention": _kimi_linear,
    "transformers.BailingHybridDeltaAttention": _bailing_hybrid,
    "transformers.Mamba2Mixer": _transformers_mamba2,
}
