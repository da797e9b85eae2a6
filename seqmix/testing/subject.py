"""Small layers of the type under test, their inputs, and how their results are compared."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from seqmix.layers import SequenceMixer
from seqmix.layers.registry import build, type_options

HIDDEN = 16
NAN = float("nan")

Outcome = dict[str, Tensor]


class Subject:
    """A layer type with the caller's options, from which each law builds the layers that it needs."""

    def __init__(
        self,
        layer_type: str | type[SequenceMixer],
        device: torch.device | str = "cpu",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(layer_type, str):
            self._known = type_options(layer_type)
        elif isinstance(layer_type, type) and issubclass(layer_type, SequenceMixer):
            self._known = layer_type.default_options()
        else:
            got = (
                layer_type if isinstance(layer_type, type) else f"an instance of {type(layer_type).__name__}"
            )
            raise TypeError(f"layer_type must be a string or a subclass of SequenceMixer, got {got}")
        self._type, self.device = layer_type, torch.device(device)
        self._options = {"hidden_size": HIDDEN, "num_heads": 2, **(options or {})}

    def __str__(self) -> str:
        return self._type if isinstance(self._type, str) else self._type.__name__

    def known(self, **options: Any) -> dict[str, Any]:
        """Those of `options` that the type takes."""
        return {key: value for key, value in options.items() if key in self._known}

    def construct(self, **options: Any) -> SequenceMixer:
        """The layer as its constructor leaves it."""
        options = self._options | options
        return build(self._type, **options) if isinstance(self._type, str) else self._type(**options)

    def build(self, seed: int = 0, **options: Any) -> SequenceMixer:
        """A seeded layer with weak decay. By default it is float64, where the laws hold to 1e-9.

        A random layer is in `eval()`, where two calls can be compared.
        """
        with seeded(seed, torch.device("cpu")), torch.no_grad():
            layer = self.construct(**{"dtype": torch.float64, **self.known(backend="torch"), **options})
            for parameter in layer.parameters():
                # Norms start at 1, and biases and some projections at 0, which would hide their misuse.
                if parameter.ndim <= 1 or not parameter.any():
                    parameter.add_(0.2 * torch.randn_like(parameter))
        set_decay(layer, 0.01)
        return layer.to(self.device).train(not layer.is_random)

    def build_for_kernels(self, **options: Any) -> SequenceMixer:
        """A layer that a GPU runs on the kernels. All use one head size, since each costs a compilation."""
        head_dim = self._options.get("head_dim", 64)
        return self.build(
            **{"dtype": torch.float32, **self.known(head_dim=head_dim, backend="auto"), **options}
        )


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the generators of the CPU and of `device`, and give the caller's states back afterwards."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield


@torch.no_grad()
def set_decay(layer: nn.Module, rate: float) -> None:
    """Make a log decay about `-rate`, if its parameters have the usual names. Strong decay hides leaks."""
    for name, parameter in layer.named_parameters():
        if name.endswith(("g_proj.bias", "f_proj.bias")):
            parameter.fill_(-rate - math.log(-math.expm1(-rate)))
        elif name.endswith("A_log"):
            parameter.fill_(math.log(rate))
        elif name.endswith("dt_bias"):
            parameter.fill_(0.5)


def noise(*shape: int, like: Tensor | nn.Module, seed: int = 1) -> Tensor:
    """Seeded normal values with the device and dtype of a tensor or of a layer."""
    like = like if isinstance(like, Tensor) else next(like.parameters())
    values = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return values.to(like.device, like.dtype)


def tokens(layer: SequenceMixer, batch: int, length: int, seed: int = 1) -> Tensor:
    return noise(batch, length, layer.hidden_size, like=layer, seed=seed)


def padded_batch(layer: SequenceMixer, length: int = 20) -> tuple[Tensor, Tensor]:
    x = tokens(layer, 2, length)
    return x, noise(2, length, like=x, seed=3) > -0.7


def outcome(
    layer: nn.Module, x: Tensor, call: Callable[..., Tensor] | None = None, **keywords: Any
) -> Outcome:
    """The output of `layer`, or of `call` in its place, with the gradients of x and of every parameter."""
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x, **keywords)
    inputs = {"x": x, **{name: p for name, p in layer.named_parameters() if p.requires_grad}}
    gradients = torch.autograd.grad(
        y, list(inputs.values()), noise(*y.shape, like=y, seed=2), materialize_grads=True
    )
    return {"output": y.detach(), **dict(zip(inputs, gradients, strict=True))}


def require(condition: object, failure: str) -> None:
    """An `assert` that `python -O` leaves in."""
    if not condition:
        raise AssertionError(failure)


def assert_same(actual: Outcome, expected: Outcome, budget: float = 1e-9) -> None:
    """Compare two outcomes by relative error. The floor is for gradients that are exactly 0 in theory."""
    require(actual.keys() == expected.keys(), f"got the results {list(actual)}, not {list(expected)}")
    floor = 1e-5 * expected["output"].double().norm().item()
    for name, exact in expected.items():
        what = "the output" if name == "output" else f"the gradient of {name}"
        require(actual[name].shape == exact.shape, f"{what} is {actual[name].shape}, not {exact.shape}")
        error, size = (actual[name].double() - exact.double()).norm().item(), exact.double().norm().item()
        require(error <= budget * max(size, floor), f"{what} is off by {error:.3g}, at a size of {size:.3g}")


@contextlib.contextmanager
def case(description: str) -> Iterator[None]:
    """Add the input to the message of a failure."""
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{error}, with {description}") from error


@contextlib.contextmanager
def refused(kind: type[Exception], message: str) -> Iterator[None]:
    """The enclosed code must raise `kind`, with `message` in its text."""
    try:
        yield
    except kind as error:
        require(message in str(error), f"the error should say {message!r}, but says {str(error)!r}")
    else:
        raise AssertionError(f"nothing was raised where a {kind.__name__} should say {message!r}")
