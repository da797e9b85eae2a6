"""Rotary position embedding (arXiv 2104.09864), and the ways to scale it for a longer context.

    theta_m = base^(-m / pairs) * (1 - ramp_m + ramp_m / factor)

``ramp_m`` goes from 0 for pairs that turn often within the original length to 1 for those that do not.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seqmix.layers.context import MixContext
from seqmix.layers.options import REQUIRED, check_option_names, flag, positive_float, positive_int, suggest
from seqmix.ops.rope.api import rotate

_LENGTH = "original_max_position_embeddings"

# The keys of each kind of `rope_scaling` and their defaults, which are transformers'.
_SCALINGS: dict[str, dict[str, Any]] = {
    "linear": {"factor": REQUIRED},
    "llama3": {"factor": REQUIRED, _LENGTH: REQUIRED, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {
        "factor": REQUIRED,
        _LENGTH: REQUIRED,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "attention_factor": None,
        "truncate": True,
    },
}


class RotaryEmbedding(nn.Module):
    """Turns each head by its token's position. As in Llama, channels `m` and `m + pairs` are a pair.

    It holds no tensor: a buffer would be rounded by `to(dtype)`, and lost by `to_empty`.

    Args:
        head_dim: Size of a head.
        rope_base: Pair `m` turns by `rope_base ** (-m / pairs)` radians a token.
        rope_fraction: The share of each head that turns: its leading channels, rounded down to whole pairs.
        rope_scaling: None, or a dict in transformers' keys whose `"rope_type"` is `"yarn"`, `"llama3"` or
            `"linear"`.
    """

    def __init__(
        self,
        head_dim: int,
        *,
        rope_base: float = 10000.0,
        rope_fraction: float = 1.0,
        rope_scaling: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        head_dim = positive_int("head_dim", head_dim)
        self.base = positive_float("rope_base", rope_base)
        if self.base <= 1:
            raise ValueError(f"rope_base must be above 1, got {rope_base}")
        #: How many pairs of channels turn.
        self.pairs = int(head_dim * positive_float("rope_fraction", rope_fraction)) // 2
        if rope_fraction > 1 or self.pairs == 0:
            raise ValueError(
                f"rope_fraction must be at most 1 and leave 2 or more of the head_dim={head_dim} channels to "
                f"rotate, got {rope_fraction}"
            )
        self.kind: str | None
        self.scaling: dict[str, Any]
        self.kind, self.scaling = (None, {}) if rope_scaling is None else _checked_scaling(rope_scaling)
        self.gain = 1.0
        if self.kind == "yarn":
            usual = 1 + 0.1 * math.log(max(self.scaling["factor"], 1))
            self.gain = self.scaling["attention_factor"] or usual

    def forward(
        self,
        x: Tensor,
        context: MixContext,
        *,
        positions: Tensor | None = None,
        gain: float | None = None,
        stream: Tensor | None = None,
    ) -> Tensor:
        """Rotate `x`, `[batch, time, heads, dim]`, in a layer's `mix`.

        Args:
            x: Queries or keys. Channels beyond the pairs stay as they are.
            context: The call.
            positions: int64 `[batch or 1, time]`, in place of `context.positions`.
            gain: The factor on the turned channels. The default is 1, or YaRN's attention factor.
            stream: TAPE's, `[batch, time, heads, 2 * pairs]`. Each pair is multiplied by `1 + stream` too.
        """
        positions = context.positions if positions is None else positions
        if (
            x.ndim != 4
            or x.shape[3] < 2 * self.pairs
            or positions.shape not in ((1, x.shape[1]), x.shape[:2])
        ):
            raise ValueError(
                f"x must be [batch, time, heads, dim] with {2 * self.pairs} or more channels, and positions "
                f"[batch or 1, time], got {list(x.shape)} and {list(positions.shape)}"
            )
        theta = context.constant(self, lambda: self.frequencies(x.device))
        return rotate(x, positions, theta, self.gain if gain is None else gain, context.backend, stream)

    def extra_repr(self) -> str:
        scaling = "" if self.kind is None else f", {self.kind}={self.scaling}"
        return f"pairs={self.pairs}, base={self.base}{scaling}"

    def frequencies(self, device: torch.device) -> Tensor:
        """Radians a token for each pair, in float64 where the device has it."""
        dtype = torch.float32 if device.type == "mps" else torch.float64
        pair = torch.arange(self.pairs, dtype=dtype, device=device)
        theta = torch.exp(pair * (-math.log(self.base) / self.pairs))
        if self.kind is None:
            return theta
        return torch.lerp(theta, theta / self.scaling["factor"], self._ramp(pair, theta).clamp(0, 1))

    def _ramp(self, pair: Tensor, theta: Tensor) -> Tensor:
        scaling = self.scaling
        if self.kind == "linear":
            return torch.ones_like(theta)
        turns = scaling[_LENGTH] / math.tau  # of pair 0, within the original length
        if self.kind == "llama3":
            few, many = scaling["low_freq_factor"], scaling["high_freq_factor"]
            return (many - turns * theta) / (many - few)
        # YaRN's ramp is linear in the pair's number, from the pair that turns `beta_fast` times.
        first, last = (
            self.pairs * math.log(turns / scaling[name]) / math.log(self.base)
            for name in ("beta_fast", "beta_slow")
        )
        if scaling["truncate"]:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * self.pairs - 1)
        return (pair - first) / (last - first or 1e-3)


def _checked_scaling(scaling: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    if not (isinstance(scaling, Mapping) and isinstance(scaling.get("rope_type"), str)):
        raise TypeError(
            'rope_scaling must be None or a dict such as {"rope_type": "yarn", "factor": 4, '
            f'"{_LENGTH}": 4096}}, got {scaling!r}'
        )
    given = {name: value for name, value in scaling.items() if value is not None}
    kind = given.pop("rope_type")
    if kind not in _SCALINGS:
        raise ValueError(f"rope_scaling has an unknown rope_type, {kind!r}. {suggest(kind, _SCALINGS)}")
    check_option_names(f"{kind} rope_scaling", given, _SCALINGS[kind])
    full = _SCALINGS[kind] | given
    for name, value in full.items():
        if value is REQUIRED:
            raise TypeError(f"{kind} rope_scaling needs {name!r}")
        if name == "truncate":
            flag("truncate of rope_scaling", value)
        elif value is not None:
            full[name] = positive_float(f"{name} of rope_scaling", value)
    for low, high in (("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast")):
        if low in full and full[low] >= full[high]:
            raise ValueError(f"{low} of rope_scaling must be below {high}={full[high]}, got {full[low]}")
    return kind, full
