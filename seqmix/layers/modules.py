"""The small modules that layers are built from. `RotaryEmbedding` is in rotary.py."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from seqmix.layers.context import MixContext
from seqmix.layers.options import flag, positive_float, positive_int
from seqmix.layers.precision import upcast
from seqmix.ops.norm.api import rms_norm


class ShortConvolution(nn.Module):
    """A causal depthwise convolution followed by SiLU. It never crosses the start of a document.

    Args:
        channels: `heads * dim` of its input. Each channel has a filter of its own.
        conv_size: The width of the filters.
        bias: Add a bias, which starts at 0, before the SiLU.
    """

    def __init__(
        self,
        channels: int,
        conv_size: int = 4,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = (positive_int("channels", channels), 1, positive_int("conv_size", conv_size))
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.bias = nn.Parameter(self.weight.new_empty(channels)) if flag("bias", bias) else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[-1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, context: MixContext, *, unit_length: bool = False) -> Tensor:
        """Convolve `x`, `[batch, time, heads, dim]`, in a layer's `mix`.

        With `unit_length`, each head of the result is scaled to length 1, in float32 at least.
        """
        return context.short_convolution(x, self.weight, bias=self.bias, unit_length=unit_length)

    def extra_repr(self) -> str:
        return f"channels={len(self.weight)}, conv_size={self.weight.shape[-1]}"


class RMSNorm(nn.RMSNorm):
    """An RMS norm over the last axis, with an optional gate. It keeps its input's dtype under autocast.

    Args:
        size: The length of that axis.
        eps: Added to the mean square.
        zero_centered: Multiply by `1 + weight`, which starts at 0, as Gemma and Qwen3.5 do.
    """

    eps: float

    def __init__(
        self,
        size: int,
        eps: float = 1e-5,
        *,
        zero_centered: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self.zero_centered = flag("zero_centered", zero_centered)  # for the reset in the constructor below
        super().__init__(positive_int("size", size), positive_float("eps", eps), device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 0 if self.zero_centered else 1)

    def gain(self) -> Tensor:
        """Return the factor on each channel."""
        return 1 + upcast(self.weight) if self.zero_centered else self.weight

    def forward(
        self, x: Tensor, gate: Tensor | None = None, *, sigmoid: bool = False, backend: str = "torch"
    ) -> Tensor:
        """Return the norm of `x`, times `silu(gate)` or, with `sigmoid`, `sigmoid(gate)` if there is a gate.

        `backend="auto"` fuses the two on a GPU.
        """
        return rms_norm(
            x,
            self.weight,
            gate=gate,
            sigmoid=sigmoid,
            zero_centered=self.zero_centered,
            eps=self.eps,
            backend=backend,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + (", zero_centered=True" if self.zero_centered else "")


class ForgetProjection(nn.Linear):
    """An `nn.Linear` whose bias starts at 0, for the logits of a forget gate."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        nn.init.zeros_(self.bias)


def low_rank_projection(
    in_features: int, rank: int, out_features: int, *, bias: bool = False, **factory: Any
) -> nn.Sequential:
    """Return two `nn.Linear`s with `rank` channels between them. Only the second may have a bias."""
    first = nn.Linear(in_features, rank, bias=False, **factory)
    return nn.Sequential(first, nn.Linear(rank, out_features, bias=bias, **factory))


@torch.no_grad()
def init_decay(A_log: Tensor, dt_bias: Tensor) -> None:
    """Draw `exp(A_log)` from [1, 16] and `softplus(dt_bias)`, log-uniformly, from [0.001, 0.1], in place."""
    rate = torch.empty_like(A_log, dtype=torch.float32).uniform_(1, 16)
    dt = torch.empty_like(dt_bias, dtype=torch.float32).uniform_(math.log(0.001), math.log(0.1)).exp()
    A_log.copy_(rate.log())
    dt_bias.copy_(dt.expm1().log())  # the inverse of softplus
