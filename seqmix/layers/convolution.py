"""The short convolution: causal, depthwise, followed by SiLU, and never across a document boundary."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.layers.base import MixContext
from seqmix.layers.options import positive_int


def short_convolution(x: Tensor, weight: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Return `silu(sum_i weight[:, 0, -1 - i] * x[t - i])`, with zeros before each document.

    `x` is `[batch, time, channels]` and `weight` is `[channels, 1, width]`.
    """
    length, gap = x.shape[1], weight.shape[-1] - 1
    if cu_seqlens is None:
        return _convolve(F.pad(x, (0, 0, gap, 0)), weight)
    # Lay the documents out with a gap of zeros before each. The tail counts as one more document.
    tokens = torch.arange(length, device=x.device)
    slots = tokens + gap * torch.searchsorted(cu_seqlens[1:].long().contiguous(), tokens, right=True)
    spaced = x.new_zeros(1, length + gap * len(cu_seqlens), x.shape[2]).index_copy(1, slots + gap, x)
    return _convolve(spaced, weight).index_select(1, slots)


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Slide `weight` along `x`, which already begins with `width - 1` zeros."""
    if x.shape[1] < weight.shape[-1]:
        return (x[:, :0] * weight[:, 0, 0]).to(x.dtype)  # torch has no convolution with an empty output
    # As a channels-last image, x needs no transposing, and a CPU takes a third of conv1d's time. On a GPU
    # that layout would select cuDNN, which plans anew for each length and may not repeat bit for bit.
    image = x.transpose(1, 2).unsqueeze(2)
    if x.device.type != "cpu":
        image = image.contiguous()
    y = F.conv2d(image, weight.unsqueeze(2), groups=len(weight))
    return F.silu(y.squeeze(2).transpose(1, 2).contiguous())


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

    def forward(self, x: Tensor, context: MixContext) -> Tensor:
        return short_convolution(x.flatten(2), self.weight, context.cu_seqlens).unflatten(2, x.shape[2:])

    def extra_repr(self) -> str:
        return f"channels={len(self.weight)}, conv_size={self.weight.shape[-1]}"
