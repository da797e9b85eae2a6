"""The laws that every registered type obeys, for outputs and all gradients."""

from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from tests.layers.support import (
    HIDDEN,
    assert_same,
    every_type,
    known_options,
    make_kernel_layer,
    make_layer,
    noise,
    outcome,
    set_decay,
    unusual_options,
)

NAN = float("nan")


def assert_matches_reference(layer, x, **keywords):
    actual = outcome(layer, x, **keywords)
    layer.backend = "reference"
    assert_same(actual, outcome(layer, x, **keywords))


@every_type
@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 75, 192, 1100])
def test_any_length_gives_the_recurrence(name, length, device):
    layer = make_layer(name, device)
    assert_matches_reference(layer, noise(1 if length > 100 else 2, length, HIDDEN, like=layer))


@every_type
@pytest.mark.parametrize(("key_size", "value_size"), [(32, 64), (64, 32), (8, 8), (33, 17), (96, 192)])
def test_any_head_size_gives_the_recurrence(name, key_size, value_size, device):
    layer = make_layer(name, device, **known_options(name, {"head_dim": key_size, "head_v_dim": value_size}))
    assert_matches_reference(layer, noise(1, 70, HIDDEN, like=layer))


@every_type
@pytest.mark.parametrize("rate", [2, 20, 1e4])
def test_strong_decay_gives_the_recurrence(name, rate, device):
    layer = make_layer(name, device)
    set_decay(layer, rate)
    assert_matches_reference(layer, noise(1, 70, HIDDEN, like=layer))


@every_type
@pytest.mark.parametrize("size", [0, 1], ids=["zeros", "one token repeated"])
def test_identical_tokens_give_the_recurrence(name, size, device):
    layer = make_layer(name, device, **known_options(name, {"allow_neg_eigval": True}))
    assert_matches_reference(layer, size * noise(1, 1, HIDDEN, like=layer).repeat(1, 130, 1))


@every_type
@pytest.mark.usefixtures("nan_buffers")
def test_triton_backend_gives_the_recurrence(name, device):
    layer = make_kernel_layer(name, device, backend="triton")
    x = noise(2, 40, HIDDEN, like=layer)
    mask = torch.ones(2, 40, dtype=torch.bool, device=device)
    mask[0, :3] = mask[1, 20:25] = False
    actual = outcome(layer, x, attention_mask=mask)
    layer.double().backend = "reference"
    assert_same(actual, outcome(layer, x.double(), attention_mask=mask), budget=1e-4)


@every_type
def test_later_tokens_and_other_rows_change_nothing(name, device):
    layer = make_layer(name, device)
    x = noise(2, 80, HIDDEN, like=layer).requires_grad_()
    y = layer(x)
    torch.testing.assert_close(layer(x[:1, :70]), y[:1, :70], rtol=1e-9, atol=1e-12)
    (gradient,) = torch.autograd.grad(y[0, 69].sum(), x)
    assert gradient[0, :70].all()
    assert not gradient[0, 70:].any()
    assert not gradient[1].any()


@every_type
@given(
    lengths=st.lists(st.integers(0, 70), min_size=1, max_size=4),
    tail=st.integers(0, 30),
    unusual=st.booleans(),
)
@example(lengths=[5, 4], tail=0, unusual=False)
@example(lengths=[70, 70], tail=0, unusual=True)
@example(lengths=[0, 5, 0, 4], tail=0, unusual=False)
@example(lengths=[50, 50], tail=28, unusual=False)
@example(lengths=[1, 1, 2, 1], tail=1, unusual=False)
@example(lengths=[0], tail=3, unusual=False)
@example(lengths=[0], tail=0, unusual=False)
def test_packed_equals_separate(name, device, lengths, tail, unusual):
    layer = make_layer(name, device, **(unusual_options(name) if unusual else {}))
    bounds = [0, *accumulate(lengths)]
    x = noise(1, bounds[-1] + tail, HIDDEN, like=layer)
    x[:, bounds[-1] :] = NAN

    def separately(x):
        documents = [layer(x[:, start:end]) for start, end in pairwise(bounds)]
        return torch.cat([*documents, x.new_zeros(1, tail, HIDDEN)], dim=1)

    cu_seqlens = torch.tensor(bounds, device=device, dtype=torch.int32 if unusual else torch.int64)
    packed = outcome(layer, x, cu_seqlens=cu_seqlens)
    assert_same(packed, outcome(layer, x, separately))
    assert not packed["output"][:, bounds[-1] :].any()
    assert not packed["x"][:, bounds[-1] :].any()


@every_type
@pytest.mark.parametrize("bounds", [[0, 5, 9], [0, 70, 140]])
def test_no_gradient_crosses_a_boundary(name, bounds, device):
    layer = make_layer(name, device)
    x = noise(1, bounds[-1], HIDDEN, like=layer).requires_grad_()
    y = layer(x, cu_seqlens=torch.tensor(bounds, device=device))
    (gradient,) = torch.autograd.grad(y[:, bounds[1] :].sum(), x)
    assert not gradient[:, : bounds[1]].any()
    assert gradient[:, bounds[1] :].all()


masks = st.integers(0, 70).flatmap(
    lambda length: st.lists(
        st.lists(st.integers(0, 1), min_size=length, max_size=length), min_size=1, max_size=3
    )
)


@every_type
@given(
    rows=masks,
    filler=st.sampled_from([100.0, NAN]),
    dtype=st.sampled_from([torch.bool, torch.long, torch.float]),
)
@example(rows=[[0, 0, 0, 1, 1, 1]], filler=100.0, dtype=torch.long)
@example(rows=[[0, 0, 0, 1, 1, 1]], filler=NAN, dtype=torch.bool)
@example(rows=[[1, 0, 1, 1, 0, 1], [0] * 6, [1] * 6], filler=NAN, dtype=torch.float)
@example(rows=[[0, 0]], filler=NAN, dtype=torch.bool)
@example(rows=[[], []], filler=NAN, dtype=torch.bool)
def test_padding_anywhere_equals_the_unpadded_run(name, device, rows, filler, dtype):
    layer = make_layer(name, device)
    real = torch.tensor(rows, dtype=torch.bool, device=device)
    x = noise(*real.shape, HIDDEN, like=layer).masked_fill(~real[..., None], filler)

    def unpadded(x):
        y = torch.zeros_like(x)
        for row, keep in enumerate(real):
            y[row, keep] = layer(x[row, keep][None])[0]
        return y

    masked = outcome(layer, x, attention_mask=real.to(dtype))
    assert_same(masked, outcome(layer, x, unpadded))
    assert not masked["output"][~real].any()
    assert not masked["x"][~real].any()


@every_type
def test_a_batch_of_no_rows_gives_no_rows(name, device):
    layer = make_layer(name, device)
    x = noise(0, 5, HIDDEN, like=layer)
    assert outcome(layer, x)["output"].shape == x.shape
    assert layer(x, attention_mask=torch.ones(0, 5, device=device)).shape == x.shape


@every_type
def test_slices_and_broadcast_gradients_give_the_contiguous_result(name, device):
    layer = make_layer(name, device)
    wide = noise(1, 40, 3 * HIDDEN, like=layer).requires_grad_()
    bounds = torch.tensor([0, -1, 7, -1, 20], device=device)[::2]
    y = layer(wide[:, ::2, 1::3], cu_seqlens=bounds)
    y.sum().backward()
    x = wide[:, ::2, 1::3].detach().contiguous().requires_grad_()
    expected = layer(x, cu_seqlens=bounds.contiguous())
    expected.backward(torch.ones_like(expected))
    assert_same({"output": y, "x": wide.grad[:, ::2, 1::3]}, {"output": expected, "x": x.grad})
