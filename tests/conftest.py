"""One suite for both kinds of machine: the kernels run natively on a GPU, else in Triton's interpreter.

``--hypothesis-profile=long`` draws many more examples, and shrinks the ones that fail.
"""

import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.interpreter import check_numpy, speed_up

    speed_up()
if "PYTEST_XDIST_WORKER" in os.environ:
    # In subprocesses too: the number of threads sets the order of sums, and so the last bits.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

_seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("long", _seeded, max_examples=300)
settings.register_profile("default", _seeded, max_examples=20, phases=[Phase.explicit, Phase.generate])
settings.load_profile("default")


def pytest_configure(config):
    if not HAS_GPU and config.option.markexpr != "offline":
        check_numpy()


def pytest_collection_finish():
    # The interpreter makes millions of small objects, and each full collection would walk every import again.
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # Triton 3.9 would report what is frozen as leaked.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


def pytest_runtest_teardown():
    # Parallel workers share the GPU, so none may sit on memory that it has finished with.
    if HAS_GPU:
        torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture
def nan_buffers():
    """``torch.empty`` gives NaN, so that an element which no kernel writes cannot pass for 0."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
