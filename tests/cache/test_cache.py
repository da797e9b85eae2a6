"""The cache's size, and the errors that bad input gets. Its laws are in `seqmix.testing`."""

import copy
from unittest import mock

import pytest
import torch

import seqmix
from seqmix.layers import DeltaNet
from tests.cache.support import Driver, assert_untouched, size_of, torch_layer
from tests.layers.support import HIDDEN, every_type, make_layer, noise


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


def test_a_cached_call_never_writes_torchs_tf32_flag(device, request):
    """Other threads would see it, even if it were put back."""
    layer, matmul = seqmix.build("path_fox", HIDDEN, 2, device=device), torch.backends.cuda.matmul
    x, cache = noise(1, 201, HIDDEN, like=layer), layer.new_cache(1)
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    request.addfinalizer(lambda: setattr(matmul, "fp32_precision", before))
    with mock.patch.object(type(matmul), "__setattr__") as write:
        for part in x.split([100, 100, 1], 1):
            layer(part, cache=cache)
    write.assert_not_called()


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
