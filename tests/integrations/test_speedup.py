"""`speed_up` changes who computes the delta rule, and not the result."""

import functools

import pytest
import torch

from seqmix import ops
from seqmix.testing.accuracy import relative_error
from tests.integrations.peers import every_family, make_peer, modeling_modules, transformers

hf = pytest.importorskip("seqmix.integrations.transformers")

pytestmark = pytest.mark.xdist_group("fla")

IDS = torch.randint(1, 32, (2, 70), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(70) >= torch.tensor([[0], [5]])).long()
DOCUMENTS = [ids.tolist() for ids in IDS[0, :36].split([12, 9, 15])]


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


def with_gradient(model, logits):
    return logits.detach(), *torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)


@functools.cache
def alone(family, device):
    """A stock model, and what it gives for each of the documents in a call of its own."""
    model = make_peer(family).to(device)
    logits = [model(torch.tensor([ids], device=device)).logits[0] for ids in DOCUMENTS]
    return model, with_gradient(model, torch.cat(logits))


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


@every_family
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_flash_attn_kwargs": True},
        {"return_position_ids": False, "return_flash_attn_kwargs": True},
        {"return_position_ids": False, "return_seq_idx": True},
    ],
    ids=",".join,
)
def test_packed_documents_get_their_own_logits_and_gradients(family, options, device):
    model, expected = alone(family, device)
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in DOCUMENTS])
    hf.speed_up()
    logits = model(**{name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}).logits
    for actual, own in zip(with_gradient(model, logits[0]), expected, strict=True):
        assert relative_error(actual, own) < 1e-4


@every_family
@pytest.mark.parametrize("mark", ["position_ids", "cu_seq_lens_q"])
def test_packed_rows_may_be_several_and_padded(family, mark, device):
    (model, (expected, _)), (a, b, c) = alone(family, device), DOCUMENTS
    ids = torch.tensor([[0, *a, *b, 0], [*[0] * 8, *c]], device=device)
    positions = [[0, *range(12), *range(9), 0], [*[0] * 8, *range(15)]]
    marks = torch.tensor(positions if mark == "position_ids" else [0, 12, 21, 36], device=device)
    hf.speed_up()
    hidden = model.model(ids, ids > 0, **{mark: marks}).last_hidden_state
    assert relative_error(model.lm_head(hidden[ids > 0]), expected) < 1e-4


def test_glm5_next_keeps_documents_apart_in_one_row(calls, monkeypatch):
    model, ids = make_peer("glm5_next"), IDS[:1, :36]
    expected = torch.cat([model(torch.tensor([part])).last_hidden_state for part in DOCUMENTS], 1)
    positions = torch.cat([torch.arange(len(part)) for part in DOCUMENTS])[None]
    hf.speed_up()
    module, first = modeling_modules()["glm5_next"], len(DOCUMENTS[0])
    assert relative_error(model(ids[:, :first]).last_hidden_state, expected[:, :first]) < 1e-4
    assert len(calls) == 1
    if hasattr(module, "create_compression_mask"):
        assert relative_error(model(ids, position_ids=positions).last_hidden_state, expected) < 1e-4
        with pytest.raises(ValueError, match="only in a batch of one row"):
            model(ids.expand(2, -1), position_ids=positions)
        monkeypatch.delattr(module, "create_compression_mask")
    with pytest.raises(ValueError, match="attention mixes packed documents"):
        model(ids, position_ids=positions)


def test_the_text_of_a_model_with_images_is_kept_apart_too():
    text, (expected, _) = alone("qwen3_5", torch.device("cpu"))
    vision = {
        "depth": 1,
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_heads": 1,
        "num_position_embeddings": 4,
    }
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.Qwen3_5ForConditionalGeneration(config)
    model.model.language_model, model.lm_head = text.model, text.lm_head
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": ids} for ids in DOCUMENTS])
    hf.speed_up()
    for positions in (batch["position_ids"], batch["position_ids"].expand(4, 1, -1)):
        assert relative_error(model(batch["input_ids"], position_ids=positions).logits[0], expected) < 1e-4


def test_packing_that_cannot_be_honoured_is_refused():
    model, positions = make_peer("qwen3_5"), torch.arange(8)[None] % 4
    hf.speed_up()
    with pytest.raises(ValueError, match="packed documents cannot be cached"):
        model(IDS[:1, :8], position_ids=positions, past_key_values=transformers.DynamicCache())
    with pytest.raises(ValueError, match="no padding inside it"):
        model(IDS[:1, :8], position_ids=positions, attention_mask=positions != 1)


def test_one_undo_restores_everything_and_a_refusal_changes_nothing(calls, monkeypatch):
    def contents():
        modules = modeling_modules()
        return [dict(vars(owner)) for owner in (*modules.values(), modules["qwen3_5"].Qwen3_5TextModel)]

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
