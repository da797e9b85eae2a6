"""The laws that other people's trainers rely on: gradients, modes, precision, compiling and initialising."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from seqmix.layers import SequenceMixer
from seqmix.testing.subject import (
    NAN,
    Outcome,
    Subject,
    assert_same,
    case,
    noise,
    outcome,
    padded_batch,
    require,
    seeded,
    tokens,
)

# bf16 rounds by up to 2^-8, and a gradient passes some twenty roundings on its way through a layer and back.
BF16_BUDGET = 5e-2


def gradients(subject: Subject) -> None:
    """The input and every parameter get a gradient, and it agrees with finite differences."""
    layer = subject.build()
    x, mask = padded_batch(layer)
    results = outcome(layer, x, attention_mask=mask)
    upstream = noise(*x.shape, like=x, seed=2)
    leaves = {"x": x, **dict(layer.named_parameters())}

    @torch.no_grad()
    def loss(name: str, change: Tensor) -> float:
        moved = leaves | {name: leaves[name] + change}
        y = functional_call(layer, moved, (moved.pop("x"),), {"attention_mask": mask})
        return float((y * upstream).sum())

    require(results.pop("output").any(), "the output is 0")
    for name, gradient in results.items():
        require(gradient.any(), f"{name} gets no gradient")
        # Along the gradient alone, entries that are wrongly 0 would never move.
        size, other = float(gradient.norm()), noise(*gradient.shape, like=gradient, seed=4)
        direction = gradient / size + other / (2 * other.norm())  # halved, so that they cannot cancel
        claimed = float((gradient * direction).sum())
        slope = (loss(name, 1e-5 * direction) - loss(name, -1e-5 * direction)) / 2e-5
        require(
            abs(slope - claimed) <= 1e-3 * size + 1e-8,
            f"the gradient of {name} gives a slope of {claimed:.6g}, but finite differences give {slope:.6g}",
        )


def modes(subject: Subject) -> None:
    """Activation checkpointing and `eval()` change neither the output nor the gradients.

    With `is_random`, training follows torch's seed and stays causal, and `eval()` ends the randomness.
    """
    layer = subject.build().train()
    x, mask = padded_batch(layer)

    def run(seed: int, call: Callable[..., Tensor] = layer, x: Tensor = x) -> Outcome:
        with seeded(seed, subject.device):
            return outcome(layer, x, call, attention_mask=mask)

    expected = run(0)
    with case("checkpointing"):
        assert_same(run(0, functools.partial(checkpoint, layer, use_reentrant=False)), expected)
    if layer.is_random:
        require(not torch.equal(run(1)["output"], expected["output"]), "another seed gives the same output")
        changed = x.clone()
        changed[0, 10:], changed[1] = -x[0, 10:], -x[1]
        with case("other later tokens and rows"):
            early = ({"output": y["output"][0, :10]} for y in (run(0, x=changed), expected))
            assert_same(next(early), next(early))
        expected = run(0, layer.eval())
    with case("eval()"):
        assert_same(run(1, layer.eval()), expected)


def precision(subject: Subject) -> None:
    """Under autocast and with bf16 weights, results stay near float64's and keep bf16's range."""
    for autocast in (True, False):
        with case("autocast" if autocast else "bf16 weights"):
            _check_bf16(subject.build_for_kernels(), autocast)

    layer = subject.build_for_kernels(dtype=torch.bfloat16)
    x = tokens(layer, 2, 70).requires_grad_()
    y = layer(x)
    upstream = noise(*y.shape, like=y, seed=2)
    (usual,) = torch.autograd.grad(y, x, upstream, retain_graph=True)
    (tiny,) = torch.autograd.grad(y, x, upstream * 2**-27)
    with case("a gradient scaled by 2^-27"):
        assert_same({"output": y, "x": tiny * 2**27}, {"output": y, "x": usual}, 2**-8)
    require(layer(1e6 * x).isfinite().all(), "inputs of 1e6 overflow in bf16")


def _check_bf16(layer: SequenceMixer, autocast: bool) -> None:
    """Two inputs are judged together: a gradient of one number for each head may be small by chance."""
    layer = layer if autocast else layer.bfloat16()
    inputs = [tokens(layer, 2, 70, seed) for seed in (1, 5)]

    def outcomes(call: Callable[[Tensor], Tensor] | None) -> Outcome:
        each = [outcome(layer, x if call else x.double(), call) for x in inputs]
        return {name: torch.stack([one[name] for one in each]) for name in each[0]}

    def call(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
            return layer(x)

    actual = outcomes(call)
    require(actual["output"].dtype == torch.bfloat16, f"the output is {actual['output'].dtype}")
    layer.double().backend = "torch"
    assert_same(actual, outcomes(None), BF16_BUDGET)


def compilation(subject: Subject) -> None:
    """`torch.compile` takes the layer as one graph, with the same results."""
    torch.compiler.reset()
    layer = subject.build_for_kernels()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    x, mask = padded_batch(layer, 8)  # few, since a loop over the tokens is unrolled
    call: dict[str, Any] = {"attention_mask": mask.long()}
    if not layer.unpad:  # A mask would not show its `mix` a packed row.
        x, call = x[:1], {"cu_seqlens": torch.tensor([0, 3, 7], device=x.device)}
    assert_same(outcome(layer, x, compiled, **call), outcome(layer, x, **call), 1e-4)


def no_host_reads(subject: Subject) -> None:
    """No value is read on the host, which would stall a GPU. So the layer runs on `meta`, which has none."""
    layer = subject.construct(device="meta")
    x = torch.empty(1, 70, layer.hidden_size, device="meta")
    for name, shape in (("attention_mask", (1, 70)), ("cu_seqlens", (4,))):
        y = layer(x, **{name: x.new_empty(shape, dtype=torch.long)})
        require(y.shape == x.shape, f"the output is {y.shape}, with {name}")


def meta_init(subject: Subject) -> None:
    """After building on `meta` and `to_empty`, `reset_parameters` initialises every parameter and buffer."""
    for dtype in (torch.float32, torch.bfloat16):
        reinitialised(subject, dtype)


def reinitialised(subject: Subject, dtype: torch.dtype) -> SequenceMixer:
    """Check `meta_init` with `dtype` as torch's default, and return the layer."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        layer = subject.construct(device="meta")
        for name, parameter in layer.named_parameters():
            require(parameter.is_meta, f"{name} is built on {parameter.device}, not on the given device")
            require(parameter.dtype == dtype, f"{name} is {parameter.dtype}, not the default {dtype}")
        layer.to_empty(device=subject.device).requires_grad_(False)
        for _, tensor in _floats(layer):
            tensor.fill_(NAN)
        with seeded(0, subject.device):
            layer.reset_parameters()
    finally:
        torch.set_default_dtype(default)
    for name, tensor in _floats(layer):
        require(tensor.isfinite().all(), f"reset_parameters leaves {name} unset or not finite, in {dtype}")
    return layer


def _floats(layer: SequenceMixer) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
        if tensor.is_floating_point():
            yield name, tensor
