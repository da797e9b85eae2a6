"""RoPE's frequencies and rotation, ALiBi's slopes, and TAPE's stream."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import seqmix
from seqmix.layers import MixContext, RotaryEmbedding
from seqmix.ops.rope.api import rotate
from seqmix.testing.accuracy import differentiate, relative_error
from tests.layers.support import HIDDEN, assert_same, make_layer, noise, outcome, unusual_options

CPU = torch.device("cpu")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 8.0}


@pytest.mark.parametrize("fraction", [1.0, 0.5])
@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.5, "truncate": False},
        YARN | {"original_max_position_embeddings": 16},
        LLAMA3,
        {"rope_type": "linear", "factor": 3.0},
    ],
)
def test_scaled_frequencies_are_transformers(scaling, fraction):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = scaling | {"rope_theta": 5e4, "partial_rotary_factor": fraction}
    config = LlamaConfig(head_dim=64, max_position_embeddings=8192, rope_parameters=parameters)
    theta, gain = ROPE_INIT_FUNCTIONS[scaling["rope_type"]](config)
    ours = RotaryEmbedding(64, rope_base=5e4, rope_fraction=fraction, rope_scaling=scaling)
    torch.testing.assert_close(ours.frequencies(CPU).float(), theta, rtol=2e-6, atol=0)
    assert ours.gain == pytest.approx(gain)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"rope_base": 1}, ValueError, "rope_base must be above 1, got 1"),
        ({"rope_fraction": 1.5}, ValueError, "rope_fraction must be at most 1"),
        ({"rope_fraction": 0.2}, ValueError, "leave 2 or more of the head_dim=8 channels"),
        ({"rope_scaling": "yarn"}, TypeError, "rope_scaling must be None or a dict"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, ValueError, "unknown rope_type, 'dynamic'"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 2}}, TypeError, "needs 'original_max_position"),
        ({"rope_scaling": YARN | {"mscale": 1.0}}, TypeError, "yarn rope_scaling has no option 'mscale'"),
        ({"rope_scaling": YARN | {"factor": -1}}, ValueError, "factor of rope_scaling must be a positive"),
        ({"rope_scaling": LLAMA3 | {"low_freq_factor": 8}}, ValueError, "must be below high_freq_factor=8"),
    ],
)
def test_bad_rope_options(options, error, message):
    with pytest.raises(error, match=message):
        seqmix.build("rope", HIDDEN, 2, **options)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize(("size", "pairs", "rows"), [(64, 32, 1), (33, 16, 2), (24, 3, 2)])
@pytest.mark.parametrize("has_stream", [False, True])
def test_rotation_is_exact_at_position_ten_million(backend, size, pairs, rows, has_stream, device):
    x = torch.randn(2, 37, 3, size, generator=torch.Generator().manual_seed(0)).to(device)
    positions = 10**7 * torch.arange(1, rows + 1, device=device)[:, None] + torch.arange(37, device=device)
    theta = RotaryEmbedding(2 * pairs).frequencies(device)

    inputs = {"x": x} | ({"stream": x.flip(0, 1)[..., : 2 * pairs]} if has_stream else {})

    def as_complex_numbers(leaves):
        a, b, rest = leaves["x"].split([pairs, pairs, size - 2 * pairs], dim=-1)
        z = torch.complex(a, b) * 1.5 * torch.exp(1j * (positions[..., None, None] * theta))
        z = z * (1 + torch.complex(*leaves["stream"].chunk(2, dim=-1))) if has_stream else z
        return {"out": torch.cat([z.real, z.imag, rest], dim=-1)}

    exact, upstream = differentiate(as_complex_numbers, {name: x.double() for name, x in inputs.items()})
    results, _ = differentiate(
        lambda leaves: {"out": rotate(leaves["x"], positions, theta, 1.5, backend, leaves.get("stream"))},
        inputs,
        upstream,
    )
    assert max(relative_error(results[name], exact[name]) for name in exact) < 1e-6


@pytest.mark.parametrize("has_stream", [False, True])
def test_the_rotation_passes_opcheck(has_stream, device):
    x, positions = torch.randn(2, 5, 3, 8, device=device, requires_grad=True), torch.arange(5, device=device)
    stream = torch.randn_like(x, requires_grad=True) if has_stream else None
    arguments = x, positions[None], RotaryEmbedding(8).frequencies(device), stream, 1.5
    assert set(torch.library.opcheck(torch.ops.seqmix.rotate, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("heads", [1, 8, 12])
def test_alibi_slopes_are_blooms(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    g = seqmix.build("alibi", 24, heads).project_in(torch.zeros(1, 1, 24), MixContext((1, 1), CPU))["g"]
    torch.testing.assert_close(-g.flatten(), build_alibi_tensor(torch.ones(1, 2), heads, g.dtype)[:, 0, 1])


def make_model(layer_types, trained=True, **options):
    torch.manual_seed(0)
    layers = [{"type": name, **(options if name in ("rope", "tape") else {})} for name in layer_types]
    config = seqmix.HybridConfig(
        vocab_size=11, hidden_size=HIDDEN, num_heads=2, num_layers=len(layers), layer_types=layers
    )
    model = seqmix.HybridLM(config).double()
    for name, parameter in model.named_parameters():
        if trained and ".position_" in name:
            torch.nn.init.normal_(parameter, std=0.5)
    return model, torch.randint(11, (2, 13))


def gradients(model, logits):
    names, weights = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(logits, weights, noise(*logits.shape, like=logits), materialize_grads=True)
    return {"output": logits.detach(), **dict(zip(names, found, strict=True))}


def tape_by_the_equations(model, ids, shift=0):
    """`E` itself goes from block to block, as complex numbers."""
    x = model.embed_tokens(ids)
    angles = (shift + torch.arange(ids.shape[1]))[:, None] * 1e4 ** (-torch.arange(4).double() / 4)
    e = torch.polar(torch.ones_like(angles), angles)[None, :, None].expand(len(ids), -1, 2, -1)
    for block in model.layers:
        layer, normed = block.mixer, block.mixer_norm(x)
        if not isinstance(layer, seqmix.layers.TAPEAttention):
            x = x + layer(normed)
            x = x + block.mlp(block.mlp_norm(x))
            continue
        q, k, v = (f(normed).unflatten(-1, (2, 8)) for f in (layer.q_proj, layer.k_proj, layer.v_proj))
        q, k = (torch.complex(*z.chunk(2, dim=-1)) * e for z in (q, k))
        logits = torch.einsum("bihm,bjhm->bhij", q, k.conj()).real / 8**0.5
        a = (logits + torch.full_like(logits, -torch.inf).triu(1)).softmax(-1)
        x = x + layer.o_proj(torch.einsum("bhij,bjhd->bihd", a, v).flatten(2))
        weights = layer.position_mixer
        e = e + layer.position_gain[:, None] * torch.einsum("bhij,bjhm->bihm", a.cdouble(), e)
        y = block.mlp(block.mlp_norm(x))
        e = e + weights.down.cdouble() @ (F.silu(weights.x_proj(y))[..., None] * (weights.up.cdouble() @ e))
        x = x + y
    return model.lm_head(model.norm(x))


HYBRID = ["deltanet", "tape", "tape", "fox", "tape"]


@pytest.mark.parametrize("shift", [0, 1000])
def test_tape_follows_its_equations_from_any_first_position(shift):
    model, ids = make_model(HYBRID)
    actual = gradients(model, model(ids))
    assert_same(actual, gradients(model, tape_by_the_equations(model, ids, shift)))
    assert all(actual[f"layers.2.mixer.position_{name}"].any() for name in ("gain", "mixer.up", "mixer.down"))


def test_shifting_all_of_tapes_positions_changes_nothing(monkeypatch):
    model, ids = make_model(HYBRID, **unusual_options("tape"))
    expected, positions = gradients(model, model(ids)), MixContext.positions.fget
    monkeypatch.setattr(MixContext, "positions", property(lambda self: positions(self) + 1000))
    shifted = gradients(model, model(ids))
    assert_same(shifted, expected)
    assert not torch.equal(shifted["output"], expected["output"])


@pytest.mark.parametrize("options", [{}, unusual_options("rope")], ids=["defaults", "every option"])
def test_tape_starts_equal_to_rope(options):
    rope, ids = make_model(["rope", "deltanet", "rope"], **options)
    tape, _ = make_model(["tape", "deltanet", "tape"], trained=False, **options)
    missing, unexpected = tape.load_state_dict(rope.state_dict(), strict=False)
    assert not unexpected
    assert all(".position_" in name for name in missing)
    expected, actual = gradients(rope, rope(ids)), gradients(tape, tape(ids))
    assert_same({name: actual[name] for name in expected}, expected)


def test_tape_called_alone_is_rope_whatever_its_position_weights():
    tape, rope = make_layer("tape"), make_layer("rope")
    rope.load_state_dict(tape.state_dict(), strict=False)
    x = noise(2, 9, HIDDEN, like=tape)
    expected = outcome(rope, x)
    assert_same({name: outcome(tape, x)[name] for name in expected}, expected)


@torch.no_grad()
def test_cached_tape_equals_the_full_pass():
    model, ids = make_model(HYBRID, window=5)
    mask, cache = noise(2, 13, like=model) > -0.5, model.new_cache(2)
    parts = zip(ids.split([7, 1, 5], 1), mask.split([7, 1, 5], 1), strict=True)
    cached = torch.cat([model(part, attention_mask=real, cache=cache) for part, real in parts], dim=1)
    for row, real in enumerate(mask):
        assert relative_error(cached[row, real], model(ids[row, real][None])[0]) < 1e-9


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_stream_survives_activation_checkpointing(use_reentrant):
    model, ids = make_model(HYBRID)
    recomputing = copy.deepcopy(model)
    for block in recomputing.layers:
        block.forward = lambda *given, run=block.forward: checkpoint(run, *given, use_reentrant=use_reentrant)
    for each in (model, recomputing):
        each(ids).square().sum().backward()
    # The last block's position weights get zeros, not None, which DDP would refuse.
    torch.testing.assert_close(*([p.grad + 0 for p in each.parameters()] for each in (recomputing, model)))


def test_tape_runs_with_its_weights_offloaded():
    from accelerate import cpu_offload

    model, ids = make_model(["tape", "tape"])
    expected = model(ids)
    assert torch.equal(cpu_offload(model, CPU)(ids), expected)


def test_a_stream_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"stream must have shape \[B=1, T=3, num_heads=2, stream_dim=8\]"):
        seqmix.build("tape", HIDDEN, 2)(torch.zeros(1, 3, HIDDEN), stream=torch.zeros(1, 3, 4, 4))
