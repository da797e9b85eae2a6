"""The laws of a layer's cache. Each cached result is compared with a full pass over its row."""

import copy
import io

import torch

from seqmix.testing.driver import Driver, addresses_of, assert_untouched
from seqmix.testing.subject import Subject, case, refused, require, tokens


def cache_splits(subject: Subject) -> None:
    """Any split of a sequence into cached calls gives the full pass."""
    for backend in ("torch", "reference"):
        driver = Driver(subject.build(**subject.known(backend=backend)))
        with case(f"the {backend} backend"):
            for length in (1, 2, 61, 65, 1):
                driver.feed(length)


def cache_padding(subject: Subject) -> None:
    """Prompts may be padded on either side, or be all padding."""
    driver = Driver(subject.build(), 3)
    driver.feed(5, [[0, 0, 1, 1, 1], [1, 1, 0, 0, 0], [0] * 5])
    driver.feed(1)
    driver.feed(1)


def cache_select(subject: Subject) -> None:
    """Selected copies of a row go their own ways. With `max_length`, the cache's addresses never change."""
    driver = Driver(subject.build(), 3, max_length=80)
    driver.feed_counts(70, 3, 66)
    addresses = addresses_of(driver.cache)
    driver.select(torch.tensor([2, 0, 0]))
    driver.feed(1)
    driver.feed(2)
    driver.reset()
    driver.feed(80)
    require(addresses_of(driver.cache) == addresses, "the cache's tensors have moved")


def cache_rollback(subject: Subject) -> None:
    """A rollback forgets its tokens. One past `max_rollback` is refused, and changes nothing."""
    driver = Driver(subject.build(), max_rollback=4)
    driver.feed(8)
    driver.feed(4)
    driver.rollback(3)
    twin = driver.cache.clone()
    message = "n must be from 0 to 1 for row 0, got 2: the row holds 9 tokens, and can go back max_rollback=4"
    with refused(ValueError, message):
        driver.cache.rollback(torch.tensor(2))
    assert_untouched(driver.cache, twin)
    driver.feed(1)


def cache_reset(subject: Subject) -> None:
    """Even NaN leaves with a reset or a rollback, and never reaches another row."""
    driver = Driver(subject.build(), 2, max_rollback=3)
    driver.feed(70)
    driver.poison(0, 130)
    driver.reset([0])
    driver.feed(1)
    driver.poison(1, 3)
    driver.rollback([0, 3])
    driver.feed(1)
    driver.feed(70)


def cache_limit(subject: Subject) -> None:
    """`max_length` counts each row's slots, padding included. A call past it changes nothing."""
    driver = Driver(subject.build(), 2, max_length=8, max_rollback=1)
    driver.feed(8, [[0] * 7 + [1], [1] * 8])
    driver.reset([1])
    twin = driver.cache.clone()
    with refused(ValueError, "1 more tokens would pass the cache's max_length=8: a row has had 8"):
        driver.feed(1)
    assert_untouched(driver.cache, twin)
    driver.rollback([1, 0])
    driver.feed(1)
    driver.reset([0])
    driver.feed(7)


def cache_modes(subject: Subject) -> None:
    """A cache works under autocast and outlives inference mode. It refuses a new dtype and a backward."""
    layer = subject.build(dtype=torch.float32)
    x, cache = tokens(layer, 1, 72), layer.new_cache(1)
    with torch.autocast(x.device.type, torch.bfloat16):
        y, expected = torch.cat([layer(part, cache=cache) for part in x.split(70, 1)], 1), layer(x)
    torch.testing.assert_close(y, expected, rtol=0, atol=0.02 * max(1, expected.detach().std().item()))
    with refused(
        TypeError, "holds torch.bfloat16, from its first call, but this call computes in torch.float32"
    ):
        layer(x, cache=cache)

    layer = subject.build()
    y = layer(tokens(layer, 1, 3), cache=layer.new_cache(1))
    with refused(RuntimeError, "cannot backpropagate through a call with a cache"):
        y.mul_(2).sum().backward()

    with torch.inference_mode():
        driver = Driver(layer, 2)
        driver.feed(3)
        driver.feed(70)
        driver.select([1])
        driver.cache = copy.deepcopy(driver.cache)
    driver.feed(1)


def cache_saving(subject: Subject) -> None:
    """A cache's tensors have the row first. Through `state_dict` or `torch.save`, they continue its rows."""
    driver = Driver(subject.build(), 2, max_rollback=2)
    driver.feed_counts(70, 3)
    tensors = driver.cache.state_dict()
    require(all(x.shape[0] == 2 for x in tensors.values()), "a tensor of the cache has not the row first")
    driver.cache = driver.layer.new_cache(2, max_rollback=2)
    driver.cache.load_state_dict(tensors)
    driver.rollback(1)
    driver.feed(1)
    file = io.BytesIO()
    torch.save(driver.cache, file)
    driver.cache = torch.load(io.BytesIO(file.getvalue()))
    driver.feed(2)


def cache_no_host_reads(subject: Subject) -> None:
    """A cached call reads no value on the host, as a CUDA graph needs. So it runs on `meta`."""
    layer = subject.construct(device="meta")
    cache = layer.new_cache(2, max_rollback=2)
    for length in (70, 1):
        x = torch.empty(2, length, layer.hidden_size, device="meta")
        y = layer(x, attention_mask=x.new_empty(2, length), cache=cache)
        require(y.shape == x.shape, f"the output is {y.shape}, not {x.shape}")


def refuses_a_cache(subject: Subject) -> None:
    """With `cacheable=False`, a cached call raises `NotImplementedError` unless the cache may recompute."""
    layer = subject.build()
    cache = layer.new_cache(2)
    with refused(NotImplementedError, "cannot take a cache"):
        layer(tokens(layer, 2, 3), cache=cache)
    assert_untouched(cache, layer.new_cache(2))
    driver = Driver(layer, 2, max_rollback=1, recompute=True)
    driver.feed_counts(5, 2)
    driver.rollback(1)
    driver.feed(2)
