"""A layer's projections and convolutions run as one, unless that would differ from calling each."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import seqmix
from seqmix.layers import MixContext, ShortConvolution, fusion
from seqmix.layers.fusion import convolve, project
from seqmix.ops.state import DecodeMetadata, NamedStates

SIZES = (160, 128, 3, 2)
TOKENS = 40


@pytest.fixture
def modules(device):
    torch.manual_seed(0)
    return [nn.Linear(8, size, bias=False, device=device) for size in SIZES]


@pytest.fixture
def x(device):
    return torch.randn(2, TOKENS, 8, generator=torch.Generator(device).manual_seed(0), device=device)


def joint(x, modules):
    return project(x, modules, MixContext(x.shape, x.device))


def separate(x, modules):
    return [module(x) for module in modules]


def storages(tensors):
    return len({x.untyped_storage().data_ptr() for x in tensors})


def results(run, x, modules, used=slice(None)):
    x, modules = x.clone().requires_grad_(), copy.deepcopy(modules)
    ys = run(x, modules)
    sum(y.float().sin().mean() for y in ys[used]).backward()
    return ys, x.grad, [weight.grad for module in modules for weight in module.parameters()]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("change", [None, "frozen", "unused"])
def test_one_matmul_gives_the_modules_results(x, modules, is_large, change, monkeypatch):
    if is_large:
        monkeypatch.setattr(fusion, "_CHEAP_COPY", 0)
    modules[0].requires_grad_(change != "frozen")
    used = slice(1 if change == "unused" else 0, None)
    actual = results(joint, x, modules, used)
    torch.testing.assert_close(actual, results(separate, x, modules, used))
    assert storages(actual[0]) == 1 and actual[0][0].stride(1) % 16 == 0
    # No gradient holds on to more than the others and their filling.
    gradients = [dw for dw in actual[2] if dw is not None]
    held = {dw.untyped_storage().data_ptr(): dw.untyped_storage().nbytes() for dw in gradients}
    assert sum(held.values()) < sum(dw.nbytes for dw in gradients) + 16 * 8 * 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast(x, modules, dtype):
    modules = [module.to(dtype) for module in modules]

    def under_autocast(run):
        return torch.autocast(x.device.type, torch.bfloat16)(run)

    actual, expected = (results(under_autocast(run), x, modules) for run in (joint, separate))
    assert storages(actual[0]) == (1 if dtype == torch.float32 else len(modules))
    torch.testing.assert_close(actual[0], expected[0])
    torch.testing.assert_close(actual[1:], expected[1:], rtol=2e-2, atol=2e-3)


@pytest.mark.parametrize("name", ["gated_deltanet", "kda", "gated_deltanet2", "gla", "mamba2"])
def test_every_projection_gets_the_same_cast_of_the_input(name, x):
    layer, seen = seqmix.build(name, 8, 1, backend="torch", device=x.device), []
    for module in (layer.q_proj, layer.g_proj):
        module.register_forward_pre_hook(lambda module, arguments: seen.extend(arguments))
    with torch.autocast(x.device.type, torch.bfloat16):
        layer(x.requires_grad_())
    assert seen[0] is seen[1] and seen[0].dtype == torch.bfloat16


def test_a_cast_without_gradients_is_not_used_again_with_them(x):
    context = MixContext(x.shape, x.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        torch.no_grad()(context.autocast)(x.requires_grad_())
        assert context.autocast(x).requires_grad


def test_no_copy_of_the_weights_is_saved(x, modules):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        joint(x.requires_grad_(), modules)
    assert storages([*saved, x, *(module.weight for module in modules)]) == 1 + len(modules)


def test_second_derivatives_transforms_and_changes_in_place(x, modules):
    def penalty(run):
        def of(x, modules):
            loss = sum(y.mul_(2).sin().sum() for y in run(x, modules))
            return torch.autograd.grad(loss, x, create_graph=True)

        return of

    x, modules = x.double(), [module.double() for module in modules]
    torch.testing.assert_close(*(results(penalty(run), x, modules) for run in (joint, separate)))
    tangents = (torch.func.jvp(lambda x, run=run: run(x, modules), (x,), (x,)) for run in (joint, separate))
    torch.testing.assert_close(*tangents)


def test_a_backward_inside_autocast(x, modules):
    modules[0].requires_grad_(False)
    loss = sum(y.sum() for y in joint(x.requires_grad_(), modules))
    with torch.autocast(x.device.type, torch.bfloat16):
        loss.backward()
    expected = sum(module.weight.sum(0) for module in modules).expand_as(x)
    torch.testing.assert_close(x.grad, expected, rtol=0, atol=0.1)


def test_a_decode_step_copies_no_weights(x, modules):
    assert storages(joint(x.view(-1, 1, 8), modules)) == len(modules)


def hook(module):
    module.register_forward_hook(lambda module, arguments, y: 2 * y)


def pre_hook(module):
    module.register_forward_pre_hook(lambda module, arguments: (2 * arguments[0], *arguments[1:]))


def own_forward(module):
    module.forward = lambda *arguments: 2 * type(module).forward(module, *arguments)


def subclass(module):
    kind = type(module)
    module.__class__ = type("Twice", (kind,), {"forward": lambda *arguments: 2 * kind.forward(*arguments)})


def parametrized(module):
    parametrize.register_parametrization(module, "weight", nn.Tanh())


def biased(module):
    module.bias = nn.Parameter(module.weight.new_ones(len(module.weight)))


each_change = pytest.mark.parametrize("change", [hook, pre_hook, own_forward, subclass, parametrized, biased])


@each_change
def test_a_changed_projection_is_called_and_the_rest_are_joined(x, modules, change):
    change(modules[1])
    ys = joint(x, modules)
    torch.testing.assert_close(ys, separate(x, modules))
    assert storages(ys) == 2


@each_change
def test_a_changed_convolution_is_called(x, change):
    modules, context = [ShortConvolution(8, device=x.device) for _ in range(3)], MixContext(x.shape, x.device)
    change(modules[1])
    x = x[:, :, None]
    torch.testing.assert_close(convolve([x] * 3, modules, context), [conv(x, context) for conv in modules])


def test_backward_hooks_and_global_hooks_run(x, modules):
    seen = []
    modules[0].register_full_backward_hook(lambda module, *gradients: seen.append(module))
    joint(x.requires_grad_(), modules)[0].sum().backward()
    with nn.modules.module.register_module_forward_hook(lambda module, *rest: seen.append(module)):
        joint(x, modules)
    assert seen == [modules[0], *modules]


@pytest.mark.parametrize("name", ["deltanet", "gated_deltanet", "kda", "gated_deltanet2", "mamba2"])
def test_a_layer_on_the_kernels_equals_its_modules_called_on_torch(name, device):
    torch.manual_seed(0)
    layer = seqmix.build(name, 16, 1, head_v_dim=32, backend="triton", device=device)
    plain = copy.deepcopy(layer)
    plain.backend = "torch"
    for module in plain.children():
        module.register_forward_hook(lambda *unused: None)
    x = torch.randn(1, TOKENS, 16, device=device)
    actual, expected = (results(separate, x, [each]) for each in (layer, plain))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


def test_a_cached_op_is_checked_again_if_it_differs_from_the_last():
    decode = DecodeMetadata(torch.zeros(1, 2, dtype=torch.int32), 1, None, 0, 1, NamedStates())
    x = torch.ones(1, 1, 1, 4)
    context = MixContext(x.shape, x.device, decode=decode)
    outs = [context.linear_attention(x, x, x, scale=scale).mean().item() for scale in (1, 1, 2)]
    assert outs == [4, 4, 8]
    with pytest.raises(ValueError, match="k must have shape"):
        context.linear_attention(x, x[..., :2], x, scale=2)


@pytest.mark.parametrize("max_rollback", [0, 2])
@pytest.mark.parametrize("unit_length", [False, True])
def test_cached_convolutions_continue_after_prompts_steps_and_padding(unit_length, max_rollback, device):
    torch.manual_seed(0)
    modules = [ShortConvolution(heads * 48, bias=True, device=device) for heads in (1, 3)]
    for module in modules:
        nn.init.normal_(module.bias)

    def run(x, **call):
        xs = x.unflatten(2, (4, 48)).split([1, 3], 2)
        context = MixContext(x.shape, device, "triton" if call else "torch", **call)
        return torch.cat(convolve(xs, modules, context, unit_length=unit_length), 2)

    x, states = torch.randn(2, 60, 192, device=device), NamedStates()
    seqlens = torch.zeros(2, 2, dtype=torch.int32, device=device)
    with torch.no_grad():
        expected = run(x)
        for tokens, counts in (17, [17, 2]), (1, [1, 0]), (18, [1, 18]), (2, [2, 2]):
            starts, real = seqlens[:, 0].tolist(), seqlens.new_tensor(counts)
            decode = DecodeMetadata(seqlens, tokens, real, max_rollback, 60, states)
            y = run(torch.stack([x[row, at : at + tokens] for row, at in enumerate(starts)]), decode=decode)
            for row, (at, count) in enumerate(zip(starts, counts, strict=True)):
                torch.testing.assert_close(y[row, :count], expected[row, at : at + count])
            seqlens = decode.seqlens.after
