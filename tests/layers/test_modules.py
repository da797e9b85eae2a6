"""The public modules, beyond what the types that use them show."""

import pytest
import torch

from seqmix.layers import MixContext, RMSNorm, ShortConvolution
from seqmix.ops.varlen import varlen_of
from tests.layers.support import noise


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("unit_length", [False, True])
def test_a_nan_stays_in_its_document_through_the_convolution(backend, unit_length, device):
    conv = ShortConvolution(16, device=device)
    varlen = varlen_of(torch.tensor([0, 5, 7, 11], dtype=torch.int32, device=device), 13)
    context = MixContext((1, 13), device, backend, varlen=varlen)

    def others(value):
        x, upstream = noise(1, 13, 1, 16, like=conv), noise(1, 13, 1, 16, like=conv, seed=2)
        x[:, 5:7] = x[:, 11:] = upstream[:, 5:7] = upstream[:, 11:] = value
        y = conv(x.requires_grad_(), context, unit_length=unit_length)
        assert y[:, 5:7].isnan().all() == (value != 1)
        return [z[:, [*range(5), *range(7, 13)]] for z in (y, *torch.autograd.grad(y, x, upstream))]

    torch.testing.assert_close(others(torch.nan), others(1.0), rtol=0, atol=0)


def test_the_norm_takes_a_gate():
    x, gate = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0)).unbind()
    expected = x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gate * gate.sigmoid()
    torch.testing.assert_close(RMSNorm(8)(x, gate), expected)
