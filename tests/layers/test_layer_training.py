"""What trainers can rely on in the built-in types, beyond the laws in `seqmix.testing`."""

import copy

import pytest
import torch
import torch.nn.functional as F

import seqmix
from seqmix.testing.subject import Subject, padded_batch
from seqmix.testing.training import reinitialised
from tests.layers.support import (
    HIDDEN,
    assert_same,
    every_type,
    known_options,
    make_kernel_layer,
    noise,
    outcome,
    types_like,
    unusual_options,
)


@types_like("path_fox", "rope", "tape", "alibi", "fox", "gated_deltanet", "delta_product")
def test_new_lengths_do_not_keep_recompiling(name, device, monkeypatch):
    """This is about the layer's own code: the torch backend's graph follows its number of chunks."""
    monkeypatch.setattr(seqmix.ops, "path_attention", lambda q, k, v, w, beta, **_: q + k + v + w)
    monkeypatch.setattr(seqmix.ops, "attention", lambda q, k, v, **_: v + (q + k)[..., :1])
    monkeypatch.setattr(seqmix.ops, "delta_rule", lambda q, k, v, **_: (q + k + v, None))
    monkeypatch.setattr(seqmix.ops, "linear_attention", lambda q, k, v, **_: (q + k + v, None))
    torch.compiler.reset()
    graphs = []

    def count(graph, example_inputs):
        graphs.append(graph)
        return graph

    layer = make_kernel_layer(name, device)
    compiled = torch.compile(layer, fullgraph=True, backend=count)
    with torch.no_grad():
        for length in (11, 21, 64, 65, 201):
            x, bounds = noise(1, length, HIDDEN, like=layer), torch.arange(0, length, 3, device=device)
            torch.testing.assert_close(compiled(x, cu_seqlens=bounds), layer(x, cu_seqlens=bounds))
    assert len(graphs) <= 2


@every_type
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_reset_after_meta_draws_from_the_usual_ranges(name, dtype, device):
    options = unusual_options(name) | known_options(name, {"num_heads": 256, "num_v_heads": 256})
    for key, parameter in reinitialised(Subject(name, device, options), dtype).named_parameters():
        if key == "A_log":
            assert 1 <= parameter.exp().min() < parameter.exp().max() <= 16.1
        elif key == "dt_bias":
            assert 0.00097 <= F.softplus(parameter).min() < F.softplus(parameter).max() <= 0.103
        else:
            assert parameter.abs().max() <= 1, key


def test_decay_parameters_stay_exempt_from_weight_decay():
    def exempt(layer):
        return {name for name, p in layer.named_parameters() if getattr(p, "_no_weight_decay", False)}

    layer = seqmix.build("gated_deltanet", HIDDEN, 2)
    assigned = seqmix.build("gated_deltanet", HIDDEN, 2, device="meta")
    assigned.load_state_dict(layer.state_dict(), assign=True)
    emptied = seqmix.build("gated_deltanet", HIDDEN, 2, device="meta").to_empty(device="cpu")
    for variant in (layer, copy.deepcopy(layer), assigned, emptied):
        assert exempt(variant) == {"A_log", "dt_bias"}


@pytest.mark.gpu
@every_type
def test_no_host_sync(name):
    layer = make_kernel_layer(name, "cuda")
    x, mask = padded_batch(layer)
    calls = [(x, {"attention_mask": mask.long()}), (x[:1], {"cu_seqlens": torch.tensor([0, 5, 18]).cuda()})]
    expected = [layer(x, **keywords) for x, keywords in calls]
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = [layer(x, **keywords) for x, keywords in calls]
        sum(y.sum() for y in actual).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)


@pytest.mark.gpu
@every_type
@torch.no_grad()
def test_a_cuda_graph_follows_a_new_mask(name):
    layer = make_kernel_layer(name, "cuda")
    x, mask = padded_batch(layer)
    layer(x, attention_mask=mask)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, attention_mask=mask)
    mask.logical_not_()
    graph.replay()
    torch.testing.assert_close(y, layer(x, attention_mask=mask))


@pytest.mark.gpu
@every_type
@torch.no_grad()
def test_more_documents_times_heads_than_a_grid_axis_holds(name):
    layer = make_kernel_layer(name, "cuda", num_heads=32)
    x = noise(2048, 3, HIDDEN, like=layer)
    y = layer(x, attention_mask=torch.ones(2048, 3, device="cuda"))
    layer.double().backend = "reference"
    assert_same({"output": y[-4:]}, {"output": layer(x[-4:].double())}, 1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_type
def test_runs_on_a_gpu_that_is_not_the_current_one(name):
    layer = make_kernel_layer(name, "cuda:0")
    x, mask = padded_batch(layer)
    expected = outcome(layer, x, attention_mask=mask)
    actual = outcome(layer.to("cuda:1"), x.to("cuda:1"), attention_mask=mask.to("cuda:1"))
    assert_same({key: tensor.to("cuda:0") for key, tensor in actual.items()}, expected, 1e-4)
