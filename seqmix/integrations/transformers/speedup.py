"""transformers' own delta-rule models, run on seqmix's delta rule and with packed documents kept apart."""

import functools
import importlib.util
import inspect
import math
from collections.abc import Callable
from typing import Any

from einops import rearrange
from torch import Tensor, nn

from seqmix import ops
from seqmix.integrations.transformers.cache import CACHE_KEYWORD
from seqmix.integrations.transformers.documents import varlen_keywords
from seqmix.ops.backends import check_backend
from seqmix.ops.conv.api import short_convolution

# The layers look these up in their own module at every call.
_GATED_DELTA = ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
_KDA = ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention")
_CONVOLUTION = "causal_conv1d_fn"

# The class that runs each family's stack of layers, and its delta rules.
_FAMILIES = {
    "qwen3_next": ("Qwen3NextModel", _GATED_DELTA),
    "qwen3_5": ("Qwen3_5TextModel", _GATED_DELTA),
    "qwen3_5_moe": ("Qwen3_5MoeTextModel", _GATED_DELTA),
    "olmo_hybrid": ("OlmoHybridModel", _GATED_DELTA),
    "kimi_linear": ("KimiLinearModel", _KDA),
    "bailing_hybrid": ("BailingHybridModel", _KDA),
    "glm5_next": ("Glm5NextTextModel", _KDA),
}
_POSITIONAL = ("input_ids", "attention_mask", "position_ids", CACHE_KEYWORD, "inputs_embeds", "use_cache")
_MARKS = ("seq_idx", "cu_seqlens", "cu_seq_lens_q")

_undo: list[Callable[[], None]] = []


def speed_up(*, backend: str = "auto") -> None:
    """Make transformers' Gated DeltaNet and KDA models call `ops.delta_rule`, until `undo_speed_up`.

    They are Qwen3-Next, Qwen3.5, OLMo-hybrid, Kimi Linear, Bailing hybrid and GLM-5-Next, where the installed
    version has them. Packed documents are then kept apart in the delta rule, the convolution and attention.
    It applies to every such model in the process, whether built before or after. No weight changes.

    Args:
        backend: The ops' backend.
    """
    check_backend(backend)
    modules = {
        importlib.import_module(f"transformers.models.{family}.modeling_{family}"): names
        for family, names in _FAMILIES.items()
        if importlib.util.find_spec(f"transformers.models.{family}")
    }
    for module, (decoder, delta_rules) in modules.items():
        for name in (decoder, _CONVOLUTION, *delta_rules):
            if not hasattr(module, name):
                raise RuntimeError(
                    f"cannot speed up this version of transformers: {module.__name__} has no {name}"
                )
    undo_speed_up()
    for module, (decoder, delta_rules) in modules.items():
        for name in delta_rules:
            _replace(module, name, functools.partial(_delta_rule, backend=backend))
        stock = getattr(module, _CONVOLUTION)
        _replace(module, _CONVOLUTION, functools.partial(_convolution, stock=stock, backend=backend))
        # Not `forward`, of which accelerate's hooks keep their own copy.
        _replace(getattr(module, decoder), "__call__", _call_decoder)


def undo_speed_up() -> None:
    """Give the models their own code back, however many times `speed_up` was called."""
    while _undo:
        _undo.pop()()


def _replace(owner: object, name: str, value: object) -> None:
    if name in vars(owner):
        _undo.append(functools.partial(setattr, owner, name, vars(owner)[name]))
    else:
        _undo.append(functools.partial(delattr, owner, name))
    setattr(owner, name, value)


def _call_decoder(decoder: nn.Module, *arguments: Any, **keywords: Any) -> Any:
    """Each kind of layer reads its own mark of the documents, so turn whichever was given into all."""
    named = dict(zip(_POSITIONAL, arguments, strict=False))
    varlen = varlen_keywords(named | keywords)
    keywords = {name: value for name, value in keywords.items() if name not in _MARKS}
    if varlen is None:
        return nn.Module.__call__(decoder, *arguments, **keywords)
    if type(decoder).__name__ == "Glm5NextTextModel":
        _check_sparse_attention(decoder, rows=len(varlen["position_ids"]))
    return nn.Module.__call__(decoder, **named | keywords | varlen)


def _check_sparse_attention(decoder: nn.Module, rows: int) -> None:
    """GLM-5-Next's attention picks its keys by a mask of its own, which may not know the documents."""
    make_mask = getattr(inspect.getmodule(decoder), "create_compression_mask", None)
    if make_mask is None or "cu_seq_lens_q" not in inspect.signature(make_mask).parameters:
        raise ValueError("in this version of transformers, GLM-5-Next's attention mixes packed documents")
    if rows > 1:
        raise ValueError("GLM-5-Next's attention keeps packed documents apart only in a batch of one row")


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    cu_seq_lens_q: Tensor | None = None,
    stock: Callable[..., Tensor],
    backend: str,
    **keywords: Any,
) -> Tensor:
    if cu_seq_lens_q is None:
        return stock(x, weight, bias, activation=activation, **keywords)
    if bias is not None or activation not in ("silu", "swish"):
        raise ValueError(f"packed documents need a convolution with SiLU and no bias, got {activation!r}")
    # The convolution is depthwise, so any split of the channels into heads will do.
    heads = rearrange(x, "b (h d) t -> 1 (b t) h d", d=math.gcd(x.shape[1], 128))
    y = short_convolution(heads, weight[:, None], cu_seqlens=cu_seq_lens_q, backend=backend)
    return rearrange(y, "1 (b t) h d -> b (h d) t", b=len(x))


def _delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    backend: str,
    **for_other_layers: Any,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = query, key, value
    cu_seqlens = cu_seq_lens_q if cu_seqlens is None else cu_seqlens  # The KDA layers do not rename it.
    if cu_seqlens is not None:  # They count the tokens of all the rows.
        q, k, v, g, beta = (rearrange(x, "b t ... -> 1 (b t) ...") for x in (q, k, v, g, beta))
    out, final_state = ops.delta_rule(
        q,
        k,
        v,
        beta=beta,
        g=g,
        initial_state=initial_state,
        output_final_state=output_final_state,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
        backend=backend,
    )
    return out.reshape(value.shape), final_state
