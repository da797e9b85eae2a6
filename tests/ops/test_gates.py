"""The delta layers' gates: their definition, and the kernels against float64."""

from functools import partial

import pytest
import torch

from seqmix.ops.gates.api import delta_gates
from seqmix.testing import accuracy
from tests.ops.cases import DEVICE, HALF, assert_identical

FLOAT = torch.float32

pytestmark = pytest.mark.usefixtures("nan_buffers")
each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


def make(batch, length, betas, heads, size, dtype=FLOAT, weights=FLOAT):
    """``x`` is a projection that holds b, a, and 16 other channels."""
    generator = torch.Generator(DEVICE).manual_seed(0)
    shapes = {"x": (batch, length, betas + heads * size + 16), "A_log": (heads,), "dt_bias": (heads * size,)}
    return {
        name: torch.randn(shape, generator=generator, device=DEVICE).to(dtype if name == "x" else weights)
        for name, shape in shapes.items()
    }


def gates(leaves, backend="triton", **options):
    x, decays = leaves["x"], leaves["dt_bias"].shape[0]
    b, a = x[..., 16:-decays], x[..., -decays:]
    beta, g = delta_gates(b, a, leaves["A_log"], leaves["dt_bias"], backend=backend, **options)
    return {"out": beta, "g": g}


def against_float64(inputs, backend="triton", **options):
    """The upstream gradients are positive, since one head's sum of mixed signs may cancel to almost 0."""
    run = partial(gates, backend=backend, **options)
    upstream = {name: dy.abs() for name, dy in accuracy.differentiate(run, inputs)[1].items()}
    results, _ = accuracy.differentiate(run, inputs, upstream)
    wide = {name: x.double() for name, x in inputs.items()}
    return results, accuracy.differentiate(lambda x: gates(x, "torch", **options), wide, upstream)[0]


def check(inputs, **options):
    results, exact = against_float64(inputs, **options)
    assert results["out"].dtype == results["g"].dtype == FLOAT
    for name, result in results.items():
        assert accuracy.relative_error(result, exact[name]) < max(torch.finfo(result.dtype).eps, 1e-5), name


def test_the_gates_are_their_definition():
    inputs = make(2, 3, 2, 2, 3, torch.float64, torch.float64)
    x, A_log, dt_bias = inputs.values()
    g = -A_log.exp().repeat_interleave(3) * (x[..., 18:] + dt_bias).exp().log1p()
    expected = {"out": 2 / (1 + (-x[..., 16:18]).exp()), "g": g}
    torch.testing.assert_close(gates(inputs, "torch", max_beta=2), expected)


@pytest.mark.parametrize(
    ("sizes", "dtypes"),
    [
        pytest.param((2, 70, 16, 16, 1), (HALF, FLOAT), id="a-decay-for-each-head"),
        pytest.param((3, 1, 16, 16, 1), (HALF, HALF), id="a-decode-step"),
        pytest.param((2, 5, 3, 3, 128), (HALF, HALF), id="a-decay-for-each-channel"),
        pytest.param((1, 9, 300, 3, 100), (FLOAT, FLOAT), id="both-for-each-channel"),
        pytest.param((1, 3, 1, 1, 1), (FLOAT, FLOAT), id="one-head"),
    ],
)
def test_gates(sizes, dtypes):
    check(make(*sizes, *dtypes), max_beta=2)


def test_a_program_takes_several_tiles_and_the_sums_several_steps(monkeypatch):
    configs = pytest.importorskip("seqmix.ops.kernels.configs")
    gpu = configs.gpu_of(DEVICE)._replace(multiprocessors=3)
    monkeypatch.setattr(configs, "gpu_of", lambda device: gpu)
    check(make(1, 70, 1, 1, 256))


def test_input_that_cannot_be_read_in_place():
    inputs = make(2, 5, 2, 2, 4)
    check(inputs | {"x": inputs["x"].transpose(0, 1).contiguous().transpose(0, 1)})


def test_both_tails_keep_their_digits():
    inputs = make(1, 161, 1, 1, 1) | {"dt_bias": torch.zeros(1, device=DEVICE)}
    inputs["x"][:] = torch.linspace(-80, 80, 161, device=DEVICE)[:, None]
    inputs["x"][0, -1, -1] = 1e30
    results, exact = against_float64(inputs)
    results["dx"], exact["dx"] = (each["dx"][..., -1] for each in (results, exact))
    torch.testing.assert_close(results, exact, rtol=2e-5, atol=0, check_dtype=False)


def test_repeats_and_replays_give_the_same_bits():
    inputs = make(2, 40, 4, 4, 16, HALF)
    first, *later = (accuracy.differentiate(gates, inputs)[0] for _ in range(3))
    for results in later:
        assert_identical(results, first)


@each_backend
@pytest.mark.parametrize("rows", [(0, 5), (2, 0)])
def test_no_tokens(rows, backend):
    results, _ = accuracy.differentiate(lambda x: gates(x, backend), make(*rows, 2, 2, 4))
    assert results["g"].shape == (*rows, 8) and not results["dA_log"].any()


def test_the_custom_op_passes_opcheck_and_compiles_to_one_graph():
    torch.compiler.reset()
    inputs = make(1, 3, 2, 2, 4)
    x, A_log, dt_bias = inputs.values()
    arguments = (*(y.clone().requires_grad_() for y in (x[..., :2], x[..., -8:], A_log, dt_bias)), 1.0)
    assert set(torch.library.opcheck(torch.ops.seqmix.delta_gates, arguments).values()) == {"SUCCESS"}
    compiled = torch.compile(gates, fullgraph=True, backend="aot_eager")
    assert_identical(*(accuracy.differentiate(run, inputs)[0] for run in (compiled, gates)))


@pytest.mark.parametrize("name", ["b", "A_log", "dt_bias"])
def test_a_wrong_shape_is_named(name):
    inputs = {"b": torch.zeros(2, 3, 4), "a": torch.zeros(2, 3, 4), "A_log": torch.zeros(4)}
    inputs["dt_bias"] = torch.zeros(4)
    with pytest.raises(ValueError, match=f"^{name} "):
        delta_gates(**inputs | {name: inputs[name][1:]})


@pytest.mark.gpu
def test_the_last_tokens_of_more_than_2_to_the_31_elements():
    tail = make(1, 40, 2032, 1, 16, HALF)
    x = tail["x"].new_zeros(1, 2**20 + 40, tail["x"].shape[2])
    x[:, -40:] = tail["x"]
    results = gates(tail | {"x": x})
    assert_identical({name: y[:, -40:] for name, y in results.items()}, gates(tail))
