"""What is particular to `ops.attention`: when it calls SDPA, and that the result is the same either way."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from seqmix.ops.attn import cudnn
from seqmix.testing import accuracy
from tests.ops.cases import ATTENTION, DEVICE, SOFTMAX, Case, boundaries, each_case

DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32


def calls_sdpa(sizes=(64, 64), gated=False, **options):
    case = Case(ATTENTION, "auto", DTYPE, sizes, gated, bounded=False)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
        assert case.check(case.inputs(70, heads=2, groups=2), **options)["out"].is_contiguous()
    return sdpa.called


@pytest.mark.parametrize("options", [{}, {"window": 70}, {"scale": 0.05}, {"sizes": (128, 256)}], ids=str)
def test_auto_takes_sdpa_for_dense_ungated_input(options):
    assert calls_sdpa(**options)


@pytest.mark.parametrize("options", [{"window": 69}, {"gated": True}, {"sizes": (32, 64)}], ids=str)
def test_auto_keeps_the_rest(options):
    assert not calls_sdpa(**options)


def test_auto_keeps_packed_input():
    assert not calls_sdpa(cu_seqlens=boundaries(0, 5, 70))


@pytest.mark.usefixtures("nan_buffers")
def test_auto_keeps_everything_when_results_must_repeat():
    assert not calls_sdpa()


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "groups", "length"), [(128, 1, 1024), (64, 4, 333)])
def test_sinks_on_cudnn_with_slices_and_compiled(size, groups, length):
    case = Case(ATTENTION, "auto", DTYPE, (size, size), gated=False, bounded=False)
    inputs = case.inputs(length, batch=2, heads=2, groups=groups)
    inputs["sinks"] = torch.linspace(-2, 8, 2 * groups, device=DEVICE)
    with mock.patch.object(cudnn, "forward", wraps=cudnn.forward) as forward:
        case.check(inputs)
        slices = torch.cat([inputs[name] for name in "qkv"], 2).split([2 * groups, 2, 2], 2)
        case.check(inputs | dict(zip("qkv", slices, strict=True)))
    assert forward.call_count == (2 if torch.cuda.get_device_capability()[0] == 9 else 0)
    torch.compiler.reset()
    expected, upstream = case.run(inputs)
    compiled = torch.compile(case.forward, fullgraph=True, backend="aot_eager")
    case.assert_close(accuracy.differentiate(compiled, inputs, upstream)[0], expected, upstream)


def test_sdpa_reads_slices_of_a_fused_projection():
    case = Case(ATTENTION, "auto", DTYPE, (64, 64), gated=False, bounded=False)
    fused = torch.cat(list(case.inputs(70, batch=2, heads=2).values()), 2)
    with mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as sdpa:
        case.check(dict(zip("qkv", fused.chunk(3, 2), strict=True)))
    assert sdpa.call_args.args[0].data_ptr() == fused.data_ptr()


def test_autocast_does_not_narrow_sdpa():
    inputs = accuracy.make_inputs(ATTENTION, length=9)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert accuracy.call(ATTENTION, inputs)["out"].dtype == torch.float32


@each_case(op=SOFTMAX, backend=("auto", "triton"), gated=False, sizes=[(64, 64)])
@pytest.mark.parametrize("scale", [0, -0.1])
def test_a_scale_that_is_not_positive(case, scale):
    case.check(case.inputs(70), scale=scale)


@pytest.mark.parametrize("sizes", [(64, 64), (128, 256)], ids=str)
def test_sdpa_compiles_for_any_number_of_heads(sizes):
    torch.compiler.reset()
    case = Case(ATTENTION, "auto", DTYPE, sizes, gated=False, bounded=False)
    compiled = torch.compile(case.forward, fullgraph=True, backend="eager")
    for heads, groups in [(2, 1), (3, 1), (2, 2)]:
        inputs = case.inputs(9, heads=heads, groups=groups)
        case.assert_close(compiled(inputs), case.forward(inputs))
