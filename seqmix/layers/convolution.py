"""The short convolution: causal, depthwise, followed by SiLU, and never across a document boundary."""

import torch
from torch import Tensor, nn

from seqmix.layers.context import MixContext
from seqmix.layers.options import positive_int


class ShortConvolution(nn.Module):
    """`short_convolution` over `[batch, time, heads, dim]`, with one filter per head and channel."""

    def __init__(
        self, channels: int, conv_size: int, device: torch.device | str | None, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        shape = (channels, 1, positive_int("conv_size", conv_size))
        self.weight = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[-1] ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor, context: MixContext, backend: str, *, unit_length: bool = False) -> Tensor:
        return context._convolve(x, self.weight, unit_length, backend)

    def extra_repr(self) -> str:
        return f"channels={len(self.weight)}, conv_size={self.weight.shape[-1]}"
