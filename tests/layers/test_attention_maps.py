"""`attention_maps` and its plot. The law is that weights times values give what `mix` gave."""

import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import seqmix
from benchmarks import swaps
from seqmix.inspection import record_attention_maps
from seqmix.layers import SoftmaxMixer
from tests.layers.manual import manual
from tests.layers.support import HIDDEN, make_kernel_layer, make_layer, unusual_options

TIME = 11  # more than a head's channels
MASK = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 1], [1] * 7 + [0] * 4]).bool()
BOUNDS = torch.tensor([0, 4, 4, 9])


class Differential(SoftmaxMixer):
    """Two calls of an op, on values that are not called "v"."""

    def project_in(self, x, context):
        return dict(zip("abc", super().project_in(x, context).values(), strict=True))

    def mix(self, heads, context):
        q, k, v = heads.values()
        return context.attention(q, k, v) - 0.5 * context.attention(k, q, v)


class Activated(SoftmaxMixer):
    """Its recurrence takes values that `mix` has made."""

    def mix(self, heads, context):
        inputs = heads["q"], heads["k"], F.silu(heads["v"]), F.logsigmoid(heads["k"])
        return context.recurrence(manual().scan, *inputs, state_shape=(2, self.head_dim, self.head_dim))


def layer_of(name):
    if name in seqmix.layer_types():
        return make_layer(name, **unusual_options(name))
    torch.manual_seed(0)
    return (globals().get(name) or getattr(manual(), name))(HIDDEN, 2, head_dim=6).double()


def inputs(rows=2, **factory):
    return torch.randn(rows, TIME, HIDDEN, generator=torch.Generator().manual_seed(0)).double().to(**factory)


def mixed_by(layer, x):
    with mock.patch.object(layer, "project_out", wraps=layer.project_out) as project_out:
        layer(x)
    return project_out.call_args.args[0]


def product(found):
    return torch.einsum("bhts,bshd->bthd", found.weights, found.values)


def hybrid(types="path_fox,tape,delta_product"):
    torch.manual_seed(0)
    sizes = {"vocab_size": 9, "hidden_size": 16, "num_heads": 2, "num_layers": 3}
    return seqmix.HybridLM(seqmix.HybridConfig(**sizes, layer_types=types)).double(), torch.randint(
        9, (2, TIME)
    )


@pytest.mark.parametrize(
    "name", [*seqmix.layer_types(), "MyGLA", "CappedAttention", "Differential", "Activated"]
)
def test_weights_times_values_are_what_each_document_gets_alone(name):
    layer, x, token = layer_of(name), inputs(), torch.arange(TIME)
    layouts = [
        (x, {}, [(0, token >= 0), (1, token >= 0)]),
        (x.masked_fill(~MASK[..., None], torch.nan), {"attention_mask": MASK}, list(enumerate(MASK))),
        (x[:1], {"cu_seqlens": BOUNDS}, [(0, token < 4), (0, (token >= 4) & (token < 9))]),
    ]
    for given, keywords, documents in layouts:
        [found] = seqmix.attention_maps(layer, given, **keywords)
        wanted, visible = torch.zeros_like(product(found)), torch.zeros(len(given), TIME, TIME).bool()
        for row, own in documents:
            wanted[row, own] = mixed_by(layer, x[row, own][None])[0, ..., : wanted.shape[-1]]
            visible[row] |= (own[:, None] & own).tril()
        torch.testing.assert_close(product(found), wanted, atol=1e-12, rtol=1e-9)
        on_tokens = found.weights.unflatten(-1, (TIME, -1)).abs().sum((1, -1))
        assert torch.equal(on_tokens > 0, visible)


def test_fox_weights_are_the_softmax_and_the_gate_is_the_layers():
    layer, x = make_layer("fox"), inputs()
    [found] = seqmix.attention_maps(layer, x)
    q, k = (proj(x).unflatten(-1, (2, -1)).transpose(1, 2) for proj in (layer.q_proj, layer.k_proj))
    g = F.logsigmoid(layer.f_proj(x))
    total = g.cumsum(1).mT
    logits = q @ k.mT / layer.head_dim**0.5 + total[..., None] - total[..., None, :]
    future = torch.ones(TIME, TIME).triu(1).bool()
    torch.testing.assert_close(found.weights, logits.masked_fill(future, -torch.inf).softmax(-1))
    torch.testing.assert_close(found.g, g)
    assert found.beta is None


def test_beta_is_laid_out_by_key_and_query_head():
    x = inputs()
    layer = make_layer("path", num_kv_heads=1)
    [found] = seqmix.attention_maps(layer, x, attention_mask=MASK)
    torch.testing.assert_close(
        found.beta, (2 * layer.bt_proj(x).sigmoid() * MASK[..., None]).expand(-1, -1, 2)
    )
    layer = make_layer("delta_product")
    [found] = seqmix.attention_maps(layer, x, attention_mask=MASK)
    by_head = (layer.b_proj(x).sigmoid() * MASK[..., None]).unflatten(-1, (2, layer.num_steps))
    torch.testing.assert_close(found.beta, by_head.mT.flatten(1, 2))


def test_a_mix_that_is_no_weighted_sum_has_no_weights():
    [found] = seqmix.attention_maps(layer_of("RunningSum"), inputs())
    assert (found.weights, found.values) == (None, None)
    with pytest.raises(ValueError, match="none of the maps has weights"):
        seqmix.plot_attention_maps(found)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["rope", "path_fox", "tape", "gated_deltanet"])
def test_it_works_under_autocast_and_on_the_devices_backend(name, dtype, device):
    layer = make_kernel_layer(name, device).float()
    x = torch.randn(2, 70, layer.hidden_size, device=device)
    with torch.autocast(device.type, dtype=torch.bfloat16, enabled=dtype == torch.bfloat16):
        [found], mixed = seqmix.attention_maps(layer, x), mixed_by(layer, x)
    wanted = mixed[..., : found.values.shape[-1]]
    assert (product(found) - wanted).norm() < (1e-2 if dtype == torch.bfloat16 else 1e-5) * wanted.norm()


def test_a_model_gives_its_layers_in_order_with_an_empty_cache_too():
    model, ids = hybrid()
    maps, cache = seqmix.attention_maps(model, ids, attention_mask=MASK), model.new_cache(2)
    assert [one.name for one in maps] == [f"layers.{i}.mixer" for i in range(3)]
    for one, cached in zip(
        maps, seqmix.attention_maps(model, ids, attention_mask=MASK, cache=cache), strict=True
    ):
        torch.testing.assert_close(cached.weights, one.weights)
    with pytest.raises(ValueError, match=r"the cache holds earlier tokens.*use_cache=False"):
        seqmix.attention_maps(model, ids, cache=cache)
    model(ids, cache=cache)  # Nothing is left watching, or broken.
    assert [one.weights.shape for one in seqmix.attention_maps(model, ids[:, :0])] == [(2, 2, 0, 0)] * 3


def test_any_module_may_hold_the_layers_and_call_one_twice():
    layer, x = make_layer("path"), inputs()
    first, second = seqmix.attention_maps(torch.compile(nn.Sequential(layer, layer), fullgraph=True), x)
    torch.testing.assert_close(product(first), mixed_by(layer, x))
    torch.testing.assert_close(product(second), mixed_by(layer, layer(x)))
    with pytest.raises(ValueError, match="this Linear holds no seqmix layer"):
        seqmix.attention_maps(layer.q_proj, x)


def test_recording_changes_no_gradient_under_dropout_and_checkpointing():
    layer, x = make_layer("nope"), inputs().requires_grad_()
    layer.q_proj = nn.Sequential(nn.Dropout(), layer.q_proj)
    torch.manual_seed(0)
    plain = layer(x)
    torch.manual_seed(0)
    with record_attention_maps(layer) as maps:
        recorded = checkpoint(layer, x, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (plain, recorded)))
    torch.testing.assert_close(layer.o_proj(product(maps[0]).flatten(2)), plain)


def test_the_plot_shows_the_weights_and_the_gates(tmp_path, monkeypatch):
    pyplot = pytest.importorskip("matplotlib.pyplot")
    model, ids = hybrid()
    maps = seqmix.attention_maps(model, ids)
    figure = seqmix.plot_attention_maps(maps, row=1, heads=[1], tokens=["$_$"] * TIME)
    figure.savefig(tmp_path / "maps.png", dpi=20)
    pyplot.close(figure)
    images = [image.get_array().data for axes in figure.axes for image in axes.images]
    torch.testing.assert_close([*map(torch.tensor, images)], [one.weights[1, 1].float() for one in maps])
    curves = [torch.tensor(line.get_ydata()) for axes in figure.axes for line in axes.lines]
    wanted = maps[0].beta, maps[0].g.exp(), maps[2].beta
    torch.testing.assert_close(curves, [x[1, :, 1].float() for x in wanted])

    for keywords in ({"row": 2}, {"heads": [2]}, {"tokens": ["a"]}):
        with pytest.raises(ValueError, match=f"{next(iter(keywords))} must"):
            seqmix.plot_attention_maps(maps, **keywords)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ModuleNotFoundError, match=r"seqmix\[plot\]"):
        seqmix.plot_attention_maps(maps)


def test_the_manuals_script_plays_by_its_rules_and_draws(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    answers = [swaps.TOKENS[index] for index in swaps.answers(swaps.EXAMPLE) if index != swaps.UNSCORED]
    assert "".join(answers) == "ABADBAAB"
    swaps.main(["--steps", "1", "--games", "4", "--out", str(tmp_path / "swaps.png")])
    assert "path: " in capsys.readouterr().out
    assert (tmp_path / "swaps.png").read_bytes().startswith(b"\x89PNG")
