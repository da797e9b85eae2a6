"""What fine-tuning scripts expect of a model: the Auto classes, `Trainer`'s groups and loss, and peft."""

import copy
import os
import subprocess
import sys

import pytest
import torch

import seqmix
from seqmix import HybridLM
from seqmix.models import loss, remote_code
from tests.integrations.support import hf, make_model, random_ids, transformers
from tests.models.support import LogitRows

pytestmark = [pytest.mark.xdist_group("fla"), pytest.mark.filterwarnings("ignore:'pin_memory'")]

IDS = random_ids(2, 9)
MASK = torch.tensor([[0, 0, *[1] * 7], [*[1] * 6, 0, 0, 0]])
EVERY_TYPE = ",".join(seqmix.layer_types())
load_classifier = transformers.AutoModelForSequenceClassification.from_pretrained


def aligned(model):
    """Loaded weights lie wherever the file has them, and BLAS rounds by alignment."""
    return copy.deepcopy(model)


def make_trainer(model, folder, rows, **settings):
    pytest.importorskip("accelerate")
    usual = {"max_steps": 2, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(folder, **usual | settings)
    return transformers.Trainer(model, arguments, train_dataset=rows)


@pytest.mark.parametrize("tied", [False, True])
def test_auto_model_and_the_base_model_give_the_hidden_states(tied, tmp_path):
    model = make_model(tie_word_embeddings=tied)
    expected = model.backbone(IDS, attention_mask=MASK)
    model.save_pretrained(tmp_path / "whole")
    model.base_model.save_pretrained(tmp_path / "base")
    bases = [model.base_model, model.get_decoder()]
    for name in ("whole", "base"):
        base, report = transformers.AutoModel.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        bases.append(aligned(base))
    for base in bases:
        assert base.state_dict().keys() == model.state_dict().keys() - {"lm_head.weight"}
        assert torch.equal(base(IDS, MASK).last_hidden_state, expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_the_base_model_is_made_of_the_models_own_parts():
    model, calls = make_model().train(), []
    model.base_model.requires_grad_(False)
    assert [name for name, x in model.named_parameters() if x.requires_grad] == ["lm_head.weight"]
    model.requires_grad_().base_model.norm = norm = torch.nn.Identity()
    assert model.norm is norm
    model.layers[0].register_forward_pre_hook(lambda *_: calls.append(0))
    model.gradient_checkpointing_enable()
    model.base_model(IDS).last_hidden_state.sum().backward()
    assert len(calls) == 2


def test_a_classifier_scores_the_last_real_token_learns_and_is_saved(tmp_path):
    source = make_model(pad_token_id=0)
    source.save_pretrained(tmp_path / "source")
    model, ids = load_classifier(tmp_path / "source", num_labels=3), IDS.clamp(min=1)
    expected = model.score(torch.cat([source.backbone(row)[:, -1] for row in (ids[:1, 2:], ids[1:, :6])]))
    torch.testing.assert_close(model(ids, MASK).logits, expected)
    torch.testing.assert_close(model(ids * MASK).logits[1], expected[1])

    rows = [{"input_ids": row, "labels": label} for label, row in enumerate(ids)]
    twin, settings = copy.deepcopy(model), {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0}
    make_trainer(model, tmp_path, rows, max_steps=5, **settings).train()
    assert model(ids).logits.argmax(1).tolist() == [0, 1]
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    make_trainer(twin, tmp_path, rows, max_steps=5, **settings).train()
    torch.testing.assert_close(twin.state_dict(), model.state_dict())

    model.resize_token_embeddings(14, mean_resizing=False)
    model.save_pretrained(tmp_path / "tuned")
    assert torch.equal(aligned(load_classifier(tmp_path / "tuned"))(ids).logits, aligned(model)(ids).logits)


def test_any_attn_implementation_gives_the_same_model(tmp_path):
    model = make_model()
    model.save_pretrained(tmp_path)
    load = transformers.AutoModelForCausalLM.from_pretrained
    usual = {"low_cpu_mem_usage": True, "device_map": "cpu", "dtype": "auto", "trust_remote_code": True}
    for name in ("eager", "sdpa", "flash_attention_2", "flex_attention", "kernels-community/flash-attn3"):
        loaded = aligned(load(tmp_path, attn_implementation=name, **usual))
        assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    with pytest.raises(ValueError, match="unknown attn_implementation 'spda'"):
        load(tmp_path, attn_implementation="spda")


def test_attentions_are_the_layers_maps_also_for_packed_rows():
    model = make_model("delta_product,path_fox")
    attentions = model(IDS, MASK, output_attentions=True).attentions
    torch.testing.assert_close(attentions, [each.weights for each in seqmix.attention_maps(model, IDS, MASK)])

    positions = torch.arange(9)[None] % 5
    packed = model(IDS, MASK, positions, output_attentions=True).attentions
    is_first = torch.arange(9) < 5
    halves = [model(IDS, MASK * part, output_attentions=True).attentions for part in (is_first, ~is_first)]
    torch.testing.assert_close(packed, [first + second for first, second in zip(*halves, strict=True)])


def test_generate_gives_attentions_only_without_a_cache():
    model, settings = make_model(), {"output_attentions": True, "return_dict_in_generate": True}
    out = model.generate(IDS, max_new_tokens=2, use_cache=False, **settings)
    expected = model(out.sequences[:, :-1], output_attentions=True).attentions
    torch.testing.assert_close(out.attentions[-1], expected)
    with pytest.raises(ValueError, match="attention maps need whole sequences"):
        model.generate(IDS, max_new_tokens=2, **settings)


def test_trainer_decays_what_param_groups_decays(tmp_path):
    make_model(EVERY_TYPE).save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    optimizer = make_trainer(model, tmp_path, None, weight_decay=0.1).create_optimizer()
    actual, expected = (
        {id(x): group["weight_decay"] for group in groups for x in group["params"]}
        for groups in (optimizer.param_groups, seqmix.param_groups(model, 0.1))
    )
    assert actual == expected
    assert {actual[id(x)] for name, x in model.named_parameters() if name.endswith("A_log")} == {0}


def test_trainer_decays_other_models_as_it_would_without_seqmix(tmp_path):
    model = torch.nn.Linear(2, 2)
    model.weight._no_weight_decay = True
    assert make_trainer(model, tmp_path, None, weight_decay=0.1).get_decay_parameter_names(model) == [
        "weight"
    ]


@pytest.mark.parametrize(
    "keywords",
    [{}, {"num_items_in_batch": 5, "ignore_index": 3}, {"shift_labels": IDS.flip(1)}],
    ids=",".join,
)
def test_the_loss_is_the_same_without_logits(keywords):
    model = make_model()
    out = model(IDS, labels=IDS, skip_logits=True, **keywords)
    assert out.logits is None
    torch.testing.assert_close(out.loss.float(), model(IDS, labels=IDS, **keywords).loss)


def test_trainer_holds_no_full_logits_and_takes_the_same_steps(tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "MAX_LOGITS", 20 * 500)
    rows = [{"input_ids": row, "labels": row} for row in random_ids(4, 12)]
    fused, plain = (make_model(vocab_size=500) for _ in range(2))
    plain.loss_function = lambda **keywords: transformers.loss.loss_utils.ForCausalLMLoss(**keywords)
    held = []
    for model in (fused, plain):
        with LogitRows(500) as logits:
            make_trainer(model, tmp_path, rows, optim="sgd", learning_rate=0.3).train()
        held.append(logits.most)
    assert held[0] <= 20 < held[1]
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("targets", [None, "all-linear"])
def test_lora_reaches_every_layer_and_merges_to_the_same_logits(targets, tmp_path):
    peft = pytest.importorskip("peft")
    model = make_model(EVERY_TYPE)
    before = model(IDS).logits
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    out = tuned(input_ids=IDS, labels=IDS)
    out.loss.backward()
    trained = {name: x.grad for name, x in model.named_parameters() if x.requires_grad}
    assert {name.split(".")[1] for name in trained} == set(map(str, range(len(model.layers))))
    assert [name for name, grad in trained.items() if grad is None] == []
    assert (out.logits - before).abs().max() > 0.1
    tuned.merge_and_unload().save_pretrained(tmp_path)
    torch.testing.assert_close(HybridLM.load(tmp_path).eval()(IDS), out.logits)


@pytest.mark.parametrize(("rank", "queries"), [(None, "q_proj"), (4, "q_b_proj")])
def test_loras_defaults_reach_the_queries_and_values_of_mla(rank, queries):
    peft = pytest.importorskip("peft")
    model = make_model("mla", layer_options={"mla": {"q_lora_rank": rank}})
    tuned = peft.get_peft_model(model, peft.LoraConfig())
    assert {name.split(".")[-1] for name in tuned.targeted_module_names} == {queries, "kv_b_proj"}


def test_an_adapter_on_the_output_layer_counts_in_the_loss_without_logits(monkeypatch):
    peft = pytest.importorskip("peft")
    monkeypatch.setattr(loss, "MAX_LOGITS", 4 * 11)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(make_model(), config)
    torch.testing.assert_close(
        model(IDS, labels=IDS, skip_logits=True).loss.float(), model(IDS, labels=IDS).loss
    )


def test_saves_keep_what_the_user_added_to_the_folders_module(tmp_path):
    make_model().save_pretrained(tmp_path)
    module = tmp_path / "modeling_seqmix.py"
    module.write_text(edited := module.read_text() + "import my_layers\n")
    HybridLM.load(tmp_path).save(tmp_path)
    make_model().save_pretrained(tmp_path)
    assert module.read_text() == edited


FRESH = """
import sys, torch, transformers
assert "seqmix" not in sys.modules
ids, results = torch.load("ids.pt"), []
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    base = transformers.AutoModel.from_pretrained(folder, trust_remote_code=True)
    results.append((model(ids).logits, base(ids).last_hidden_state))
model.save_pretrained("again")
torch.save(results, "results.pt")
"""


@pytest.mark.slow
def test_a_folder_opens_in_a_fresh_process_with_no_import(tmp_path):
    make_model().save_pretrained(tmp_path / "theirs")
    plain = HybridLM.load(tmp_path / "theirs")
    plain.save(tmp_path / "ours")
    torch.save(IDS, tmp_path / "ids.pt")
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", FRESH, "ours", "theirs"]
    subprocess.run(command, cwd=tmp_path, env=environment, stdin=subprocess.DEVNULL, check=True)
    expected = [(plain(IDS), plain.backbone(IDS))] * 2
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected)
    for name in ("ours", "theirs", "again"):
        assert [path.name for path in (tmp_path / name).glob("*.py")] == [remote_code.MODULE]
        assert hf.SeqmixConfig.from_pretrained(tmp_path / name).auto_map == remote_code.AUTO_MAP
