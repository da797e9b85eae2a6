"""`t5`, `fire`, `xpos` and `randpe` against their definitions, written out with a full matrix in float64."""

import copy
import math
from fractions import Fraction

import pytest
import torch
from torch.nn.attention import flex_attention

import seqmix
from seqmix.layers import flex
from seqmix.testing.accuracy import relative_error
from seqmix.testing.driver import Driver
from seqmix.testing.training import BF16_BUDGET
from tests.layers.support import HIDDEN, assert_same, make_kernel_layer, make_layer, noise, outcome

OPTIONS = {
    "t5": {"num_buckets": 7, "max_distance": 20},
    "fire": {"mlp_width": 7, "threshold": 40.0},
    "xpos": {"scale_base": 16.0},
}


def bucket(layer, n):
    """The largest `k` with `k <= wide * log(n / exact) / log(max_distance / exact)`, in whole numbers."""
    exact = layer.num_buckets // 2
    wide, ratio = layer.num_buckets - exact, Fraction(layer.max_distance, exact)
    return n if n < exact else exact + max(k for k in range(wide) if ratio**k <= Fraction(n, exact) ** wide)


def t5_bias(layer, i, n):
    buckets = torch.tensor([bucket(layer, n) for n in range(layer.max_distance + 1)], device=n.device)
    return layer.relative_bias[:, buckets[n.clamp(max=layer.max_distance)]]


def fire_bias(layer, i, n):
    def psi(x):
        return torch.log(1 + (layer.c * x).abs())

    u = psi(n) / psi(torch.maximum((layer.threshold_gain * layer.threshold).abs(), i))
    return torch.einsum(
        "hm,tsm->hts", layer.mlp_out, torch.relu(u[..., None] * layer.mlp_in + layer.mlp_bias)
    )


def defined(name, layer, x, positions=None, last=None):
    """The output for one document, or for its `last` tokens."""
    tokens, d = torch.arange(x.shape[1], device=x.device), layer.head_dim
    q, k, v = (proj(x).unflatten(-1, (-1, d)) for proj in (layer.q_proj, layer.k_proj, layer.v_proj))
    i = tokens[-(last or len(tokens)) :]
    positions = tokens if positions is None else positions
    q, n = q[:, i], (positions[i, None] - positions).clamp(min=0)
    if name in ("xpos", "randpe"):
        m = torch.arange(d // 2, device=x.device).double()
        factor = torch.exp(1j * n[..., None] * 10000 ** (-2 * m / d))
        if name == "xpos":
            factor = factor * ((2 * m + 0.4 * d) / (1.4 * d)) ** (n[..., None].double() / layer.scale_base)
        q, k = (torch.complex(*x.chunk(2, -1)) for x in (q, k))
        logits = torch.einsum("bthm,tsm,bshm->bhts", q, factor, k.conj()).real / math.sqrt(d)
    else:
        bias = {"t5": t5_bias, "fire": fire_bias}[name](layer, i[:, None], n)
        logits = torch.einsum("bthd,bshd->bhts", q, k) / math.sqrt(d) + bias
    weights = logits.masked_fill(tokens > i[:, None], -torch.inf).softmax(-1)
    return layer.o_proj(torch.einsum("bhts,bshd->bthd", weights, v).flatten(2))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("is_default", [True, False])
def test_it_is_its_definition(name, is_default):
    """Over two blocks of queries, and for `xpos` three runs."""
    layer = make_layer(name, **{} if is_default else OPTIONS[name])
    x = noise(1, 300, HIDDEN, like=layer)
    assert_same(outcome(layer, x), outcome(layer, x, lambda x: defined(name, layer, x)))


def test_fire_with_units_that_never_switch():
    layer = make_layer("fire", mlp_width=6)
    layer.mlp_in.data[:5] = torch.tensor([0.0, 0.0, -0.0, -0.0, 0.0])
    layer.mlp_bias.data[:5] = torch.tensor([0.5, -0.5, 0.5, -0.5, 0.0])
    x = noise(1, 20, HIDDEN, like=layer)
    torch.testing.assert_close(layer(x), defined("fire", layer, x))


@pytest.mark.parametrize("name", OPTIONS)
def test_the_softmax_options_apply(name):
    """With no bias and no fading, each is the plain type."""
    options = {"num_kv_heads": 1, "window": 5, "scale": 0.7, "sinks": True, "softcap": 1.5}
    plain = make_layer("rope" if name == "xpos" else "nope", **options)
    layer = make_layer(name, **options | ({"scale_base": 1e15} if name == "xpos" else {}))
    for parameter in layer.parameters():
        parameter.data.zero_()
    layer.load_state_dict(plain.state_dict(), strict=False)
    x = noise(2, 12, HIDDEN, like=layer)
    torch.testing.assert_close(layer(x), plain(x))


def test_xpos_is_right_far_into_a_cache():
    """At this `scale_base` factors taken from position 0 would overflow float64."""
    layer = make_layer("xpos", scale_base=1.0)
    x, cache = noise(1, 700, HIDDEN, like=layer), layer.new_cache(1)
    y = [layer(part, cache=cache) for part in x.split([680, 19, 1], 1)]
    torch.testing.assert_close(torch.cat(y, 1)[:, -30:], defined("xpos", layer, x, last=30))


def test_randpe_is_rope_at_a_sorted_sample_for_each_document():
    layer, sizes = make_layer("randpe", max_positions=12).train(), [5, 0, 14, 3]
    x = noise(1, 22, HIDDEN, like=layer)
    torch.manual_seed(3)
    order = torch.cat([torch.rand(12).argsort(), torch.arange(12, 14)])

    def alone(x):
        parts = [part for part in x.split(sizes, 1) if part.numel()]
        return torch.cat([defined("randpe", layer, y, order[: y.shape[1]].sort().values) for y in parts], 1)

    torch.manual_seed(3)
    assert_same(outcome(layer, x, cu_seqlens=torch.tensor([0, 5, 5, 19, 22])), outcome(layer, x, alone))


def test_randpe_draws_only_in_training_without_a_cache():
    layer = make_layer("randpe")
    x, state = noise(1, 9, HIDDEN, like=layer), torch.get_rng_state()
    for y in (layer.eval()(x), layer.train()(x, cache=layer.new_cache(1))):
        torch.testing.assert_close(y, defined("randpe", layer, x))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_map_of_randpe_in_training_is_that_of_the_call():
    layer = make_layer("randpe").train()
    with seqmix.inspection.record_attention_maps(layer) as maps:
        y = layer(noise(1, 9, HIDDEN, like=layer))
    mixed = torch.einsum("bhts,bshd->bthd", maps[0].weights, maps[0].values)
    torch.testing.assert_close(layer.o_proj(mixed.flatten(2)), y)


def test_a_window_survives_rollbacks_once_its_ring_has_gone_round():
    driver = Driver(make_layer("t5", window=4), 2, max_rollback=3)
    driver.feed_counts(2, 0)
    for tokens in (3, 20, 3):
        driver.feed(tokens)
        driver.rollback([3, 1])
        driver.feed(1)


@pytest.mark.parametrize(("start", "tokens"), [(0, 700), (300, 700), (256, 512)])
def test_flex_attention_is_told_every_block(start, tokens):
    token = torch.arange(tokens)
    first = torch.maximum(token - 399, 130 * (token >= 130))[start:]
    sees = (token <= token[start:, None]) & (token >= first[:, None])
    blocks = [row.split(128, 1) for row in sees.split(128)]
    some, some_list, full, full_list = (x[0, 0].tolist() for x in flex._key_blocks(first, tokens))
    for index, row in enumerate(blocks):
        partly, fully = some_list[index][: some[index]], full_list[index][: full[index]]
        assert sorted(partly + fully) == [key for key, tile in enumerate(row) if tile.any()]
        assert all(row[key].all() for key in fully)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_flex_attention_traces_to_the_same_results(name, monkeypatch):
    """A CPU has no kernel for its backward, but can run the graphs that a GPU would compile."""
    layer = make_layer(name, num_kv_heads=1, window=90, sinks=True, softcap=1.5, **OPTIONS[name])
    x, bounds = noise(1, 200, HIDDEN, like=layer), torch.tensor([0, 30, 190])
    expected = outcome(layer, x, cu_seqlens=bounds)
    traced = torch.compile(flex_attention.flex_attention, fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(flex, "applies", lambda *_: True)
    monkeypatch.setattr(flex, "_compile", lambda: traced)
    assert_same(outcome(layer, x, cu_seqlens=bounds), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["t5", "fire"])
def test_long_rows_train_on_flex_attention(name):
    layer = make_kernel_layer(name, "cuda", num_heads=4, num_kv_heads=2, dtype=torch.bfloat16)
    x, bounds = noise(1, 16384, HIDDEN, like=layer), torch.tensor([0, 700, 16300], device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = outcome(layer, x, cu_seqlens=bounds)
    # One head's logits in bf16 would take twice this.
    assert torch.cuda.max_memory_allocated() - before < 16384**2
    exact = copy.deepcopy(layer).double()
    assert_same(actual, outcome(exact, x.double(), cu_seqlens=bounds), BF16_BUDGET)
    if name == "t5":  # A second length compiles again, for any length.
        assert_same(outcome(layer, x[:, :1500]), outcome(exact, x[:, :1500].double()), BF16_BUDGET)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_xpos_is_right_at_65536_tokens_in_bfloat16(backend):
    layer = make_kernel_layer("xpos", "cuda", dtype=torch.bfloat16, backend=backend)
    layer.q_proj.weight.data *= 8  # so that the weights are far from even
    x = noise(1, 65536 if backend == "auto" else 4500, HIDDEN, like=layer)
    actual = outcome(layer, x)
    assert all(found.isfinite().all() for found in actual.values())
    with torch.no_grad():
        for stop in (64, 4500, x.shape[1]):
            exact = defined("xpos", layer.double(), x[:, :stop].double(), last=32)
            assert relative_error(actual["output"][:, stop - 32 : stop], exact) < 2e-2
