"""`import_layer` gives a layer that computes what the peer's own forward does."""

import copy
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F

from seqmix.integrations.weights import import_layer
from seqmix.testing.accuracy import relative_error
from tests.integrations.peers import every_family, make_peer, shake

pytestmark = [
    pytest.mark.xdist_group("fla"),
    pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore:ShortConvolution is crucial"),
]

FLA_LAYERS = [
    ("PaTHAttention", {}),
    ("PaTHAttention", {"use_forget_gate": True}),
    (
        "PaTHAttention",
        {
            "use_forget_gate": True,
            "num_kv_heads": 1,
            "use_qk_norm": True,
            "use_low_rank_w": False,
            "conv_size": 2,
        },
    ),
    ("ForgettingAttention", {}),
    ("ForgettingAttention", {"num_kv_heads": 1, "use_output_gate": True}),
    ("DeltaNet", {}),
    (
        "DeltaNet",
        {"expand_k": 0.5, "expand_v": 2, "conv_size": 2, "allow_neg_eigval": True, "norm_eps": 1e-2},
    ),
    ("DeltaNet", {"use_short_conv": False}),
    ("GatedDeltaNet", {"head_dim": 64}),
    (
        "GatedDeltaNet",
        {"head_dim": 64, "num_v_heads": 4, "expand_v": 1, "allow_neg_eigval": True, "norm_eps": 1e-2},
    ),
    ("GatedDeltaNet", {"head_dim": 64, "use_short_conv": False}),
]
every_fla_layer = pytest.mark.parametrize(("name", "options"), FLA_LAYERS, ids=str)


def make_fla(name, options):
    layers = pytest.importorskip("fla.layers")
    torch.manual_seed(0)
    return shake(getattr(layers, name)(hidden_size=128, num_heads=2, **options))


def output_and_gradient(call, x):
    x = x.detach().requires_grad_()
    y = call(x)
    return y, *torch.autograd.grad(y, x, torch.linspace(-50, 50, y.numel()).sin().view_as(y).to(y))


def assert_matches(ours, theirs, x, budget):
    for actual, expected in zip(output_and_gradient(ours, x), output_and_gradient(theirs, x), strict=True):
        assert relative_error(actual, expected) < budget


@pytest.fixture
def fla_without_kernels(monkeypatch):
    """flash-linear-attention's layer code, with its reference functions or plain torch for each kernel."""
    layers, modules = pytest.importorskip("fla.layers"), pytest.importorskip("fla.modules")
    path, fox, delta, gate = (
        importlib.import_module(f"fla.ops.{name}")
        for name in (
            "path_attn.naive",
            "forgetting_attn.naive",
            "gated_delta_rule.naive",
            "gated_delta_rule.gate",
        )
    )

    def unit(x, output_dtype=None):
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

    def norm(self, x, g=None):
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps) * (1 if g is None else F.silu(g))

    def convolve(self, x, **unused):
        assert self.activation == "silu"
        return F.silu(torch.nn.Conv1d.forward(self, x.mT)[..., : x.shape[1]].mT), None

    def path_attention(q, k, v, w, beta, g, cu_seqlens):
        g = torch.zeros_like(q[..., 0]) if g is None else g
        return path.naive_path_attn(q, k, v, w, beta, g, scale=q.shape[-1] ** -0.5), None

    def delta_rule(q, k, v, beta, g=None, **flags):
        assert flags["use_qk_l2norm_in_kernel"]
        q, k = (unit(x).repeat_interleave(v.shape[2] // x.shape[2], dim=2) for x in (q, k))
        if flags.get("use_gate_in_kernel"):
            g = gate.naive_gdn_gate(g, flags["A_log"], flags["dt_bias"])
        if flags.get("use_beta_sigmoid_in_kernel"):
            beta = beta.sigmoid() * (2 if flags["allow_neg_eigval"] else 1)
        return delta.naive_recurrent_gated_delta_rule(q, k, v, beta=beta, g=0 * beta if g is None else g)

    for owner, name, function in [
        (modules.RMSNorm, "forward", norm),
        (modules.FusedRMSNormGated, "forward", norm),
        (modules.ShortConvolution, "forward", convolve),
        (layers.GatedDeltaNet, "_use_fused_qkv_conv", lambda *arguments, **keywords: False),
        (sys.modules["fla.layers.path_attn"], "l2_norm", unit),
        (sys.modules["fla.layers.path_attn"], "parallel_path_attn", path_attention),
        (
            sys.modules["fla.layers.forgetting_attn"],
            "parallel_forgetting_attn",
            lambda *qkvg, cu_seqlens: fox.naive_forgetting_attn(*qkvg),
        ),
        (sys.modules["fla.layers.delta_net"], "chunk_delta_rule", delta_rule),
        (sys.modules["fla.layers.gated_deltanet"], "chunk_gated_delta_rule", delta_rule),
    ]:
        monkeypatch.setattr(owner, name, function, raising=False)


@every_fla_layer
def test_fla_layers_match_on_their_references(name, options, fla_without_kernels):
    theirs = make_fla(name, options)
    assert_matches(import_layer(theirs), lambda x: theirs(x)[0], torch.randn(1, 70, 128), 1e-5)


@pytest.mark.gpu
@every_fla_layer
def test_fla_layers_match_on_their_kernels(name, options, monkeypatch, untuned):
    """Outputs only: it refuses some backward passes on Hopper under Triton 3.6."""
    monkeypatch.setenv("FLA_FLASH_QLA", "0")
    theirs = make_fla(name, options).cuda().bfloat16()
    x = torch.randn(2, 200, 128).cuda().bfloat16()
    with torch.no_grad():
        assert relative_error(import_layer(theirs, backend="triton")(x), theirs(x)[0]) < 2e-2


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("PaTHAttention", "use_w_shortconv", False),
        ("PaTHAttention", "conv_bias", True),
        ("ForgettingAttention", "qkv_bias", True),
        ("ForgettingAttention", "qk_norm", True),
        ("ForgettingAttention", "window_size", 8),
        ("DeltaNet", "use_beta", False),
        ("DeltaNet", "use_gate", True),
        ("DeltaNet", "conv_bias", True),
        ("DeltaNet", "qk_activation", "relu"),
        ("DeltaNet", "qk_norm", "sum"),
        ("GatedDeltaNet", "use_gate", False),
        ("GatedDeltaNet", "conv_bias", True),
    ],
)
def test_an_option_that_cannot_be_reproduced_is_named(name, option, value):
    with pytest.raises(ValueError, match=f"{name}'s {option}={value!r}"):
        import_layer(make_fla(name, {option: value}))


def test_other_activations_are_named():
    theirs = make_fla("GatedDeltaNet", {})
    theirs.o_norm.activation = "sigmoid"
    with pytest.raises(ValueError, match="output_gate_activation='sigmoid'"):
        import_layer(theirs)
    with pytest.raises(ValueError, match="hidden_act='gelu'"):
        import_layer(delta_layer("qwen3_5", hidden_act="gelu"))


def delta_layer(family, **changes):
    return make_peer(family, **changes).model.layers[0].linear_attn


@every_family
def test_transformers_layers_match(family, device):
    theirs = delta_layer(family, rms_norm_eps=1e-2).to(device)
    assert_matches(import_layer(theirs), theirs, torch.randn(2, 70, 32, device=device), 1e-4)


def test_olmo_hybrid_without_negative_eigenvalues_matches():
    theirs = delta_layer("olmo_hybrid", linear_allow_neg_eigval=False)
    assert_matches(import_layer(theirs), theirs, torch.randn(1, 9, 32), 1e-4)


def test_the_copy_is_independent_and_keeps_dtypes():
    theirs = delta_layer("qwen3_next").bfloat16().eval()
    theirs.A_log.data = theirs.A_log.float()
    before = copy.deepcopy(theirs.state_dict())
    ours = import_layer(theirs, backend="reference")
    assert (ours.A_log.dtype, ours.q_proj.weight.dtype) == (torch.float32, torch.bfloat16)
    assert (ours.backend, ours.training, ours.A_log._no_weight_decay) == ("reference", False, True)
    assert all(weight.requires_grad and weight.is_contiguous() for weight in ours.parameters())
    ours.reset_parameters()
    torch.testing.assert_close(theirs.state_dict(), before, rtol=0, atol=0)


def test_an_unknown_or_altered_module_is_refused():
    with pytest.raises(TypeError, match=r"must be one of fla\.PaTHAttention, .*; got torch\.Linear"):
        import_layer(torch.nn.Linear(2, 2))
    theirs = delta_layer("qwen3_5")
    theirs.out_proj.bias = torch.nn.Parameter(torch.ones(32))
    with pytest.raises(ValueError, match=r"out_proj\.bias is not part of"):
        import_layer(theirs)
    theirs.in_proj_qkv = torch.nn.Sequential(theirs.in_proj_qkv)
    with pytest.raises(ValueError, match=r"in_proj_qkv\.weight must be a plain tensor"):
        import_layer(theirs)
