"""Bad arguments get an error that names them, and each call reaches the right backend."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from seqmix import ops
from seqmix.ops import backends
from seqmix.ops.backends import resolve_backend
from seqmix.testing.accuracy import OPS, call, make_inputs
from tests.ops.cases import ATTENTION, DELTA, PATH, assert_identical

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def small_inputs(op, **options):
    return make_inputs(
        op, **{"length": 9, "heads": 2, "key_size": 4, "value_size": 6, "gated": True, **options}
    )


BAD_FOR_BOTH = [
    ({"q": [1.0]}, TypeError, "q must be a tensor, got list"),
    ({"q": torch.ones(9, 2, 4)}, ValueError, r"q must have shape \[B, T, HQ?, K\], got \[9, 2, 4\]"),
    ({"k": torch.ones(1, 9, 2, 5)}, ValueError, r"k must have shape \[B=1, T=9, .*K=4\], got \[1, 9, 2, 5\]"),
    ({"v": torch.ones(1, 8, 2, 6)}, ValueError, r"v must have shape .*T=9.*got \[1, 8, 2, 6\]"),
    ({"v": torch.ones(1, 9, 2, 0)}, ValueError, "v must have at least one head and one channel"),
    ({"beta": torch.ones(1, 9, 2, 1)}, ValueError, r"beta must have shape \[B=1, T=9, HV?=2\]"),
    ({"g": torch.ones(1, 2, 9)}, ValueError, r"g must have shape .*got \[1, 2, 9\]"),
    ({"k": torch.ones(1, 9, 2, 4).half()}, TypeError, "k must have the dtype of q, torch.float32, got .*16"),
    ({"beta": torch.ones(1, 9, 2).long()}, TypeError, "beta must have dtype .*float32.*got torch.int64"),
    ({"g": torch.ones(1, 9, 2, device="meta")}, ValueError, "g must be on the device of q, cpu, got meta"),
    ({"scale": torch.tensor(1.0)}, TypeError, "scale must be a number or None, got Tensor"),
    ({"scale": float("nan")}, ValueError, "scale must be finite, got nan"),
    ({"backend": "cuda"}, ValueError, "backend must be one of 'auto', 'triton', .*got 'cuda'"),
    ({"cu_seqlen": None}, TypeError, "unexpected keyword argument 'cu_seqlen'"),
    ({"cu_seqlens": [0, 9]}, TypeError, "cu_seqlens must be a tensor, got list"),
    ({"cu_seqlens": torch.tensor([0.0, 9.0])}, TypeError, "cu_seqlens must have dtype torch.int32 or .*64"),
    ({"cu_seqlens": torch.tensor([[0, 9]])}, ValueError, r"cu_seqlens must have shape .*got \[1, 2\]"),
    ({"cu_seqlens": torch.tensor([0])}, ValueError, "cu_seqlens must hold at least 2 boundaries, got 1"),
    ({"cu_seqlens": torch.tensor([1, 9])}, ValueError, "cu_seqlens must start at 0, got 1"),
    ({"cu_seqlens": torch.tensor([0, 6, 3, 9])}, ValueError, "cu_seqlens must be sorted, got 3 after 6"),
    ({"cu_seqlens": torch.tensor([0, 10])}, ValueError, "cu_seqlens must end .* the length, 9, got 10"),
]
BAD_FOR_PATH = [
    ({"w": torch.ones(1, 9, 1, 4)}, ValueError, r"w must have shape \[B=1, T=9, H=2, K=4\]"),
    (
        {"q": torch.ones(1, 9, 3, 4), "g": None},
        ValueError,
        "q must have a multiple of the 2 heads of k, got 3",
    ),
    ({"window": 0}, ValueError, "window must be at least 1 .*got 0"),
    ({"window": 2.5}, TypeError, "window must be an int or None, got 2.5"),
    ({"window": True}, TypeError, "window must be an int or None, got True"),
    ({"prune": "no"}, TypeError, "prune must be True or False, got 'no'"),
]
BAD_FOR_DELTA = [
    (
        {"v": torch.ones(1, 9, 3, 6), "beta": torch.ones(1, 9, 3), "g": None},
        ValueError,
        "v must have a multiple of the 2 heads of k, got 3",
    ),
    ({"initial_state": torch.ones(1, 2, 6, 4)}, ValueError, r"initial_state must have shape .*K=4, V=6\]"),
    (
        {"initial_state": torch.ones(1, 2, 4, 6), "cu_seqlens": torch.tensor([0, 4, 9])},
        ValueError,
        r"initial_state must have shape \[sequences=2, ",
    ),
    ({"normalize_qk": 1}, TypeError, "normalize_qk must be True or False, got 1"),
    ({"output_final_state": None}, TypeError, "output_final_state must be True or False, got None"),
]


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [(PATH, *row) for row in BAD_FOR_BOTH + BAD_FOR_PATH]
    + [(ATTENTION, *row) for row in BAD_FOR_BOTH + BAD_FOR_PATH if not row[0].keys() & {"w", "beta"}]
    + [(DELTA, *row) for row in BAD_FOR_BOTH + BAD_FOR_DELTA],
)
def test_bad_arguments(op, change, error, message):
    with pytest.raises(error, match=message):
        call(op, small_inputs(op), **change)


@pytest.mark.parametrize("op", OPS)
def test_packing_needs_one_row(op):
    with pytest.raises(ValueError, match=r"cu_seqlens needs a batch size of 1.*got 2"):
        call(op, small_inputs(op, batch=2), cu_seqlens=torch.tensor([0, 9]))


def test_beta_and_g_cannot_be_swapped_by_position():
    with pytest.raises(TypeError, match="positional"):
        ops.delta_rule(*small_inputs(DELTA).values())


def test_compiled_code_asserts_the_boundaries():
    torch.compiler.reset()
    inputs = small_inputs(PATH)
    compiled = torch.compile(
        lambda cuts: call(PATH, inputs, cu_seqlens=cuts), fullgraph=True, backend="eager"
    )
    compiled(torch.tensor([0, 4, 4, 9]))
    for cuts in ([1, 4, 4, 9], [-1, 4, 4, 9], [0, 5, 4, 9], [0, -1, 4, 9], [0, 4, 4, 10]):
        with pytest.raises(RuntimeError, match="cu_seqlens must start at 0, be sorted"):
            compiled(torch.tensor(cuts))


@pytest.mark.parametrize("op", OPS)
def test_auto_on_a_cpu_is_the_torch_backend(op):
    inputs = small_inputs(op)
    with warnings.catch_warnings(action="error"):
        assert_identical(call(op, inputs), call(op, inputs, backend="torch"))


@pytest.fixture
def card(monkeypatch):
    """A stand-in for the GPU, on a system with triton that has not warned yet."""
    properties = SimpleNamespace(major=8, minor=0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(backends, "_HAS_TRITON", True)
    monkeypatch.setattr(backends, "_warned", set())
    return properties


@pytest.mark.parametrize(("op", "head_size"), [(PATH, 128), (DELTA, 256), (ATTENTION, 256)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_auto_on_a_gpu_takes_the_kernels(card, op, head_size, dtype):
    assert resolve_backend("auto", op, CUDA, dtype, head_size) == "triton"


@pytest.mark.parametrize(
    ("op", "dtype", "head_size", "major", "has_triton", "reason"),
    [
        (PATH, torch.float64, 64, 8, True, "got torch.float64"),
        (PATH, torch.bfloat16, 257, 8, True, "up to 256, got 257"),
        (DELTA, torch.bfloat16, 257, 8, True, "up to 256, got 257"),
        (DELTA, torch.float16, 64, 7, True, "8.0 or later, got 7.0"),
        (DELTA, torch.float16, 64, 8, False, "triton is not installed"),
    ],
)
def test_without_kernels_auto_warns_once_and_triton_raises(
    card, monkeypatch, op, dtype, head_size, major, has_triton, reason
):
    card.major = major
    monkeypatch.setattr(backends, "_HAS_TRITON", has_triton)
    with pytest.warns(UserWarning, match=reason) as caught:
        assert [resolve_backend("auto", op, CUDA, dtype, head_size) for _ in range(2)] == ["torch"] * 2
    assert len(caught) == 1
    with pytest.raises(ValueError, match=reason):
        resolve_backend("triton", op, CUDA, dtype, head_size)


def test_kernels_on_a_cpu_need_the_interpreter(card, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1, got cpu"):
        call(PATH, small_inputs(PATH), backend="triton")
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert resolve_backend("triton", PATH, CPU, torch.float32, 64) == "triton"
