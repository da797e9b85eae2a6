"""Each built-in layer against its equations, written out here token by token with nothing from seqmix."""

import math

import pytest
import torch
import torch.nn.functional as F

import seqmix
from tests.layers.support import HIDDEN, assert_same, make_layer, noise, outcome, unusual_options

# tape is in test_positions.py, since its equations span a block.
SOFTMAX, DELTA = ["rope", "nope", "alibi", "fox"], ["deltanet", "gated_deltanet", "delta_product"]
BUILT_IN = ["path", "path_fox", *SOFTMAX, *DELTA]


def convolve(x, weight):
    width = weight.shape[-1]
    rows = [
        sum(weight[:, 0, -1 - lag] * x[t - lag] for lag in range(min(width, t + 1))) for t in range(len(x))
    ]
    return F.silu(torch.stack(rows))


def unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def rms_norm(x, weight, eps):
    return weight * x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


def linear(p, x, name):
    return x @ p[f"{name}.weight"].T + p.get(f"{name}.bias", 0)


def project(p, x, head_dim, norm_eps=1e-5, head_v_dim=None, zero_centered_norm=False, **_):
    def heads(n):
        y = linear(p, x, f"{n}_proj")
        if (weight := p.get(f"{n}_norm.weight", p.get(f"maybe_{n}_norm.weight"))) is not None:
            y = rms_norm(y.view(len(x), -1, len(weight)), weight + zero_centered_norm, norm_eps)
        return y.view(len(x), -1, head_v_dim if n == "v" and head_v_dim else head_dim)

    return map(heads, "qkv")


def attend(p, q, k, v, g, carry, window=None, scale=None, softcap=None, **_):
    """`carry(query, j, head)` takes a query from token `j` back to the one before."""
    out = []
    for i in range(len(q)):
        for head in range(q.shape[1]):
            shared = head // (q.shape[1] // k.shape[1])
            keys = [j for j in range(i, -1, -1) if window is None or i - j < window]
            query, gate, logits = q[i, head], 0, []
            for j in keys:
                product = k[j, shared] @ query * (scale or len(query) ** -0.5)
                logits.append((softcap * (product / softcap).tanh() if softcap else product) + gate)
                query, gate = carry(query, j, shared), gate + g[j, head]
            logits += [p["sinks"][head]] if "sinks" in p else []
            out.append(torch.stack(logits).softmax(0)[: len(keys)] @ v[keys, shared])
    return torch.cat(out).view(len(q), -1)


def output(name, p, x, out, output_gate=False, **_):
    gate = torch.sigmoid(linear(p, x, "g_proj" if name == "fox" else "o_gate_proj")) if output_gate else 1
    return linear(p, out * gate, "o_proj")


def forget_gate(p, x, name):
    return torch.sigmoid(x @ p[f"{name}.weight"].T + p[f"{name}.bias"]).log()


def plain_path(name, p, x, head_dim=8, scale_gate=False, **options):
    q, k, v = project(p, x, head_dim, **options)
    w_map = p["w_proj.weight"] if "w_proj.weight" in p else p["w_proj.1.weight"] @ p["w_proj.0.weight"]
    w = unit(convolve(x @ w_map.T, p["w_conv1d.weight"]).view(k.shape))
    beta = 2 * torch.sigmoid(x @ p["bt_proj.weight"].T + p["bt_proj.bias"])
    g = forget_gate(p, x, "g_proj") if name == "path_fox" else torch.zeros_like(q[..., 0])

    def reflect(query, j, head):
        return query - beta[j, head] * w[j, head] * (w[j, head] @ query)

    out = attend(p, q, k, v, g / head_dim**0.5 if scale_gate else g, reflect, **options)
    return output(name, p, x, out, **options)


def plain_softmax(name, p, x, head_dim=8, rope_base=1e4, rope_fraction=1, **options):
    q, k, v = project(p, x, head_dim, **options)
    g, turn = torch.zeros_like(q[..., 0]), torch.eye(head_dim, dtype=x.dtype)
    if name == "fox":
        g = forget_gate(p, x, "f_proj")
    if name == "alibi":
        g = g - torch.tensor({2: [2**-4, 2**-8], 4: [2**-2, 2**-4, 2**-6, 2**-8]}[q.shape[1]])
    pairs = round(head_dim * rope_fraction) // 2 if name == "rope" else 0
    for m in range(pairs):
        cos, sin, n = math.cos(rope_base ** (-m / pairs)), math.sin(rope_base ** (-m / pairs)), m + pairs
        turn[m, m], turn[m, n], turn[n, m], turn[n, n] = cos, -sin, sin, cos
    out = attend(p, q, k, v, g, lambda query, j, head: turn @ query, **options)
    return output(name, p, x, out, **options)


def plain_delta(name, p, x, head_dim=8, head_v_dim=8, allow_neg_eigval=False, norm_eps=1e-5, **options):
    length, gated = len(x), name == "gated_deltanet" or options.get("forget_gate")
    steps = options.get("num_steps", 2 if name == "delta_product" else 1)
    q, k, v = (convolve(x @ p[f"{n}_proj.weight"].T, p[f"{n}_conv1d.weight"]) for n in "qkv")
    q, k = unit(q.view(length, -1, head_dim)), unit(k.view(length, -1, steps, head_dim))
    v = v.view(length, -1, steps, head_v_dim)
    beta = torch.sigmoid(x @ p["b_proj.weight"].T).view(length, -1, steps) * (2 if allow_neg_eigval else 1)
    g = torch.zeros_like(beta[..., 0])
    if gated:
        g = -p["A_log"].exp() * (x @ p["a_proj.weight"].T + p["dt_bias"]).exp().log1p()
    out = torch.zeros_like(v[:, :, 0])
    for head in range(v.shape[1]):
        shared = head // (v.shape[1] // k.shape[1])
        state = x.new_zeros(head_dim, head_v_dim)
        for t in range(length):
            state = g[t, head].exp() * state
            for key, value, strength in zip(k[t, shared], v[t, head], beta[t, head], strict=True):
                state = state + strength * torch.outer(key, value - key @ state)
            out[t, head] = q[t, shared] @ state / head_dim**0.5
    out = rms_norm(out, p["o_norm.weight"], norm_eps).view(length, -1)
    return (out * F.silu(x @ p["g_proj.weight"].T) if gated else out) @ p["o_proj.weight"].T


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(pytest.param(name, {}, id=name) for name in BUILT_IN),
        *(pytest.param(name, unusual_options(name), id=f"{name} with every option") for name in BUILT_IN),
        ("path", {"qk_norm": "full", "bias": "qkv", "num_kv_heads": 1}),
    ],
)
def test_layer_follows_its_equations(name, options):
    options = dict(options)
    options.pop("rope_scaling", None)  # test_positions.py compares it with transformers'
    if "window" in options:
        options |= {"window": 4, "num_kv_heads": 2, "num_heads": 4}
    layer = make_layer(name, backend="reference", **options)
    plain = plain_softmax if name in SOFTMAX else plain_delta if name in DELTA else plain_path

    def by_the_equations(x):
        return torch.stack([plain(name, dict(layer.named_parameters()), row, **options) for row in x])

    x = noise(2, 9, HIDDEN, like=layer)
    assert_same(outcome(layer, x), outcome(layer, x, by_the_equations))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["path", "path_fox", "alibi", "fox", *DELTA])
def test_gates_and_reflections_reach_the_op_in_full_precision(name, dtype, monkeypatch):
    seen = {}

    def path_attention(q, k, v, w, beta, *, g, **_):
        seen.update(w=w, beta=beta, g=g)
        return v

    def attention(q, k, v, *, g, **_):
        seen.update(g=g)
        return v

    def delta_rule(q, k, v, *, beta, g, **_):
        seen.update(beta=beta, g=g)
        return v, None

    monkeypatch.setattr(seqmix.ops, "path_attention", path_attention)
    monkeypatch.setattr(seqmix.ops, "attention", attention)
    monkeypatch.setattr(seqmix.ops, "delta_rule", delta_rule)
    layer = make_layer(name, dtype=dtype)
    assert layer(noise(1, 5, HIDDEN, like=layer)).dtype == dtype
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    assert {tensor.dtype for tensor in seen.values() if tensor is not None} == {wide}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "ours", "peer", "theirs"),
    [
        ("path", {}, "PaTHAttention", {}),
        (
            "path_fox",
            {"num_kv_heads": 1, "qk_norm": True, "w_rank": None},
            "PaTHAttention",
            {"num_kv_heads": 1, "use_qk_norm": True, "use_low_rank_w": False, "use_forget_gate": True},
        ),
        ("fox", {"output_gate": True}, "ForgettingAttention", {"use_output_gate": True}),
        ("deltanet", {}, "DeltaNet", {}),
        (
            "gated_deltanet",
            {"num_v_heads": 4, "head_v_dim": 64},
            "GatedDeltaNet",
            {"num_v_heads": 4, "head_dim": 32},
        ),
    ],
)
def test_parameters_have_the_names_and_shapes_of_flash_linear_attention(name, ours, peer, theirs):
    peer_layer = getattr(pytest.importorskip("fla.layers"), peer)(hidden_size=64, num_heads=2, **theirs)
    shapes = {key: tensor.shape for key, tensor in seqmix.build(name, 64, 2, **ours).state_dict().items()}
    assert shapes == {key: tensor.shape for key, tensor in peer_layer.state_dict().items()}


def test_forget_gate_starts_with_no_bias():
    layer = seqmix.build("path_fox", HIDDEN, 2)
    assert not layer.g_proj.bias.any()
    torch.nn.init.ones_(layer.g_proj.bias)
    layer.reset_parameters()
    assert not layer.g_proj.bias.any()
