"""Every shipped launch config compiles for each supported GPU, and fits it, with the installed Triton.

One process compiles for all the selected tests, on all cores. The whole file takes about twenty minutes on
two, so CI shares it out among Triton's versions with ``-k``.
"""

from itertools import product

import pytest

from tests.kernels.calls import PRECISIONS
from tests.kernels.compiler import GPUS
from tests.kernels.process import json_lines

pytestmark = [pytest.mark.offline, pytest.mark.xdist_group("offline")]

TENSOR_MEMORY = 512  # columns, on the GPUs that have it


def each_sweep(kind, capabilities=GPUS, precisions=("bfloat16",), options=("full",)):
    names = ["-".join(map(str, (kind, *choice))) for choice in product(capabilities, precisions, options)]
    return [pytest.param(name, id=name) for name in names]


@pytest.fixture(scope="module")
def compiled(request):
    names = [item.callspec.params["sweep"] for item in request.session.items if item.path == request.path]
    return json_lines("tests.kernels.sweep", *names)


@pytest.fixture
def kernels(compiled, sweep):
    return [kernel for kernel in compiled if kernel["sweep"] == sweep]


def assert_fit(kernels, sweep):
    gpu = GPUS[int(sweep.split("-")[1])]
    assert [kernel for kernel in kernels if kernel["shared"] > gpu.shared_memory] == []
    assert [kernel for kernel in kernels if kernel["tensor_memory"] > TENSOR_MEMORY] == []


@pytest.mark.parametrize(
    "sweep", each_sweep("memory", precisions=PRECISIONS, options=("full", "bare")) + each_sweep("binaries")
)
def test_each_config_fits_its_gpu(kernels, sweep):
    last_kernels = {
        "path_bwd_chunk",
        "attn_bwd_chunk",
        "delta_scan_chain",
        "delta_bwd_chunk",
        "linear_bwd_chunk",
        "conv_bwd_sums",
        "gates_bwd_sums",
    }
    if sweep.startswith(("memory-90-bfloat16", "binaries-90")):
        last_kernels.add("delta_bwd_gates")
    assert last_kernels <= {kernel["kernel"] for kernel in kernels}
    assert_fit(kernels, sweep)


@pytest.mark.parametrize("sweep", each_sweep("memory", [90], options=("full", "bare")))
def test_two_segments_fit_on_a_multiprocessor(kernels, sweep):
    """Each program also takes 1 KiB of the 228 for itself."""
    sizes = [kernel["shared"] for kernel in kernels if kernel["kernel"] == "delta_bwd_segment"]
    assert sizes
    assert max(sizes) <= 113 * 1024


@pytest.mark.parametrize("sweep", each_sweep("decode") + each_sweep("decode", [89], ["float32"]))
def test_no_step_spills(kernels, sweep):
    assert len({kernel["kernel"] for kernel in kernels}) == 10
    assert_fit(kernels, sweep)
    # Folds are rare; every other kernel runs in full at each step. The 32 bytes of `rope_rotate` are no
    # spill, but the sine's workspace for huge angles, which it never meets.
    kernels = [kernel for kernel in kernels if (kernel["kernel"], kernel["spilled"]) != ("rope_rotate", 32)]
    assert not [kernel for kernel in kernels if kernel["spilled"] and kernel["kernel"] != "path_decode_carry"]
