"""What the layer and model tests share."""

import pytest
import torch

import seqmix
from seqmix.layers.registry import type_options

every_type = pytest.mark.parametrize("name", seqmix.layer_types())

HIDDEN = 16

# Each type takes those of these that it knows.
_UNUSUAL_OPTIONS = {
    "head_dim": 6,
    "num_kv_heads": 1,
    "window": 67,
    "qk_norm": True,
    "w_rank": None,
    "scale_gate": True,
    "num_v_heads": 4,
    "head_v_dim": 5,
    "conv_size": 2,
    "allow_neg_eigval": True,
    "norm_eps": 1e-2,
}


def known_options(name, options):
    return {key: value for key, value in options.items() if key in type_options(name)}


def unusual_options(name):
    return known_options(name, _UNUSUAL_OPTIONS)


def make_layer(name, device="cpu", num_heads=2, seed=0, **options):
    """A small seeded layer with weak decay. By default it is float64, where the laws hold to 1e-9."""
    torch.manual_seed(seed)
    layer = seqmix.build(name, HIDDEN, num_heads, **{"dtype": torch.float64, "backend": "torch", **options})
    with torch.no_grad():
        for parameter in layer.parameters():
            if parameter.ndim == 1:  # norms start at 1 and biases at 0, which would hide their misuse
                parameter.add_(0.2 * torch.randn_like(parameter))
    set_decay(layer, 0.01)
    return layer.to(device)


def make_kernel_layer(name, device, **options):
    """A layer that a GPU runs on the kernels. All use one head size, since each costs a compilation."""
    return make_layer(name, device, **{"head_dim": 64, "dtype": torch.float32, "backend": "auto", **options})


@torch.no_grad()
def set_decay(layer, rate):
    """Make a gated layer's log decay about `-rate`. Strong decay hides leaks."""
    rate = torch.tensor(rate, dtype=torch.float64)
    for name, parameter in layer.named_parameters():
        if name.endswith("g_proj.bias"):
            parameter.fill_(-rate - torch.log(-torch.expm1(-rate)))
        elif name.endswith("A_log"):
            parameter.fill_(rate.log())
        elif name.endswith("dt_bias"):
            parameter.fill_(0.5)


def noise(*shape, like, seed=1):
    """Seeded normal values with the device and dtype of a tensor or of a layer."""
    like = like if isinstance(like, torch.Tensor) else next(like.parameters())
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return values.to(like.device, like.dtype)


def outcome(layer, x, call=None, **keywords):
    """The output of `layer`, or of `call` in its place, with the gradients of x and of every parameter."""
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x, **keywords)
    inputs = {"x": x, **dict(layer.named_parameters())}
    gradients = torch.autograd.grad(
        y, list(inputs.values()), noise(*y.shape, like=y, seed=2), materialize_grads=True
    )
    return {"output": y.detach(), **dict(zip(inputs, gradients, strict=True))}


def assert_same(actual, expected, budget=1e-9):
    """Compare two outcomes by relative error. The floor is for gradients that are exactly 0 in theory."""
    assert actual.keys() == expected.keys()
    floor = 1e-5 * expected["output"].double().norm().item()
    for name, exact in expected.items():
        assert actual[name].shape == exact.shape, name
        error = (actual[name].double() - exact.double()).norm().item()
        assert error <= budget * max(exact.double().norm().item(), floor), f"{name} is off by {error:.3g}"
