"""The layers that the cache's tests drive."""

from seqmix.testing.driver import BUDGETS, Driver, assert_untouched
from tests.layers.support import known_options, make_kernel_layer, make_layer, unusual_options

__all__ = ["BUDGETS", "Driver", "assert_untouched"]


def torch_layer(name, unusual=True, **options):
    return make_layer(name, **(unusual_options(name) if unusual else {}) | known_options(name, options))


def kernel_layer(name, device, unusual=True, **options):
    """A layer on the kernels, with the unusual options that cost no compilation."""
    grouped = {"num_kv_heads": 1, "num_v_heads": 4, "window": 67, "allow_neg_eigval": True}
    options = known_options(name, (grouped if unusual else {}) | options)
    return make_kernel_layer(name, device, backend="triton", **options)


def size_of(cache):
    return sum(x.nbytes for x in cache.state_dict().values())
