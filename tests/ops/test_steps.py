"""The layers' convolution and norm: their definitions, and the kernels against float64."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from seqmix.ops.conv.api import short_convolution, short_convolutions
from seqmix.ops.norm.api import rms_norm
from seqmix.testing import accuracy
from tests.ops.cases import BOTH, DEVICE, HALF, assert_identical, assert_zero, boundaries, tokens

# The rotation, which has no weight, is in test_positions.py.
LAYER_OPS = CONVOLUTION, NORM = "short_convolution", "rms_norm"
FLOAT = torch.float32

pytestmark = [pytest.mark.usefixtures("nan_buffers"), pytest.mark.xdist_group("steps")]
each_backend = pytest.mark.parametrize("backend", ["torch", "triton"])


def make(step, shape, dtype=FLOAT, **options):
    return accuracy.make_layer_op_inputs(step, shape, dtype=dtype, device=DEVICE, **options)


def run(step, inputs, upstream=None, backend="triton", **options):
    return accuracy.differentiate(
        lambda leaves: accuracy.call(step, leaves, backend=backend, **options), inputs, upstream
    )


def check(step, inputs, backend="triton", **options):
    errors = accuracy.measure(step, inputs, backend=backend, **options)
    assert not accuracy.over_budget(errors, step, "random", inputs["x"].dtype)


@pytest.mark.parametrize("unit_length", BOTH)
def test_the_convolution_is_its_definition(unit_length):
    x, weight = make(CONVOLUTION, (1, 14, 2, 3), torch.float64).values()
    cuts = (0, 0, 5, 6, 6, 12)
    expected = torch.zeros_like(x)
    for start, end in pairwise(cuts):
        for t in range(start, end):
            z = sum(weight[:, 0, -1 - j].view(2, 3) * x[0, t - j] for j in range(min(4, t - start + 1)))
            y = z * z.sigmoid()
            expected[0, t] = y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() if unit_length else y
    out = short_convolution(x, weight, cu_seqlens=boundaries(*cuts), unit_length=unit_length, backend="torch")
    torch.testing.assert_close(out, expected)


def test_the_norm_is_its_definition():
    x, weight, gate = make(NORM, (2, 3, 2, 5), torch.float64, gated=True).values()
    expected = x / (x.square().mean(-1, keepdim=True) + 0.1).sqrt() * weight * F.silu(gate)
    torch.testing.assert_close(rms_norm(x, weight, gate=gate, eps=0.1, backend="torch"), expected)


@pytest.mark.parametrize(
    ("shape", "width", "unit_length", "dtype", "cuts"),
    [
        pytest.param((2, 65, 1, 16), 4, False, HALF, None, id="rows-of-two-spans"),
        pytest.param((1, 70, 1, 16), 4, False, HALF, (0, 1, 1, 33, 36, 37, 66), id="cuts-around-a-span"),
        pytest.param((1, 66, 1, 64), 3, True, HALF, (0, 33, 66), id="a-cut-between-spans"),
        pytest.param((1, 6, 5, 33), 3, True, FLOAT, None, id="odd-heads-in-three-tiles"),
        pytest.param((1, 3, 2, 300), 2, True, FLOAT, None, id="heads-wider-than-a-tile"),
        pytest.param((1, 2, 7, 43), 5, False, FLOAT, None, id="odd-channels-and-few-tokens"),
        pytest.param((1, 5, 1, 16), 1, False, FLOAT, (0, 2, 4), id="one-tap"),
        pytest.param((1, 20, 1, 16), 9, False, FLOAT, None, id="too-many-taps-to-fuse"),
    ],
)
def test_convolution(shape, width, unit_length, dtype, cuts):
    inputs = make(CONVOLUTION, shape, dtype, width=width)
    check(CONVOLUTION, inputs, unit_length=unit_length, cu_seqlens=cuts and boundaries(*cuts))


def test_norm_with_a_sigmoid_gate():
    check(NORM, make(NORM, (1, 5, 2, 16), gated=True), sigmoid=True)


def test_a_zero_centered_norm_adds_one_to_its_weight():
    inputs = make(NORM, (1, 5, 2, 33), gated=True)
    expected, _ = run(NORM, inputs | {"weight": 1 + inputs["weight"]}, backend="torch")
    for backend in ("torch", "triton"):
        torch.testing.assert_close(run(NORM, inputs, backend=backend, zero_centered=True)[0], expected)


def test_convolution_with_a_bias():
    inputs = make(CONVOLUTION, (1, 66, 1, 16)) | {"bias": torch.linspace(-1, 1, 16, device=DEVICE)}
    options = {"cu_seqlens": boundaries(0, 5, 60)}
    actual, expected = (run(CONVOLUTION, inputs, backend=name, **options) for name in ("triton", "torch"))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("shape", "heads", "widths", "biases", "unit_length", "cuts", "launches"),
    [
        pytest.param((2, 9, 16), (1, 17, 2), (4, 4, 4), (), False, None, 1, id="q-k-v"),
        pytest.param((1, 66, 16), (1, 2), (3, 3), (0, 1), False, (0, 5, 60), 1, id="biases-and-documents"),
        pytest.param((1, 4, 33), (3, 1, 2), (2, 2, 2), (), True, None, 1, id="odd-heads-of-unit-length"),
        pytest.param((1, 4, 1), (1, 3, 1, 1), (2, 2, 2, 2), (), False, None, 2, id="four"),
        pytest.param((1, 4, 16), (1, 1, 1), (2, 3, 3), (2,), False, None, 3, id="unlike"),
    ],
)
def test_convolutions_of_slices_share_a_launch(shape, heads, widths, biases, unit_length, cuts, launches):
    *rows, size = shape
    generator, sizes = torch.Generator(DEVICE).manual_seed(0), [count * size for count in heads]
    shapes = {"x": (*rows, sum(sizes) + 16)} | {f"bias{i}": (sizes[i],) for i in biases}
    shapes |= {f"weight{i}": (sizes[i], 1, width) for i, width in enumerate(widths)}
    inputs = {name: torch.randn(each, generator=generator, device=DEVICE) for name, each in shapes.items()}
    options, nodes = {"unit_length": unit_length, "cu_seqlens": cuts and boundaries(*cuts)}, set()

    def convolve(leaves, backend):
        xs = [x.unflatten(2, (-1, size)) for x in leaves["x"][..., 16:].split(sizes, 2)]
        operands = [(x, leaves[f"weight{i}"], leaves.get(f"bias{i}")) for i, x in enumerate(xs)]
        ys = short_convolutions(operands, backend=backend, **options)
        assert all(y.is_contiguous() for y in ys)
        nodes.update(y.grad_fn for y in ys)
        return {"out": torch.cat(ys, 2)}

    results, upstream = accuracy.differentiate(lambda leaves: convolve(leaves, "triton"), inputs)
    assert len(nodes) == launches
    wide = {name: x.double() for name, x in inputs.items()}
    exact, _ = accuracy.differentiate(lambda leaves: convolve(leaves, "torch"), wide, upstream)
    measured = {name: accuracy.relative_error(results[name], exact[name]) for name in exact}
    assert not accuracy.over_budget(measured, CONVOLUTION, "random", FLOAT)
    for _ in range(2 if launches == 1 and cuts is None else 0):  # recorded, then replayed
        assert_identical(accuracy.differentiate(lambda x: convolve(x, "triton"), inputs)[0], results)


@pytest.mark.parametrize(
    ("shape", "dtype", "gated"),
    [((2, 13, 3, 64), HALF, True), ((2, 13, 3, 33), FLOAT, False), ((1, 3, 1, 2500), FLOAT, True)],
)
def test_norm(shape, dtype, gated):
    check(NORM, make(NORM, shape, dtype, gated=gated), eps=0.1)


def test_a_program_of_the_norm_takes_several_tiles(monkeypatch):
    configs = pytest.importorskip("seqmix.ops.kernels.configs")
    gpu = configs.gpu_of(DEVICE)._replace(multiprocessors=1)
    monkeypatch.setattr(configs, "gpu_of", lambda device: gpu)
    check(NORM, make(NORM, (2, 101, 3, 64), HALF, gated=True))


@each_backend
@pytest.mark.parametrize("unit_length", BOTH)
def test_nan_stays_in_its_document_and_padding_is_ignored(backend, unit_length):
    inputs = make(CONVOLUTION, (1, 13, 1, 64), HALF, width=3 if unit_length else 4)
    options = {"backend": backend, "unit_length": unit_length, "cu_seqlens": boundaries(0, 4, 7, 11)}
    clean, upstream = run(CONVOLUTION, inputs, **options)

    def spoil(start, end):
        inputs["x"][:, start:end] = upstream["out"][:, start:end] = torch.nan
        return run(CONVOLUTION, inputs, upstream, **options)[0]

    assert_identical(spoil(11, 13), clean)
    spoilt = spoil(4, 7)
    del spoilt["dweight"], clean["dweight"]
    assert_identical(tokens(spoilt, 0, 4), tokens(clean, 0, 4))
    assert_identical(tokens(spoilt, 7), tokens(clean, 7))
    assert_zero(tokens(spoilt, 11))


@each_backend
@pytest.mark.parametrize("step", LAYER_OPS)
def test_views_a_float32_weight_and_saturated_gates(step, backend):
    inputs = make(step, (2, 4, 2, 64), HALF, gated=step == NORM)
    inputs["gate" if step == NORM else "x"][0] *= 100
    inputs = {name: x.transpose(0, -1).contiguous().transpose(0, -1) for name, x in inputs.items()}
    inputs["weight"] = inputs["weight"].float()
    ones = {"out": inputs["x"].new_ones(()).expand_as(inputs["x"])}
    results, _ = run(step, inputs, ones, backend)
    assert [results[name].dtype for name in ("out", "dx", "dweight")] == [HALF, HALF, FLOAT]
    errors = accuracy.errors(results, accuracy.exact_results(step, inputs, ones), ones)
    assert not accuracy.over_budget(errors, step, "random", HALF)


@pytest.mark.parametrize("step", LAYER_OPS)
@pytest.mark.parametrize("shape", [(0, 5, 2, 8), (2, 0, 2, 8)])
def test_no_tokens(step, shape):
    results, _ = run(step, make(step, shape))
    assert results["out"].shape == shape
    assert_zero(results)


@pytest.mark.parametrize("step", LAYER_OPS)
def test_custom_ops_pass_opcheck_and_compile_to_one_graph(step):
    torch.compiler.reset()
    inputs = make(step, (1, 3, 1, 64), HALF, width=3, gated=step == NORM)
    options = {"eps": 0.1} if step == NORM else {"cu_seqlens": boundaries(0, 2), "unit_length": True}
    rest = (0.1, False, False) if step == NORM else (*[None] * 7, options["cu_seqlens"], True)
    arguments = (*(x.clone().requires_grad_() for x in inputs.values()), *rest)
    assert set(torch.library.opcheck(getattr(torch.ops.seqmix, step), arguments).values()) == {"SUCCESS"}

    compiled = torch.compile(
        lambda leaves: accuracy.call(step, leaves, backend="triton", **options),
        fullgraph=True,
        backend="aot_eager",
    )
    expected, upstream = run(step, inputs, **options)
    assert_identical(accuracy.differentiate(compiled, inputs, upstream)[0], expected)


@pytest.mark.parametrize(("step", "name"), [(CONVOLUTION, "weight"), (NORM, "weight"), (NORM, "gate")])
def test_a_wrong_shape_is_named(step, name):
    inputs = make(step, (2, 4, 2, 8), gated=step == NORM)
    with pytest.raises(ValueError, match=name):
        accuracy.call(step, inputs | {name: inputs[name][1:]}, backend="triton")


@pytest.mark.gpu
@pytest.mark.parametrize("step", LAYER_OPS)
def test_the_last_tokens_of_more_than_2_to_the_31_elements(step):
    tail = make(step, (1, 40, 32, 64), HALF)
    x = tail["x"].new_zeros(1, 2**20 + 40, 32, 64)
    x[:, -40:] = tail["x"]
    results, _ = run(step, tail | {"x": x}, {"out": x})
    results = {name: y if name == "dweight" else y[:, -40:] for name, y in results.items()}
    upstream = {"out": tail["x"]}
    errors = accuracy.errors(results, accuracy.exact_results(step, tail, upstream), upstream)
    assert not accuracy.over_budget(errors, step, "random", HALF)
