"""`speed_up` changes who computes the delta rule, and not the result."""

import pytest
import torch

from seqmix import ops
from seqmix.testing.accuracy import relative_error
from tests.integrations.peers import every_family, make_peer, modeling_modules

hf = pytest.importorskip("seqmix.integrations.transformers")

pytestmark = pytest.mark.xdist_group("fla")

IDS = torch.randint(1, 32, (2, 70), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(70) >= torch.tensor([[0], [5]])).long()


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The keywords of each call of `ops.delta_rule`."""
    seen, delta_rule = [], ops.delta_rule
    monkeypatch.setattr(ops, "delta_rule", lambda *qkv, **rest: seen.append(rest) or delta_rule(*qkv, **rest))
    modeling_modules()
    yield seen
    hf.undo_speed_up()


def logits_and_gradients(model):
    ids, mask = IDS.to(model.device), MASK.to(model.device)
    logits = model(ids, attention_mask=mask, use_cache=False).logits[mask.bool()]
    loss = torch.nn.functional.cross_entropy(logits.float(), ids.roll(1, 1)[mask.bool()])
    names, parameters = zip(*model.named_parameters(), strict=True)
    return {"logits": logits, **dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))}


@every_family
def test_logits_and_gradients_match_the_stock_models(family, calls, device):
    model = make_peer(family).to(device)
    stock = logits_and_gradients(model)
    hf.speed_up()
    for name, x in logits_and_gradients(model).items():
        assert relative_error(x, stock[name]) < 1e-4, name
    assert len(calls) == 1


@pytest.mark.gpu
@every_family
def test_in_bfloat16_the_kernels_are_as_near_to_float32_as_the_stock_model(family):
    model = make_peer(family).cuda().bfloat16()
    stock, exact = logits_and_gradients(model), logits_and_gradients(model.float())
    hf.speed_up(backend="triton")
    ours = logits_and_gradients(model.bfloat16())
    for name in (name for name, x in exact.items() if x.numel() >= 100):  # a few numbers' error is luck
        assert relative_error(ours[name], exact[name]) < 2 * relative_error(stock[name], exact[name]), name


@every_family
def test_cached_generation_matches_the_stock_models(family, calls, device):
    model = make_peer(family).to(device).eval()

    def logits():
        out = model.generate(
            IDS[:, :9].to(device),
            attention_mask=MASK[:, :9].to(device),
            max_new_tokens=4,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.stack(out.logits)

    stock = logits()
    hf.speed_up()
    assert relative_error(logits(), stock) < 1e-4
    assert [call["initial_state"] is not None for call in calls] == [False, True, True, True]


def test_the_state_restarts_at_each_packed_document():
    layer = make_peer("qwen3_5", linear_conv_kernel_dim=1).model.layers[0].linear_attn
    x = torch.randn(1, 12, 32)
    separate = torch.cat([layer(x[:, :5]), layer(x[:, 5:])], dim=1)
    hf.speed_up()
    assert relative_error(layer(x, cu_seq_lens_q=torch.tensor([0, 5, 12])), separate) < 1e-5


def test_one_undo_restores_everything_and_a_refusal_changes_nothing(calls, monkeypatch):
    def contents():
        return [dict(vars(module)) for module in modeling_modules().values()]

    before = contents()
    hf.speed_up()
    hf.speed_up(backend="reference")
    make_peer("olmo_hybrid")(IDS[:, :3])
    assert [call["backend"] for call in calls] == ["reference"]
    hf.undo_speed_up()
    assert contents() == before
    with pytest.raises(ValueError, match="backend must be one of"):
        hf.speed_up(backend="cuda")
    with monkeypatch.context() as patch:
        patch.delattr(modeling_modules()["olmo_hybrid"], "torch_recurrent_gated_delta_rule")
        with pytest.raises(RuntimeError, match="olmo_hybrid has no torch_recurrent_gated_delta_rule"):
            hf.speed_up()
    assert contents() == before
