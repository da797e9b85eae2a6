"""The laws about which tokens a result may depend on. They cover the output and every gradient."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from seqmix.layers import SequenceMixer, SoftmaxMixer
from seqmix.testing.subject import NAN, Subject, assert_same, case, outcome, require, set_decay, tokens

# The lengths of a row's documents, and of the padding after them.
PACKINGS = (
    ([5, 4], 0),
    ([70, 70], 0),
    ([0, 5, 0, 4], 0),
    ([50, 50], 28),
    ([1, 1, 2, 1], 1),
    ([0], 3),
    ([0], 0),
)

# A mask, what its padding holds, and its dtype.
MASKS: tuple[tuple[list[list[int]], float, torch.dtype], ...] = (
    ([[0, 0, 0, 1, 1, 1]], 100.0, torch.long),
    ([[0, 0, 0, 1, 1, 1]], NAN, torch.bool),
    ([[1, 0, 1, 1, 0, 1], [0] * 6, [1] * 6], NAN, torch.float),
    ([[0] * 3 + [1] * 67, [1] * 66 + [0] * 4], NAN, torch.bool),
    ([[0, 0]], NAN, torch.bool),
    ([[], []], NAN, torch.bool),
)


def causality(subject: Subject) -> None:
    """A token's output depends on no later token and on no other row."""
    layer = subject.build()
    x = tokens(layer, 2, 80).requires_grad_()
    y = layer(x)
    require(y.shape == x.shape, f"the output is {y.shape}, not {x.shape}")
    alone = layer(x[:1, :70])
    require(
        torch.allclose(alone, y[:1, :70], 1e-9, 1e-12), "dropping later tokens and rows changes the output"
    )
    (gradient,) = torch.autograd.grad(y[0, 69].sum(), x)
    require(not gradient[0, 70:].any(), "a later token gets a gradient")
    require(not gradient[1].any(), "another row gets a gradient")


def reach(subject: Subject) -> None:
    """The last of 70 tokens depends on all of them, or on all in the layer's `window`."""
    layer = subject.build()
    x = tokens(layer, 1, 70).requires_grad_()
    (gradient,) = torch.autograd.grad(layer(x)[0, -1].sum(), x)
    require(gradient[0, -(getattr(layer, "window", None) or 70) :].all(), "an earlier token gets no gradient")


def packing(subject: Subject) -> None:
    """Documents packed into a row get what they would get alone, and the padding after them gets 0."""
    layer = subject.build()
    for index, (sizes, tail) in enumerate(PACKINGS):
        check_packed(layer, sizes, tail, torch.int32 if index % 2 else torch.int64)
    for bounds in ([0, 5, 9], [0, 70, 140]):
        x = tokens(layer, 1, bounds[-1]).requires_grad_()
        y = layer(x, cu_seqlens=torch.tensor(bounds, device=x.device))
        (gradient,) = torch.autograd.grad(y[:, bounds[1] :].sum(), x)
        with case(f"cu_seqlens={bounds}"):
            require(not gradient[:, : bounds[1]].any(), "a gradient crosses the boundary")
            require(gradient[:, bounds[1] :].all(), "a token of the second document gets no gradient")


def check_packed(
    layer: SequenceMixer, sizes: Sequence[int], tail: int, dtype: torch.dtype, budget: float = 1e-9
) -> None:
    bounds = [0, *accumulate(sizes)]
    x = tokens(layer, 1, bounds[-1] + tail)
    x[:, bounds[-1] :] = NAN

    def separately(x: Tensor) -> Tensor:
        documents = [layer(x[:, start:end]) for start, end in pairwise(bounds)]
        return torch.cat([*documents, x.new_zeros(1, tail, layer.hidden_size)], dim=1)

    with case(f"cu_seqlens={bounds} over {x.shape[1]} tokens"):
        packed = outcome(layer, x, cu_seqlens=torch.tensor(bounds, device=x.device, dtype=dtype))
        assert_same(packed, outcome(layer, x, separately), budget)
        require(not packed["output"][:, bounds[-1] :].any(), "the padding's output is not 0")
        require(not packed["x"][:, bounds[-1] :].any(), "the padding's gradient is not 0")


def padding(subject: Subject) -> None:
    """Real tokens get what they would get without the padding, which gets 0 whatever it holds."""
    layer = subject.build()
    for rows, filler, dtype in MASKS:
        check_masked(layer, rows, filler, dtype)


def check_masked(
    layer: SequenceMixer,
    rows: Sequence[Sequence[int]],
    filler: float,
    dtype: torch.dtype,
    budget: float = 1e-9,
) -> None:
    x = tokens(layer, len(rows), len(rows[0]))
    real = torch.tensor(rows, dtype=torch.bool, device=x.device)
    x = x.masked_fill(~real[..., None], filler)

    def unpadded(x: Tensor) -> Tensor:
        y = torch.zeros_like(x)
        for row, keep in enumerate(real):
            y[row, keep] = layer(x[row, keep][None])[0]
        return y

    with case(f"attention_mask={rows} and {filler} as padding"):
        masked = outcome(layer, x, attention_mask=real.to(dtype))
        assert_same(masked, outcome(layer, x, unpadded), budget)
        require(not masked["output"][~real].any(), "the padding's output is not 0")
        require(not masked["x"][~real].any(), "the padding's gradient is not 0")


def isolation(subject: Subject) -> None:
    """NaN, inf or an overflow in one row or document shows there, and changes nothing in the others."""
    for dtype, value in ((torch.float64, NAN), (torch.float64, -math.inf), (torch.float16, 6e4)):
        layer = subject.build(dtype=dtype)
        x = tokens(layer, 3, 12)
        spoilt = x.clone()
        spoilt[1, 5] = value
        mask, bounds = torch.ones(3, 12, device=x.device), torch.arange(0, 37, 12, device=x.device)
        for name, argument in (("attention_mask", mask), ("cu_seqlens", bounds)):
            if dtype == torch.float16 and name == "cu_seqlens" and not layer.unpad:
                continue  # The overflow may come inside its own `mix`, where nothing can keep it in.
            shape = x.shape if name == "attention_mask" else (1, 36, -1)
            actual, expected = (outcome(layer, x.view(shape), None, **{name: argument}) for x in (spoilt, x))
            with case(f"{value} in {dtype} and {name}"):
                shows = not actual["output"].view_as(x)[1, 5].isfinite().all()
                require(shows or dtype == torch.float16, "the token's own output is finite")
                others = (
                    {key: y[key].view_as(x)[::2] for key in ("output", "x")} for y in (actual, expected)
                )
                assert_same(next(others), next(others), 1e-9 if dtype == torch.float64 else 2**-10)


def layouts(subject: Subject) -> None:
    """Slices and broadcast gradients give the contiguous result, and a batch of no rows gives no rows."""
    layer = subject.build()
    wide = tokens(layer, 3, 40).permute(1, 2, 0).flatten(1)[None].requires_grad_()
    bounds = torch.tensor([0, -1, 7, -1, 20], device=wide.device)[::2]
    y = layer(wide[:, ::2, 1::3], cu_seqlens=bounds)
    (gradient,) = torch.autograd.grad(y.sum(), wide)
    x = wide[:, ::2, 1::3].detach().contiguous().requires_grad_()
    expected = layer(x, cu_seqlens=bounds.contiguous())
    (exact,) = torch.autograd.grad(expected, x, torch.ones_like(expected))
    assert_same({"output": y, "x": gradient[:, ::2, 1::3]}, {"output": expected, "x": exact})

    x = tokens(layer, 0, 5)
    for y in (outcome(layer, x)["output"], layer(x, attention_mask=x.new_ones(0, 5))):
        require(y.shape == x.shape, f"a batch of no rows gives {y.shape}")


def lengths(subject: Subject) -> None:
    """At any length, the result is that of the token-by-token `reference` backend."""
    layer = subject.build()
    for length in (0, 1, 63, 64, 65, 75, 192):
        with case(f"{length} tokens"):
            check_reference(layer, tokens(layer, 1 if length > 100 else 2, length))


def head_sizes(subject: Subject) -> None:
    """At small, large and unequal head sizes, the result is that of the `reference` backend."""
    for key_size, value_size in ((32, 64), (64, 32), (8, 8), (34, 17), (96, 192)):
        sizes = subject.known(head_dim=key_size, head_v_dim=value_size)
        layer = subject.build(**sizes)
        if isinstance(layer, SoftmaxMixer) and not type(layer).mix.__module__.startswith("seqmix."):
            del sizes["head_v_dim"]  # It inherits the option, and its own mix may well need equal sizes.
            layer = subject.build(**sizes)
        with case(str(sizes)):
            check_reference(layer, tokens(layer, 1, 70))


def extremes(subject: Subject) -> None:
    """On zeros, on one token repeated and under strong decay, the result is the `reference` backend's."""
    layer = subject.build()
    for size, description in ((0, "zeros"), (1, "one token repeated")):
        with case(description):
            check_reference(layer, size * tokens(layer, 1, 1).repeat(1, 130, 1))
    for rate in (2, 20, 1e4):
        before = [parameter.clone() for parameter in layer.parameters()]
        set_decay(layer, rate)
        if all(map(torch.equal, before, layer.parameters())):
            break
        with case(f"a log decay of -{rate}"):
            check_reference(layer, tokens(layer, 1, 70))


def check_reference(layer: SequenceMixer, x: Tensor) -> None:
    actual, backend = outcome(layer, x), layer.backend
    layer.backend = "reference"
    assert_same(actual, outcome(layer, x))
    layer.backend = backend
