"""The short convolution on torch's depthwise convolution, which is also its torch backend."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.backends import no_autocast, working_dtype

UNIT_EPS = 1e-6


def short_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor | None, unit_length: bool
) -> Tensor:
    channels, weight, bias = x.flatten(2), weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    with no_autocast(x.device):
        if cu_seqlens is None:
            y = _convolve(F.pad(channels, (0, 0, weight.shape[-1] - 1, 0)), weight, bias)
        else:
            y = _convolve_documents(channels, weight, bias, cu_seqlens)
    y = y.unflatten(2, x.shape[2:])
    if unit_length:
        y = y.to(working_dtype(y.dtype))
        y = y * torch.rsqrt((y * y).sum(-1, keepdim=True) + UNIT_EPS)
    return y


def _convolve_documents(x: Tensor, weight: Tensor, bias: Tensor | None, cu_seqlens: Tensor) -> Tensor:
    """Lay the documents out with a gap of zeros before each. The padding counts as one more, of zeros."""
    length, gap = x.shape[1], weight.shape[-1] - 1
    tokens = torch.arange(length, device=x.device)
    real = (tokens < cu_seqlens[-1])[:, None]
    slots = tokens + gap * torch.searchsorted(cu_seqlens[1:].long().contiguous(), tokens, right=True)
    spaced = x.new_zeros(1, length + gap * cu_seqlens.shape[0], x.shape[2])
    y = _convolve(spaced.index_copy(1, slots + gap, torch.where(real, x, 0)), weight, bias)
    return torch.where(real, y.index_select(1, slots), 0)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Slide ``weight`` along ``x``, which already begins with ``width - 1`` zeros."""
    if x.shape[1] < weight.shape[-1]:
        # torch has no convolution with an empty output.
        return x[:, :0] * weight[:, 0, 0] + (0 if bias is None else bias)
    # As a channels-last image, x needs no transposing, and a CPU takes a third of conv1d's time. On a GPU
    # that layout would select cuDNN, which plans anew for each length and may not repeat bit for bit.
    image = x.transpose(1, 2).unsqueeze(2)
    if x.device.type != "cpu":
        image = image.contiguous()
    y = F.conv2d(image, weight.unsqueeze(2), bias, groups=len(weight))
    return F.silu(y.squeeze(2).transpose(1, 2).contiguous())
