"""The decode kernels, natively or in the interpreter, and what only a real card can show of them."""

from unittest import mock

import pytest
import torch

from benchmarks.decode.accuracy import drift
from benchmarks.decode.driving import CachedOp
from seqmix.models.generation import GraphedStep
from seqmix.ops.attn.kernels.decode.passes import TritonDecoder
from seqmix.testing import accuracy
from tests.cache.support import BUDGETS, Driver, kernel_layer
from tests.layers.support import CORE, HIDDEN, every_type, noise, types_like

HALF = torch.bfloat16 if torch.cuda.is_available() else torch.float16


def skip_ahead(driver, *counts):
    """Feed on the torch backend, which shares the cache and is far quicker than the interpreter."""
    driver.layer.backend = "torch"
    driver.feed_counts(*counts)
    driver.layer.backend = "triton"


@types_like(*CORE, slow=["mamba2"])
def test_steps_across_a_fold(name, device):
    driver = Driver(kernel_layer(name, device, unusual=False, num_heads=1), 2, max_length=400)
    driver.feed_counts(2, 1)
    skip_ahead(driver, 188, 0)
    driver.feed_counts(2, 0)
    driver.feed(1)


@pytest.mark.parametrize(("tokens", "max_rollback"), [(1, 0), (2, 3)])
def test_unmasked_steps_launch_a_fold_only_when_one_is_due(tokens, max_rollback, device):
    layer = kernel_layer("path_fox", device, unusual=False, num_heads=1)
    driver, length = Driver(layer, max_rollback=max_rollback), 128 + max_rollback - 3 * tokens
    layer.backend = "torch"
    driver.feed(length + max_rollback)
    driver.rollback(max_rollback)
    layer.backend = "triton"
    with mock.patch.object(TritonDecoder, "carry", autospec=True, side_effect=TritonDecoder.carry) as carry:
        # The first step launches everything.
        for folds in (1, 1, 2, 2):
            driver.feed(tokens)
            assert carry.call_count == folds
        driver.feed(tokens, [[1] * tokens])
        driver.feed(tokens)
        assert carry.call_count == 4


@types_like(*CORE)
def test_drafts_with_grouped_heads_and_a_window_that_has_gone_round(name, device):
    driver = Driver(kernel_layer(name, device, window=9), max_rollback=2)
    skip_ahead(driver, 256)
    driver.poison(0, 1)
    driver.rollback(1)
    driver.feed(3)
    driver.rollback(2)
    driver.feed(2)
    driver.reset()
    driver.feed(1)


@pytest.mark.parametrize("name", ["path_fox", "gated_deltanet", "fox", "tape"])
def test_chunked_prefill(name, device):
    driver = Driver(kernel_layer(name, device, window=None, num_heads=1, num_v_heads=1), max_rollback=2)
    skip_ahead(driver, 70)
    driver.feed(60)
    driver.rollback(1)
    driver.feed(1)


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("path_attention", (33, 17)),
        ("path_attention", (170, 256)),
        ("delta_rule", (17, 33)),
        ("attention", (33, 170)),
    ],
)
def test_16_bit_steps_at_odd_sizes_and_extreme_values(op, sizes, device):
    options = {"key_size": sizes[0], "value_size": sizes[1], "dtype": HALF, "device": device}
    x = accuracy.make_inputs(op, "reflect", length=194, gated=True, rates=(0.01, 0.01), **options)
    x["g"][:, 5], x["g"][:, 9] = -float("inf"), -1e4
    large = 2.0**40 if torch.bfloat16 == HALF else 2.0**10
    if op != "delta_rule":
        x["q"], x["k"] = x["q"] / large, x["k"] * large
    x["v"] = x["v"] * large / 16
    cached = CachedOp(op, 1)
    cached({name: tensor[:, :191] for name, tensor in x.items()}, backend="torch")
    out = [
        cached({name: tensor[:, t : t + 1] for name, tensor in x.items()}, backend="triton")
        for t in (191, 192, 193)
    ]
    exact = accuracy.call(op, {name: tensor.double() for name, tensor in x.items()}, backend="reference")[
        "out"
    ]
    assert accuracy.relative_error(torch.cat(out, 1), exact[:, 191:]) < (
        5e-3 if torch.bfloat16 == HALF else 1e-3
    )


@pytest.mark.parametrize("family", ["reflect", "vocab"])
def test_keys_folded_64_times_stay_within_budget(family):
    x = accuracy.make_inputs("path_attention", family, length=4096, key_size=128, dtype=torch.bfloat16)
    cached = CachedOp("path_attention", 1)
    for start in range(0, 4096, 64):
        out = cached({name: tensor[:, start : start + 64] for name, tensor in x.items()})
    exact = accuracy.call("path_attention", {name: tensor.double() for name, tensor in x.items()})["out"]
    assert accuracy.relative_error(out, exact[:, -64:]) < accuracy.budget(
        "path_attention", "out", family, out.dtype
    )


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["path_attention", "delta_rule"])
@pytest.mark.parametrize("family", ["reflect", "vocab"])
def test_4096_steps_err_at_most_twice_as_much_as_a_prefill(op, family):
    errors = drift(op, family, 4096, 128, torch.device("cuda"))
    assert errors["steps"] <= 2 * errors["prefill"]


@pytest.mark.gpu
@every_type
def test_bfloat16(name):
    driver = Driver(kernel_layer(name, "cuda", window=None, dtype=torch.bfloat16), 2, max_rollback=3)
    driver.feed_counts(300, 60)
    driver.feed(150)
    for _ in range(6):
        driver.feed(16)
        driver.rollback([3, 1])
        driver.feed(1)


@pytest.mark.gpu
@every_type
@torch.no_grad()
def test_no_host_sync(name):
    layer = kernel_layer(name, "cuda")
    x, mask = noise(2, 141, HIDDEN, like=layer), noise(2, 141, like=layer) > -1
    expected = layer(x, attention_mask=mask)
    caches = [layer.new_cache(2, max_rollback=2) for _ in range(2)]
    parts = list(zip(x.split(70, 1), mask.split(70, 1), strict=True))
    try:
        for cache, mode in zip(caches, ("default", "error"), strict=True):
            torch.cuda.set_sync_debug_mode(mode)
            y = [layer(part, attention_mask=real, cache=cache) for part, real in parts]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert accuracy.relative_error(torch.cat(y, 1), expected) < BUDGETS[x.dtype]


@pytest.mark.gpu
@every_type
def test_a_graph_follows_folds_selects_resets_and_rollbacks(name):
    layer = kernel_layer(name, "cuda")
    driver = Driver(layer, 2, max_length=200, max_rollback=2)
    driver.feed_counts(60, 5)
    step = GraphedStep(lambda x: type(layer).forward(layer, x, cache=driver.cache))
    layer.forward = lambda x, **_: step(x)
    for change in (
        lambda: driver.select([1, 0]),
        lambda: driver.rollback([2, 1]),
        lambda: driver.reset([0]),
        list,
    ):
        for _ in range(20):
            driver.feed(1)
        change()

    # Replays beyond max_length give no meaningful result, but harm nothing.
    for _ in range(300):
        step(torch.ones(2, 1, HIDDEN, device="cuda"))
    driver.reset()
    driver.feed(1)


@pytest.mark.gpu
def test_folds_happen_in_a_graph_of_an_unmasked_cache_and_in_eager_steps_after_it():
    layer = kernel_layer("path", "cuda")
    driver = Driver(layer, max_length=200)
    driver.feed(50)
    driver.feed(1)
    step = GraphedStep(lambda x: type(layer).forward(layer, x, cache=driver.cache))
    layer.forward = lambda x, **_: step(x)
    for _ in range(70):
        driver.feed(1)
    del layer.forward
    for _ in range(10):
        driver.feed(1)


@pytest.mark.gpu
@pytest.mark.parametrize(("max_length", "calls"), [(None, 1), (8, 0)])
def test_a_cache_that_would_allocate_refuses_to_be_captured(max_length, calls):
    layer = kernel_layer("deltanet", "cuda", unusual=False)
    x, cache = noise(1, 1, HIDDEN, like=layer), layer.new_cache(1, max_length)
    for _ in range(calls):
        layer(x, cache=cache)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="a CUDA graph needs"):
        layer(x + 1, cache=cache)
