"""`check_layer` itself: it passes the manual's layers, and each law catches a layer broken on purpose."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

from seqmix import testing
from seqmix.layers import Cache, DeltaNet, MixContext, TAPEAttention
from seqmix.testing import LAWS, check_layer
from tests.layers.manual import PAGE


def test_the_manual_lists_the_laws():
    assert tuple(re.findall(r"^\| `(\w+)` \|", PAGE.partition("| law |")[2], re.M)) == LAWS


def spoiled(change):
    """DeltaNet, with `change(layer, mixed)` applied to what its `mix` returns."""

    class Broken(DeltaNet):
        def mix(self, heads, context):
            return change(self, super().mix(heads, context))

    return Broken


def random(change):
    return type("Broken", (spoiled(change),), {"is_random": True})


class IgnoresBoundaries(DeltaNet):
    unpad = True

    def mix(self, heads, context):
        return super().mix(heads, MixContext(heads["v"].shape, heads["v"].device))


class SeesOneToken(DeltaNet):
    def mix(self, heads, context):
        return heads["v"]


class AssumesContiguousInput(DeltaNet):
    def forward(self, x, **keywords):
        return super().forward(x.view(-1).view(x.shape), **keywords)


class UnusedParameter(DeltaNet):
    def __init__(self, hidden_size, num_heads, **options):
        super().__init__(hidden_size, num_heads, **options)
        self.gain = nn.Parameter(self.o_proj.weight.new_ones(3))


class LosesATapsGradient(DeltaNet):
    def __init__(self, hidden_size, num_heads, **options):
        super().__init__(hidden_size, num_heads, **options)
        self.q_conv1d.weight.register_hook(lambda gradient: gradient.index_fill(-1, torch.tensor(0), 0))


class UnsetBuffer(DeltaNet):
    def __init__(self, hidden_size, num_heads, **options):
        super().__init__(hidden_size, num_heads, **options)
        self.register_buffer("table", self.o_proj.weight.new_ones(3), persistent=False)


class StreamLooksAhead(TAPEAttention):
    def update_stream(self, stream, y):
        return super().update_stream(stream, y.flip(1))


def differs_from_reference(when):
    return spoiled(lambda self, y: 1.001 * y if self.backend == "torch" and when(y) else y)


ReadsAValue = spoiled(lambda self, y: y + 0 * y.sum().item() if y.sum() > 0 else y)
# The call's own positions are not the row's, so a cached call starts counting again.
CountsFromTheCall = spoiled(lambda self, y: y + torch.arange(y.shape[1], device=y.device)[:, None, None])


@pytest.mark.parametrize(
    ("law", "layer", "cause"),
    [
        ("causality", spoiled(lambda self, y: y + 1e-6 * y.roll(-1, 1)), "later tokens"),
        ("causality", spoiled(lambda self, y: y + y.mean(0)), "later tokens and rows"),
        ("causality", StreamLooksAhead, "later tokens"),
        ("reach", SeesOneToken, "an earlier token gets no gradient"),
        ("packing", IgnoresBoundaries, r"the output is off by .* with cu_seqlens=\[0, 5, 9\]"),
        ("padding", IgnoresBoundaries, r"the output is off by .* with attention_mask=\[\[1, 0"),
        ("isolation", spoiled(lambda self, y: y + 0 * y.sum(0)), "off by nan.* attention_mask"),
        ("isolation", spoiled(lambda self, y: y.nan_to_num()), "own output is finite"),
        ("layouts", AssumesContiguousInput, "RuntimeError: view size"),
        ("lengths", differs_from_reference(lambda y: y.shape[1] == 65), "with 65 tokens"),
        ("head_sizes", differs_from_reference(lambda y: y.shape[3] == 17), "'head_v_dim': 17"),
        ("extremes", spoiled(lambda self, y: y / y.norm(dim=-1, keepdim=True)), "off by nan.* with zeros"),
        ("gradients", spoiled(lambda self, y: (y + y.detach()) / 2), "the gradient of x gives a slope"),
        ("gradients", LosesATapsGradient, "the gradient of q_conv1d.weight gives a slope"),
        ("gradients", UnusedParameter, "gain gets no gradient"),
        ("modes", spoiled(lambda self, y: y + self.training), r"with eval\(\)"),
        ("modes", spoiled(lambda self, y: y + torch.rand(())), r"with eval\(\)"),
        ("modes", random(lambda self, y: y + torch.rand(())), r"with eval\(\)"),
        ("modes", random(lambda self, y: y), "another seed gives the same"),
        ("modes", random(lambda self, y: y + self.training * torch.rand(()) * y.mean()), "later tokens"),
        ("precision", spoiled(lambda self, y: y + 300 - 300), "off by .* with autocast"),
        ("precision", spoiled(lambda self, y: y.half().to(y.dtype)), r"scaled by 2\^-27"),
        ("compilation", ReadsAValue, "Unsupported"),
        ("no_host_reads", ReadsAValue, "meta tensors"),
        ("meta_init", UnusedParameter, "leaves gain unset"),
        ("meta_init", UnsetBuffer, "leaves table unset"),
        ("cache_no_host_reads", ReadsAValue, "meta tensors"),
        *((law, CountsFromTheCall, "") for law in LAWS if law.startswith("cache") and "host" not in law),
    ],
)
def test_a_broken_layer_is_caught(law, layer, cause):
    with pytest.raises(AssertionError, match=f"^{layer.__name__} breaks the law '{law}': .*{cause}"):
        check_layer(layer, laws=[law])


@pytest.mark.parametrize("method", ["select", "rollback", "reset"])
def test_a_broken_cache_is_caught(method, monkeypatch):
    monkeypatch.setattr(Cache, method, lambda *_: None)
    with pytest.raises(AssertionError, match=f"'cache_{method}': the cache's lengths are"):
        check_layer("deltanet", laws=f"cache_{method}")


def test_the_first_broken_law_is_named():
    with pytest.raises(AssertionError, match="'packing'"):
        check_layer(IgnoresBoundaries, laws={"padding", "packing", "causality"})


@pytest.mark.parametrize(
    ("layer", "keywords", "message"),
    [
        (DeltaNet(16, 2), {}, "got an instance of DeltaNet"),
        (nn.Linear, {}, "subclass of SequenceMixer, got .*Linear"),
        ("detlanet", {}, "nearest is 'deltanet'"),
        ("deltanet", {"laws": "paking"}, "unknown law 'paking'. The nearest is 'packing'"),
        ("deltanet", {"laws": []}, "at least one law"),
        ("deltanet", {"cacheable": "no"}, "cacheable must be"),
        ("deltanet", {"dtype": torch.float32}, "takes no dtype"),
        (DeltaNet, {"conv_sise": 2}, "nearest is 'conv_size'"),
    ],
)
def test_misuse_is_not_reported_as_a_broken_law(layer, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        check_layer(layer, **keywords)


def test_the_callers_modes_and_random_state_are_kept():
    state = torch.get_rng_state()
    with torch.inference_mode():
        check_layer("path", laws=["causality", "meta_init"], hidden_size=24, num_heads=3)
        assert not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.get_default_dtype() == torch.float32


def test_it_needs_no_test_framework_and_works_under_python_o():
    for path in Path(testing.__file__).parent.glob("*.py"):
        assert not re.search(
            r"^\s*assert |^\s*(import|from) (pytest|hypothesis|tests)", path.read_text(), re.M
        )
