"""torch.func, export, fake tensors, the flop counter and the profiler work on every chunked backend."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

import seqmix
from seqmix.testing.accuracy import OPS, call, differentiate, make_inputs
from tests.ops.cases import BOTH, DELTA, DEVICE, assert_identical, boundaries, each_case, packing

CHUNKED = ("torch", "triton")


@each_case(backend=CHUNKED, bounded=BOTH)
def test_func_grad_and_vmap(case):
    """Only q and g have the batch. vmap goes outside grad, and then inside it."""
    options = packing(case, 0, 7, 38)
    inputs, other = case.inputs(40), case.inputs(40, seed=1)
    batch = {name: torch.stack([inputs[name], other[name]]) for name in ("q", "g")}
    shared = {name: x for name, x in inputs.items() if name not in batch}
    upstream = {"out": other["v"]}
    expected = [
        case.run(inputs | {"q": q, "g": g}, upstream, **options)[0]
        for q, g in zip(*batch.values(), strict=True)
    ]

    def loss(own, shared):
        return (case.forward(own | shared, **options)["out"] * upstream["out"]).sum()

    own, rest = torch.vmap(torch.func.grad(loss, (0, 1)), (0, None))(batch, shared)
    for index in range(2):
        case.assert_close(
            {f"d{name}": dx[index] for name, dx in (own | rest).items()}, expected[index], upstream
        )
    if case.op == DELTA or not case.interpreted:
        total = torch.func.grad(lambda own: torch.vmap(loss, (0, None))(own, shared).sum())(batch)
        torch.testing.assert_close(total, own)


@each_case(op=DELTA, backend="triton")
def test_func_refuses_the_kernels_a_second_derivative(case):
    inputs = case.inputs(5)
    first = torch.func.grad(lambda q: case.forward(inputs | {"q": q})["out"].square().sum())
    with pytest.raises(RuntimeError, match="backend='torch' for second derivatives"):
        torch.func.grad(lambda q: first(q).sum())(inputs["q"])


def small_layer(kind, backend):
    torch.manual_seed(0)
    return seqmix.build(kind, hidden_size=64, num_heads=1, head_dim=32, backend=backend, device=DEVICE)


@pytest.mark.parametrize("kind", ["path_fox", "gated_deltanet", "tape"])
def test_per_sample_gradients_of_a_layer(kind):
    def per_sample(layer):
        def loss(weights, row):
            return torch.func.functional_call(layer, weights, row[None]).square().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(layer.named_parameters()), x)

    x = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    layer = small_layer(kind, "torch")
    expected = torch.autograd.grad(layer(x[1:]).square().sum(), list(layer.parameters()))
    for backend in CHUNKED:
        gradients = [dx[1] for dx in per_sample(small_layer(kind, backend)).values()]
        torch.testing.assert_close(gradients, list(expected), rtol=1e-3, atol=1e-4)


class Call(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case = case

    def forward(self, inputs, options):
        return self.case.forward(inputs, **options)


@each_case(backend=CHUNKED, bounded=BOTH)
def test_an_exported_program_serves_and_trains_at_any_length(case):
    inputs, options = case.inputs(20), packing(case, 0, 7, 18)
    length, documents = torch.export.Dim("length", max=2**20), torch.export.Dim("documents", min=3, max=2**20)
    shapes = {name: {1: length} for name in inputs}, {name: {0: documents} for name in options}
    program = torch.export.export(Call(case), (inputs, options), dynamic_shapes=shapes).module()

    inputs, options = (
        case.inputs(600 if case.op == DELTA and not case.bounded else 70),
        packing(case, 0, 7, 30, 31, 70),
    )
    expected, upstream = case.run(inputs, **options)
    case.assert_close(differentiate(lambda x: program(x, options), inputs, upstream)[0], expected, upstream)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("kind", ["path_fox", "rope", "fox", "gated_deltanet", "tape"])
def test_a_layer_exports_with_a_dynamic_length(kind, backend):
    layer, x = small_layer(kind, backend), torch.randn(1, 40, 64, device=DEVICE)
    shapes = [{1: torch.export.Dim("length", max=2**16)}]
    program = torch.export.export(layer, (x[:, :9].clone(),), dynamic_shapes=shapes).module()
    torch.testing.assert_close(program(x), layer(x))


@each_case(backend=CHUNKED, bounded=True)
def test_a_new_number_of_documents_does_not_compile_again(case):
    """The compiler takes every size for a constant until it has changed once."""
    torch.compiler.reset()
    compiled = torch.compile(case.forward, fullgraph=True, backend="aot_eager")
    inputs = {name: x.requires_grad_() for name, x in case.inputs(30).items()}
    for documents in (2, 3, 1, 7, 30):
        cu_seqlens = boundaries(*range(documents), 30)
        with torch.compiler.set_stance("fail_on_recompile" if documents > 3 else "default"):
            results = compiled(inputs, cu_seqlens=cu_seqlens)
    case.assert_close(results, case.forward(inputs, cu_seqlens=cu_seqlens))


@each_case(op=OPS, backend=CHUNKED, bounded=True)
def test_fake_tensors_with_boundaries(case):
    inputs, cu_seqlens = case.inputs(70), boundaries(0, 7, 70)
    with FakeTensorMode() as mode:
        leaves = {name: mode.from_tensor(x).requires_grad_() for name, x in inputs.items()}
        out = case.forward(leaves, cu_seqlens=mode.from_tensor(cu_seqlens))["out"]
        out.sum().backward()
    assert out.shape == inputs["v"].shape
    assert all(x.grad.shape == x.shape for x in leaves.values())


@pytest.mark.parametrize("op", OPS)
def test_the_flop_counter_counts_about_as_much_as_on_the_torch_backend(op):
    """The backends' chunks differ, so the counts do too."""

    def count(backend):
        with FakeTensorMode() as mode, FlopCounterMode(display=False) as counter:
            leaves = {name: mode.from_tensor(x).requires_grad_() for name, x in inputs.items()}
            call(op, leaves, backend=backend)["out"].sum().backward()
        return counter.get_total_flops()

    inputs = make_inputs(op, length=256 if op == DELTA else 1024, key_size=64, gated=True, device=DEVICE)
    assert 0.7 < count("triton") / count("torch") < 1.4


@each_case(backend="triton")
def test_the_profiler_names_both_passes(case):
    inputs = case.inputs(5)
    expected, upstream = case.run(inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_identical(case.run(inputs, upstream)[0], expected)
    name = "seqmix::linear_attention" if case.op == DELTA else "seqmix::path_attention"
    assert {name, f"{name}_backward"} <= {event.name for event in profile.events()}
