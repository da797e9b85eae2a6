"""`import_layer` gives a layer that computes what the peer's own forward does."""

import copy
import importlib
import sys

import pytest
import torch
import torch.nn.functional as F

from seqmix.integrations.weights import import_layer
from seqmix.testing.accuracy import relative_error
from tests.integrations.peers import every_family, make_peer, modeling_module, shake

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
    ("KimiDeltaAttention", {"head_dim": 64}),
    ("GatedDeltaNet2", {"head_dim": 64}),
    ("GatedLinearAttention", {"expand_k": 1}),
    ("Mamba2", {"expand": 1, "state_size": 64, "chunk_size": 16}),
]
# Each of these would cost a GPU more compilations.
MORE_FLA_LAYERS = [
    (
        "KimiDeltaAttention",
        {"head_dim": 8, "num_v_heads": 4, "expand_v": 2, "allow_neg_eigval": True, "lower_bound": -3.0},
    ),
    ("GatedDeltaNet2", {"head_dim": 8, "num_v_heads": 4, "expand_v": 2, "allow_neg_eigval": True}),
    (
        "GatedLinearAttention",
        {"num_kv_heads": 1, "use_short_conv": True, "fuse_norm": False, "gate_logit_normalizer": 4},
    ),
    ("Mamba2", {"expand": 1, "state_size": 8, "chunk_size": 16, "n_groups": 2, "use_conv_bias": False}),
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
    path, fox, delta, gate, kda, kda_gate, gdn2, gla = (
        importlib.import_module(f"fla.ops.{name}")
        for name in (
            "path_attn.naive",
            "forgetting_attn.naive",
            "gated_delta_rule.naive",
            "gated_delta_rule.gate",
            *("kda.naive", "kda.gate", "gdn2.naive", "gla.naive"),
        )
    )

    def unit(x, output_dtype=None):
        return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)

    def norm(self, x, g=None):
        factor = 1 if g is None else g.sigmoid() if self.activation == "sigmoid" else F.silu(g)
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps) * factor

    def group_norm(self, x, z):
        reference = sys.modules[type(self).__module__].rms_norm_ref
        return reference(x, self.weight, None, z, self.eps, self.group_size, self.norm_before_gate)

    def kimi(q, k, v, g, beta, A_log, dt_bias, lower_bound, allow_neg_eigval, **flags):
        assert all(flags[f"use_{step}_in_kernel"] for step in ("qk_l2norm", "gate", "beta_sigmoid"))
        if lower_bound is None:
            g = kda_gate.naive_kda_gate(g, A_log, dt_bias)
        else:
            g = kda_gate.naive_kda_lowerbound_gate(g, A_log, dt_bias, lower_bound)
        return kda.naive_recurrent_kda(unit(q), unit(k), v, g, beta.sigmoid() * (1 + allow_neg_eigval))

    def two_gates(q, k, v, g, b, w, **flags):
        assert flags["use_qk_l2norm_in_kernel"]
        return gdn2.naive_recurrent_gdn2(unit(q), unit(k), v, g, b, w)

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
        (sys.modules["fla.layers.kda"], "chunk_kda", kimi),
        (sys.modules["fla.layers.gdn2"], "chunk_gdn2", two_gates),
        (
            sys.modules["fla.layers.gla"],
            "chunk_gla",
            lambda q, k, v, g, **_: gla.naive_recurrent_gla(q, k, v, g),
        ),
        (sys.modules["fla.layers.mamba2"].RMSNormGated, "forward", group_norm),
    ]:
        monkeypatch.setattr(owner, name, function, raising=False)
    for name in ("swish", "silu"):
        monkeypatch.setitem(sys.modules["fla.layers.gla"].ACT2FN, name, F.silu)


@pytest.mark.parametrize(("name", "options"), FLA_LAYERS + MORE_FLA_LAYERS, ids=str)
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
        ("KimiDeltaAttention", "conv_bias", True),
        ("GatedLinearAttention", "clamp_min", -1.0),
        ("GatedLinearAttention", "use_output_gate", False),
        ("GatedLinearAttention", "elementwise_affine", False),
    ],
)
def test_an_option_that_cannot_be_reproduced_is_named(name, option, value):
    with pytest.raises(ValueError, match=f"{name}'s {option}={value!r}"):
        import_layer(make_fla(name, {option: value}))


@pytest.mark.parametrize(
    ("option", "value"), [("use_bias", True), ("norm_before_gate", True), ("dt_limit", (0.0, 1.0))]
)
def test_an_option_of_mamba2_that_cannot_be_reproduced_is_named(option, value):
    with pytest.raises(ValueError, match=f"Mamba2's {option}="):
        import_layer(make_fla("Mamba2", {"expand": 1, option: value}))


def test_other_activations_are_named():
    theirs = make_fla("GatedDeltaNet", {})
    theirs.o_norm.activation = "sigmoid"
    with pytest.raises(ValueError, match="output_gate_activation='sigmoid'"):
        import_layer(theirs)
    with pytest.raises(ValueError, match="hidden_act='gelu'"):
        import_layer(delta_layer("qwen3_5", hidden_act="gelu"))


def delta_layer(family, **changes):
    return next(x for x in make_peer(family, **changes).modules() if hasattr(x, "conv1d"))


@every_family
def test_transformers_layers_match(family, device):
    theirs = delta_layer(family, rms_norm_eps=1e-2).to(device)
    assert_matches(import_layer(theirs), theirs, torch.randn(2, 70, 32, device=device), 1e-4)


@pytest.mark.parametrize("family", ["bailing_hybrid", "glm5_next"])
def test_layers_with_a_bounded_decay_match(family):
    theirs = delta_layer(family)
    assert_matches(import_layer(theirs), theirs, torch.randn(1, 9, 32), 1e-4)


@pytest.mark.parametrize("groups", [1, 2])
def test_transformers_mamba2_matches(groups):
    module = modeling_module("mamba2")
    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 6, "chunk_size": 8}
    torch.manual_seed(0)
    theirs = shake(module.Mamba2Mixer(module.Mamba2Config(**sizes, n_groups=groups), 0))
    if groups > 1 and not hasattr(theirs.norm, "group_size"):
        with pytest.raises(ValueError, match="n_groups=2"):
            import_layer(theirs)
    else:
        assert_matches(import_layer(theirs), theirs, torch.randn(2, 20, 16), 1e-4)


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
