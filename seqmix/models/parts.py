"""The MLPs and norms that a config can choose for its blocks."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.modules import RMSNorm
from seqmix.layers.options import signature_options, suggest
from seqmix.models import specs

MLP = TypeVar("MLP", bound=type[nn.Module])

#: Each is called with the width and the epsilon.
NORMS: dict[str, Callable[[int, float], nn.Module]] = {"rms": RMSNorm, "layer": nn.LayerNorm}

_MLPS: dict[str, type[nn.Module]] = {}
_SIZES = ("hidden_size", "intermediate_size")


def register_mlp(name: str) -> Callable[[MLP], MLP]:
    """Return a class decorator that makes a module available as `HybridConfig(mlp=name)`.

    The constructor must take `hidden_size` and `intermediate_size`; its other keywords are the MLP's
    options. The module maps each token of `[batch, time, hidden_size]`, alone, to the same shape.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name)):
        raise ValueError(f'name must be one word, as in @seqmix.register_mlp("mine"), got {name!r}')

    def decorate(cls: MLP) -> MLP:
        if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
            raise TypeError(f"register_mlp({name!r}) needs a subclass of torch.nn.Module, got {cls!r}")
        if not set(_SIZES) <= signature_options(cls).keys():
            raise TypeError(f"{cls.__name__}.__init__ must take hidden_size and intermediate_size")
        # Running a class statement again, as a notebook does, is not a clash.
        if repr(_MLPS.get(name.lower(), cls)) != repr(cls):
            raise ValueError(f"name {name!r} is taken by {_MLPS[name.lower()].__name__}; choose another")
        _MLPS[name.lower()] = cls
        return cls

    return decorate


def resolve_mlp(mlp: str | Mapping[str, Any]) -> specs.Spec:
    """Return the MLP's type with all of its options."""
    given = mlp if isinstance(mlp, Mapping) else {"type": mlp}
    name = given.get("type")
    if not isinstance(name, str):
        raise TypeError(f'mlp must be a name or a dict with a "type", such as "gelu"; got {mlp!r}')
    if name.lower() not in _MLPS:
        raise ValueError(
            f"unknown mlp {name!r}; register it with seqmix.register_mlp. {suggest(name, _MLPS)}"
        )
    return specs.complete({**given, "type": name.lower()}, _options(_MLPS[name.lower()]), "mlp")


def build_mlp(spec: specs.Spec, hidden_size: int, intermediate_size: int) -> nn.Module:
    cls = _MLPS[spec["type"]]
    options = specs.keywords(spec, _options(cls))
    return specs.marked(cls(hidden_size=hidden_size, intermediate_size=intermediate_size, **options), spec)


def _options(cls: type) -> dict[str, Any]:
    return {name: default for name, default in signature_options(cls).items() if name not in _SIZES}


@register_mlp("swiglu")
class SwiGLU(nn.Module):
    """`down(silu(gate(x)) * up(x))`, as in Llama."""

    shard_plan = dict.fromkeys(("gate_proj", "up_proj"), "colwise") | {"down_proj": "rowwise"}

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


@register_mlp("geglu")
class GeGLU(SwiGLU):
    """`down(gelu(gate(x)) * up(x))`."""

    shard_plan = SwiGLU.shard_plan

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.gate_proj(x)) * self.up_proj(x))


@register_mlp("gelu")
class GELUMLP(nn.Module):
    """`down(gelu(up(x)))`."""

    shard_plan = SwiGLU.shard_plan

    def __init__(self, hidden_size: int, intermediate_size: int) -> None:
        super().__init__()
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias=False)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.gelu(self.up_proj(x)))
