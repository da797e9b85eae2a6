"""`fla:NAME`, on flash-linear-attention's own kernels: natively on a GPU, else in Triton's interpreter.

The interpreter is slow, so by default it runs a few layers on short rows. The long profile runs all.
"""

import copy
import dataclasses
import json
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

import seqmix
from seqmix import HybridConfig, HybridLM
from seqmix.distributed.all_to_all import AllToAll
from seqmix.integrations import fla_layers
from seqmix.layers.padding import BatchMetadata
from seqmix.testing.accuracy import relative_error
from seqmix.testing.driver import BUDGETS, Driver, assert_untouched
from seqmix.testing.sequences import MASKS, PACKINGS, check_masked, check_packed
from seqmix.testing.subject import Subject, assert_same, outcome, tokens

pytestmark = [pytest.mark.usefixtures("untuned"), pytest.mark.filterwarnings("ignore::UserWarning:fla")]

ON_GPU = torch.cuda.is_available()
THOROUGH = ON_GPU or settings.default.max_examples > 100
NAMES = [f"fla:{cls.name}" for cls in fla_layers.FlaLayer.__subclasses__()]

# A GPU runs bf16, as users do. Two runs then differ by their roundings, which a small gradient magnifies.
DTYPE, HEAD_DIM, BUDGET = (torch.bfloat16, 64, 1e-1) if ON_GPU else (torch.float32, 16, 1e-3)
OPTIONS = {"state_size": 16, "chunk_size": 16, "num_slots": HEAD_DIM, "use_short_conv": True, "expand_v": 1}


def each_or(*few):
    return pytest.mark.parametrize("name", NAMES if THOROUGH else few)


@pytest.fixture
def runs(monkeypatch, untuned):
    """Without a GPU, let the layers run in the interpreter."""
    if ON_GPU:
        return
    import triton.language as tl

    class Index(int):
        """The interpreter's loop counters are plain integers, and some kernels cast theirs."""

        def to(self, dtype):
            return tl.full((), int(self), dtype)

    monkeypatch.setattr(fla_layers, "_has_kernels", lambda x: True)
    for name in ("fla.ops.common.chunk_delta_h", "fla.ops.common.chunk_h"):
        monkeypatch.setitem(vars(sys.modules[name]), "range", lambda *ends: map(Index, range(*ends)))


@pytest.fixture
def trains(name, untuned):
    """On Hopper with an older Triton, the peer refuses Comba's backward pass unless TileLang is there."""
    from fla import utils

    if name == "fla:comba" and utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1:
        pytest.importorskip("tilelang")


def make_layer(name, device="cpu", **options):
    subject = Subject(name, device, {"hidden_size": 2 * HEAD_DIM})
    return subject.build(**{"dtype": DTYPE, "backend": "auto", **subject.known(**OPTIONS), **options})


def make_model(pattern, device="cpu", **layer_options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 11, "hidden_size": 2 * HEAD_DIM, "num_heads": 2, "num_layers": len(pattern)}
    model = HybridLM(HybridConfig(**sizes, layer_types=pattern, **layer_options))
    with torch.no_grad():
        model.embed_tokens.weight.mul_(0.05)  # so that the next token depends on more than the last one
    return model.to(device)


@each_or("fla:gla", "fla:mamba2")
@pytest.mark.usefixtures("runs", "trains")
def test_packing_and_padding_give_each_sequence_alone(name, device):
    layer = make_layer(name, device)
    for sizes, tail in PACKINGS if THOROUGH else [([0, 3, 0, 1], 2)]:
        check_packed(layer, sizes, tail, torch.int64, BUDGET)
    for rows, filler, dtype in MASKS if THOROUGH else ():
        check_masked(layer, rows, filler, dtype, BUDGET)


@pytest.mark.usefixtures("runs", "trains")
@each_or("fla:mamba2")
def test_the_adapter_adds_nothing_and_takes_any_mask(name, device):
    layer = make_layer(name, device)
    x = tokens(layer, 2, 3)
    assert_same(
        outcome(layer, x), outcome(layer, x, lambda x: layer.layer(x)[0]), 0 if not ON_GPU else BUDGET
    )
    check_masked(layer, [[0, 1, 0, 1], [0] * 4, [1, 0, 0, 0], [1, 1, 0, 0]], float("nan"), torch.long, BUDGET)
    # DDP waits for every parameter's gradient, even from a batch of nothing but padding.
    layer(x, attention_mask=torch.zeros(2, 3, device=device)).sum().backward()
    assert not any(parameter.grad.any() for parameter in layer.parameters())
    assert layer(x[:, :0]).shape == (2, 0, layer.hidden_size)


@each_or("fla:kda", "fla:mamba2")
@pytest.mark.usefixtures("runs")
def test_a_cache_follows_splits_padding_selects_and_resets(name, device):
    layer = make_layer(name, device)
    cached = Driver(layer, 2, exact=layer)
    cached.feed(1, [[0], [0]])
    cached.feed(3, [[1, 0, 1], [0, 0, 0]])
    cached.feed(1)  # One row goes on, and the other starts.
    cached.select([1, 0])
    original, cached.cache = cached.cache, cached.cache.clone()
    layer(tokens(layer, 2, 1), cache=original)
    cached.poison(0, 1)
    cached.reset([0])
    cached.feed(2)
    if THOROUGH:
        cached.select([1, 0, 0])
        cached.feed_counts(70, 0, 3)
        cached.feed(1)
        cached.feed(66)
        cached.feed(1)


@pytest.mark.usefixtures("runs")
def test_a_hybrid_generates_what_its_full_pass_predicts(device):
    pattern = ["fla:comba", "path_fox", {"type": "fla:mamba2", "state_size": 16}]
    model = make_model(pattern + (NAMES if ON_GPU else []), device)
    ids = torch.tensor([[3, 1, 4], [1, 5, 9]], device=device)
    mask = torch.tensor([[0, 1, 1], [1, 1, 1]], device=device)
    new = 12 if ON_GPU else 3
    with torch.autocast(device.type, torch.bfloat16, enabled=ON_GPU), torch.no_grad():
        out = model.generate(ids, new, attention_mask=mask)
        logits = model(out[:, :-1], attention_mask=torch.nn.functional.pad(mask, (0, new - 1), value=1))[
            :, 2:
        ]
    shortfall = logits.amax(-1) - logits.gather(-1, out[:, 3:, None])[..., 0]
    assert shortfall.max() <= (0.05 if ON_GPU else 1e-4)


@pytest.mark.gpu
def test_a_compiled_hybrid_trains_under_autocast():
    torch.compiler.reset()
    model = make_model(["fla:kda", "path_fox", "fla:gla"], "cuda")
    ids, bounds = torch.randint(11, (1, 150), device="cuda"), torch.tensor([0, 80, 140], device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        logits = torch.compile(model, backend="aot_eager")(ids, cu_seqlens=bounds)
        assert relative_error(logits, model(ids, cu_seqlens=bounds)) < BUDGETS[torch.bfloat16]
    logits.float().square().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())


@each_or("fla:mamba2")
@pytest.mark.usefixtures("runs")
def test_a_cache_rolls_back_and_is_saved(name, device):
    layer = make_layer(name, device)
    cached = Driver(layer, 2, exact=layer, max_rollback=2)
    cached.feed(4)
    cached.rollback([2, 1])
    cached.cache = pickle.loads(pickle.dumps(cached.cache))
    cached.feed(2)


def test_only_a_model_with_a_wrapped_layer_gives_up_graphs():
    assert not make_model(["path", "fla:gla"]).new_cache(1).capturable
    assert make_model(["path"]).new_cache(1).capturable


@pytest.mark.gpu
def test_a_cuda_graph_is_refused_before_any_layer_moves():
    model, ids = make_model(["path", "fla:gla"], "cuda"), torch.ones(1, 1, dtype=torch.long, device="cuda")
    cache = model.new_cache(1, max_length=8)
    model(ids, cache=cache)
    twin = cache.clone()
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(NotImplementedError, match=r"FlaGLA .*graph"),
    ):
        model(ids, cache=cache)
    assert_untouched(cache, twin)
    model(ids, cache=cache)


def test_a_cpu_tensor_is_refused_and_leaves_the_cache_empty():
    model = make_model(["path", "fla:kda"])
    cache = model.new_cache(1)
    for keywords in ({}, {"cache": cache}):
        with pytest.raises(ValueError, match="fla:kda runs only on a CUDA device, but x is on cpu"):
            model(torch.ones(1, 3, dtype=torch.long), **keywords)
    assert_untouched(cache, model.new_cache(1))


@pytest.mark.usefixtures("runs")
def test_float64_and_context_parallelism_are_refused(device):
    layer = make_layer("fla:gla", device, dtype=torch.float64)
    with pytest.raises(TypeError, match=r"fla:gla runs in bfloat16.* but x is torch\.float64"):
        layer(tokens(layer, 1, 2))
    layer.float()._split = AllToAll(SimpleNamespace(rank=lambda: 0, size=lambda: 2))
    with pytest.raises(ValueError, match=r"context parallelism over 2 ranks .* heads of fla:gla=1"):
        layer(tokens(layer, 1, 2), metadata=BatchMetadata())


def test_a_missing_extra_is_named(monkeypatch):
    for module in ["fla", *(name for name in sys.modules if name.startswith("fla."))]:
        monkeypatch.setitem(sys.modules, module, None)
    for use in (lambda: seqmix.build("fla:kda", 8, 1), lambda: make_model(["path", "fla:kda"])):
        with pytest.raises(ImportError, match=r'fla:kda needs the fla extra: pip install "seqmix\[fla\]"'):
            use()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fla:kdaa", {}, "unknown layer type 'fla:kdaa'. The nearest is 'fla:kda'; choose from fla:comba"),
        ("fla:kda", {"conv_sise": 2}, "fla:kda has no option 'conv_sise'. The nearest is 'conv_size'"),
        ("fla:gla", {"mode": "fused_chunk"}, "fla:gla has no option 'mode'"),
        ("fla:gla", {"num_kv_heads": 3}, "fla:gla refuses the options {'num_kv_heads': 3}: num_heads must"),
        ("fla:gla", {"backend": "torch"}, "backend must be 'auto' or 'triton' for fla:gla, got 'torch'"),
        ("fla:mamba2", {"n_groups": 2}, "n_groups must be 1 or num_heads unless mamba_ssm is installed"),
    ],
)
def test_bad_names_and_options(name, options, message, monkeypatch):
    monkeypatch.setattr("fla.layers.mamba2.is_fast_path_available", False)
    with pytest.raises((TypeError, ValueError), match=message):
        seqmix.build(name, 32, 4, **options)


@pytest.mark.parametrize("name", NAMES)
def test_sizes_initialising_and_copying(name):
    assert name not in seqmix.layer_types()
    layer = seqmix.build(name.upper().replace(":", ": "), 36, 3, head_dim=20, device="meta")
    assert all(parameter.is_meta for parameter in layer.parameters())
    inner = layer.layer
    assert (inner.num_heads, getattr(inner, "head_k_dim", None) or inner.head_dim) == (3, 20)

    for parameter in layer.to_empty(device="cpu").parameters():
        parameter.detach().fill_(float("nan"))
    layer.reset_parameters()
    assert all(parameter.isfinite().all() for parameter in layer.parameters())
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        exempt = {key for key, p in twin.named_parameters() if getattr(p, "_no_weight_decay", False)}
        assert exempt >= {"layer.A_log", "layer.dt_bias"} & layer.state_dict().keys()
        assert not twin.train().layer.training


def test_a_hybrid_saves_and_loads(tmp_path):
    pattern = ["FLA:KDA", "path", {"type": "fla:gla", "use_short_conv": True}, "fla:comba", "fla:mamba2"]
    model = make_model(pattern, layer_options={"fla:kda": {"conv_size": 3}, "fla:mamba2": {"num_heads": 4}})
    model.save(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text(), parse_constant=pytest.fail)["mixer_types"]
    assert stored[0].items() >= {"type": "fla:kda", "conv_size": 3, "allow_neg_eigval": False}.items()
    loaded = HybridLM.load(tmp_path)
    assert loaded.config == model.config
    assert loaded.layers[0].mixer.layer.q_conv1d.weight.shape[-1] == 3
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    short = dataclasses.replace(model.config, layer_types="fla:kda*4, path", layer_options=None)
    assert [spec["type"] for spec in short.mixer_types] == ["fla:kda"] * 4 + ["path"]
