"""The cache's contract, case by case, and the errors that bad input gets."""

import copy

import pytest
import torch

import seqmix
from seqmix.layers import DeltaNet
from tests.cache.support import Driver, assert_untouched, size_of, tensors_of, torch_layer
from tests.layers.support import HIDDEN, every_type, make_layer, noise, unusual_options


@every_type
@pytest.mark.parametrize("backend", ["torch", "reference"])
def test_any_split_gives_the_full_pass(name, backend):
    driver = Driver(torch_layer(name, backend=backend))
    for tokens in (1, 2, 61, 65, 1):
        driver.feed(tokens)


@every_type
def test_prompts_may_be_padded_on_either_side(name):
    driver = Driver(torch_layer(name), 3)
    driver.feed(5, [[0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [0] * 5])
    driver.feed(1)
    driver.feed(1)


@every_type
def test_rollbacks_share_one_allowance(name):
    driver = Driver(torch_layer(name), max_rollback=4)
    driver.feed(8)
    driver.feed(4)
    driver.rollback(3)
    twin = driver.cache.clone()
    with pytest.raises(ValueError, match=r"n must be from 0 to 1 for row 0, got 2: .*max_rollback=4"):
        driver.cache.rollback(torch.tensor(2))
    assert_untouched(driver.cache, twin)
    driver.feed(1)


@every_type
def test_selected_copies_go_their_own_ways_at_the_same_addresses(name):
    driver = Driver(torch_layer(name), 3, max_length=80)
    driver.feed_counts(70, 3, 66)
    addresses = [x.data_ptr() for x in tensors_of(driver.cache)]
    driver.select(torch.tensor([2, 0, 0]))
    driver.feed(1)
    driver.feed(2)
    driver.reset()
    driver.feed(80)
    assert [x.data_ptr() for x in tensors_of(driver.cache)] == addresses


@every_type
def test_nan_leaves_with_a_reset_or_a_rollback(name):
    driver = Driver(torch_layer(name), 2, max_rollback=3)
    driver.feed(70)
    driver.poison(0, 130)
    driver.reset([0])
    driver.feed(1)
    driver.poison(1, 3)
    driver.rollback([0, 3])
    driver.feed(1)
    driver.feed(70)


@every_type
def test_a_window_bounds_the_memory(name):
    driver = Driver(torch_layer(name, window=4))
    for tokens in (3, 3, 6, 0, 1, 150):
        driver.feed(tokens)
    size = size_of(driver.cache)
    for tokens in (300, 1, 64):
        driver.feed(tokens)
    assert size_of(driver.cache) == size


def test_room_doubles():
    layer, sizes = make_layer("path"), set()
    cache = layer.new_cache(1)
    for _ in range(32):
        layer(noise(1, 64, HIDDEN, like=layer), cache=cache)
        sizes.add(size_of(cache))
    assert len(sizes) == 6


def test_a_path_cache_is_little_more_than_keys_and_values():
    layer = seqmix.build("path_fox", 128, 1, dtype=torch.bfloat16)
    cache = layer.new_cache(1, max_length=4096)
    layer(torch.zeros(1, 1, 128, dtype=torch.bfloat16), cache=cache)
    assert 1 < size_of(cache) / (2 * 4096 * 128 * 2) < 1.06


@every_type
def test_max_length_counts_each_rows_slots(name):
    driver = Driver(torch_layer(name), 2, max_length=8, max_rollback=1)
    driver.feed(8, [[0] * 7 + [1], [1] * 8])
    driver.reset([1])
    twin = driver.cache.clone()
    with pytest.raises(
        ValueError, match="1 more tokens would pass the cache's max_length=8: a row has had 8"
    ):
        driver.feed(1)
    assert_untouched(driver.cache, twin)
    driver.rollback([1, 0])
    driver.feed(1)
    driver.reset([0])
    driver.feed(7)


@every_type
def test_a_cached_call_reads_no_values(name):
    """A meta tensor has no values, so any read on the host would raise."""
    layer = seqmix.build(name, HIDDEN, 2, device="meta", **unusual_options(name))
    cache = layer.new_cache(2, max_rollback=2)
    for tokens in (70, 1):
        x, mask = torch.empty(2, tokens, HIDDEN, device="meta"), torch.empty(2, tokens, device="meta")
        assert layer(x, attention_mask=mask, cache=cache).shape == x.shape


@every_type
def test_the_first_call_fixes_the_dtype(name):
    layer = make_layer(name, dtype=torch.float32)
    x, cache = noise(1, 72, HIDDEN, like=layer), layer.new_cache(1)
    with torch.autocast("cpu", torch.bfloat16):
        y, expected = torch.cat([layer(part, cache=cache) for part in x.split(70, 1)], 1), layer(x)
    torch.testing.assert_close(y, expected, rtol=0, atol=0.02)
    with pytest.raises(TypeError, match=r"cache holds torch\.bfloat16.* computes in torch\.float32"):
        layer(x, cache=cache)


@every_type
def test_backward_through_a_cached_call_raises(name):
    layer = make_layer(name)
    y = layer(noise(1, 3, HIDDEN, like=layer), cache=layer.new_cache(1))
    with pytest.raises(RuntimeError, match="cannot backpropagate through a call with a cache"):
        y.mul_(2).sum().backward()


@every_type
def test_a_cache_outlives_inference_mode(name):
    layer = torch_layer(name)
    with torch.inference_mode():
        driver = Driver(layer, 2)
        driver.feed(3)
        driver.feed(70)
        driver.select([1])
        driver.cache = copy.deepcopy(driver.cache)
    driver.feed(1)


def test_a_compiled_layer_takes_a_cache():
    torch.compiler.reset()
    layer = make_layer("path_fox")
    x, cache, compiled = (
        noise(1, 70, HIDDEN, like=layer),
        layer.new_cache(1),
        torch.compile(layer, backend="eager"),
    )
    y = torch.cat([compiled(part, cache=cache) for part in x.split([68, 1, 1], 1)], 1)
    torch.testing.assert_close(y, layer(x))


X = torch.zeros(2, 1, HIDDEN, dtype=torch.float64)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda layer, cache: layer.new_cache(0), "batch_size must be a positive integer, got 0"),
        (lambda layer, cache: layer.new_cache(1, 2.0), "max_length must be a positive integer, got 2.0"),
        (lambda layer, cache: layer.new_cache(1, None, -1), "max_rollback must be an integer, 0 or more"),
        (lambda layer, cache: layer(X[:1], cache=cache), "must have the cache's 2 rows, got 1"),
        (lambda layer, cache: layer(X[..., 1:], cache=cache), "x must have shape"),
        (
            lambda layer, cache: layer(X, attention_mask=X[..., 0] + 2, cache=cache),
            "attention_mask must hold",
        ),
        (lambda layer, cache: layer(X[:1], cu_seqlens=torch.arange(2), cache=cache), "cu_seqlens or cache"),
        (lambda layer, cache: copy.deepcopy(layer)(X, cache=cache), "got that of another module"),
        (lambda layer, cache: layer.to("meta")(X.to("meta"), cache=cache), "cache's device, cpu, got meta"),
        (lambda layer, cache: cache.select([]), "rows must name at least one row"),
        (lambda layer, cache: cache.select([0, 2]), "rows must be from 0 to 1, got 2"),
        (lambda layer, cache: cache.select(torch.tensor([True, False])), "rows must hold integers"),
        (lambda layer, cache: cache.reset([0, -1]), "rows must be from 0 to 1, got -1"),
        (lambda layer, cache: cache.reset(0), "rows must hold integers, in a sequence"),
        (lambda layer, cache: cache.rollback([1]), "one count for each of the 2 rows, got 1"),
        (lambda layer, cache: cache.rollback([1, -1]), "n must be from 0 to 2 for row 1, got -1"),
        (lambda layer, cache: cache.rollback(1.0), "n must hold integers"),
    ],
)
def test_misuse_is_explained_and_changes_nothing(misuse, message):
    driver = Driver(make_layer("gated_deltanet"), 2, max_rollback=2)
    driver.feed(5)
    twin = driver.cache.clone()
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        misuse(driver.layer, driver.cache)
    assert_untouched(driver.cache, twin)


@pytest.mark.parametrize("own_mix", [lambda v, context: v.cumsum(1), lambda v, context: context.cu_seqlens])
def test_a_layer_that_mixes_by_itself_refuses_a_cache(own_mix):
    class Own(DeltaNet):
        def mix(self, heads, context):
            return own_mix(heads["v"], context)

    layer = Own(HIDDEN, 2, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="Own cannot take a cache"):
        layer(X, cache=layer.new_cache(2))


def test_a_call_that_stops_halfway_is_not_built_upon():
    def interrupt(*_):
        raise KeyboardInterrupt

    driver = Driver(make_layer("deltanet"))
    for _ in range(2):  # A first call that fails leaves an empty cache, which needs no reset.
        with driver.layer.o_proj.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            driver.feed(3)
        if not driver.cache.lengths.any():
            driver.feed(2)
    with pytest.raises(RuntimeError, match=r"half updated .* reset\(\) it"):
        driver.feed(1)
    driver.reset()
    driver.feed(1)


def test_a_shallow_copy_is_independent_too():
    driver = Driver(torch_layer("path"))
    driver.feed(3)
    twin, shallow = driver.cache.clone(), copy.copy(driver.cache)
    driver.feed(2)
    assert_untouched(shallow, twin)
