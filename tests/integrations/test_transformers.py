"""A seqmix model under transformers: its folders, its forward pass and `Trainer`."""

import copy
import importlib
import json
import sys

import pytest
import torch

import seqmix
from seqmix import HybridConfig, HybridLM, cli
from seqmix.models.parts import GeGLU
from tests.integrations.support import hf, make_model, random_ids, transformers
from tests.layers.support import CORE
from tests.models.support import FORMAT_1, FORMAT_1_TRANSFORMERS

pytestmark = pytest.mark.xdist_group("fla")

load = transformers.AutoModelForCausalLM.from_pretrained
IDS = random_ids(2, 9)
DOCUMENTS = [random_ids(1, length, seed=length)[0].tolist() for length in (5, 1, 7, 3)]


def assert_same_model(wrapped, plain):
    assert wrapped.config._as_hybrid() == plain.config
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict(), rtol=0, atol=0)
    # Loaded weights lie wherever the file has them, and BLAS rounds by alignment.
    assert torch.equal(copy.deepcopy(wrapped)(IDS).logits, plain.eval()(IDS))


def test_a_saved_model_of_every_type_loads_in_transformers(tmp_path):
    names = seqmix.layer_types()
    plain = HybridLM(
        HybridConfig(vocab_size=11, hidden_size=16, num_heads=2, num_layers=len(names), layer_types=names)
    )
    plain.save(tmp_path)
    wrapped, report = load(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_model(wrapped, plain)


def test_a_folder_from_seqmix_train_loads(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox. " * 200)
    cli.main([
        "train", "--text", str(tmp_path / "text.txt"), "--out", str(tmp_path / "model"), "--steps", "1",
        "--hidden-size", "16", "--num-heads", "2", "--seq-len", "16", "--batch-size", "2", "--device", "cpu",
    ])  # fmt: skip
    assert_same_model(load(tmp_path / "model"), HybridLM.load(tmp_path / "model"))


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_1_TRANSFORMERS], ids=lambda folder: folder.name)
def test_format_1_loads(folder):
    plain = HybridLM.load(folder)
    ids = IDS % plain.config.vocab_size
    assert torch.equal(load(folder)(ids).logits, plain(ids))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
def test_folders_go_both_ways(tied, shard_size, tmp_path):
    model = make_model(tie_word_embeddings=tied).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "8KB")
    plain = HybridLM.load(tmp_path)
    assert_same_model(model, plain)
    assert_same_model(load(tmp_path), plain)

    plain.reset_parameters()
    plain.save(tmp_path)
    again = load(tmp_path)
    assert_same_model(again, plain)
    for each in (model, plain, again):
        assert (each.lm_head.weight is each.embed_tokens.weight) == tied


@pytest.mark.parametrize("tied", [False, True])
def test_a_resized_vocabulary_is_saved(tied, tmp_path):
    model = make_model(tie_word_embeddings=tied)
    model.resize_token_embeddings(14, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert_same_model(model, HybridLM.load(tmp_path))
    assert model(torch.tensor([[13]])).logits.shape == (1, 1, 14)


def test_from_pretrained_takes_the_usual_overrides(tmp_path):
    HybridLM(make_model().config._as_hybrid()).save(tmp_path)
    model = load(tmp_path, dtype=torch.bfloat16, use_cache=False, pad_token_id=2, norm_eps=1e-2)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert (model.config.use_cache, model.config.pad_token_id, model.norm.eps) == (False, 2, 1e-2)


def test_a_bad_config_is_explained(tmp_path):
    with pytest.raises(ValueError, match="unknown layer type 'pth'"):
        make_model("pth")
    stored = make_model().config.to_dict()
    with pytest.raises(ValueError, match="layer_types at the top would be ignored"):
        hf.SeqmixConfig(**stored, layer_types="path")
    (tmp_path / "config.json").write_text(json.dumps(stored | {"format_version": 99}))
    with pytest.raises(ValueError, match="upgrade seqmix"):
        transformers.AutoConfig.from_pretrained(tmp_path)


def test_the_loss_embeddings_hidden_states_and_kept_logits():
    model = make_model()
    out = model(IDS, labels=IDS, output_hidden_states=True)
    loss = torch.nn.functional.cross_entropy(out.logits[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())
    torch.testing.assert_close(out.loss, loss.float())
    assert len(out.hidden_states) == len(model.layers) + 1
    assert torch.equal(model.lm_head(out.hidden_states[-1]), out.logits)
    assert torch.equal(model(inputs_embeds=out.hidden_states[0]).logits, out.logits)
    (last,) = model(IDS, logits_to_keep=2, use_cache=False, return_dict=False)
    torch.testing.assert_close(last, out.logits[:, -2:])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"input_ids": None}, "exactly one of input_ids and inputs_embeds"),
        ({"inputs_embeds": torch.zeros(2, 9, 16)}, "exactly one of input_ids and inputs_embeds"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(2, 9, 5)}, "inputs_embeds must have shape"),
        ({"skip_logits": True}, "skip_logits=True needs labels"),
        ({"is_causal": False}, "is_causal=False is not available"),
        ({"attention_mask": torch.ones(2, 1, 9, 9)}, "attention_mask must have shape"),
        ({"position_ids": torch.arange(4)[None]}, "position_ids must have the shape of the input"),
        ({"position_ids": torch.arange(9)[None] % 4, "use_cache": True}, "packed documents cannot be cached"),
    ],
)
def test_bad_arguments_are_explained(keywords, message):
    with pytest.raises(ValueError, match=message):
        make_model()(**{"input_ids": IDS} | keywords)


@pytest.mark.parametrize("end", [9, 19])
def test_boundaries_must_cover_the_real_tokens(end):
    with pytest.raises(ValueError, match=f"number of real tokens in all the rows, 18, got .0, 4, {end}"):
        make_model()(IDS, cu_seq_lens_q=torch.tensor([0, 4, end]))


def test_trainer_keeps_the_columns_that_mark_documents(tmp_path):
    pytest.importorskip("accelerate")
    row = {"input_ids": [1, 2, 3], "seq_idx": [0, 1, 1], "cu_seq_lens_q": [0, 1, 3], "text": "abc"}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], dataloader_pin_memory=False)
    batch = next(iter(transformers.Trainer(make_model(), arguments).get_eval_dataloader([row])))
    assert batch.keys() == row.keys() - {"text"}


@pytest.mark.parametrize(
    "name", ["num_key_value_heads", "rope_theta", "window", "layer_option", "initializer_range"]
)
def test_an_option_that_nothing_would_read_is_refused(name):
    with pytest.raises(TypeError, match=name):
        make_model(**{name: 2})


def test_a_pattern_set_on_a_finished_config_is_refused():
    config = make_model().config
    config.layer_options = {"path_fox": {"window": 4}}
    with pytest.raises(ValueError, match="layer_options at the top would be ignored"):
        hf.SeqmixForCausalLM(config)


@pytest.mark.parametrize("name", ["num_heads", "num_attention_heads"])
def test_other_heads_for_a_finished_config_are_honoured(name, tmp_path):
    make_model("rope").save_pretrained(tmp_path)
    assert load(tmp_path, **{name: 4}).layers[0].mixer.num_heads == 4


def test_save_pretrained_refuses_a_model_that_would_load_as_another(tmp_path):
    model = make_model()
    model.layers[0].mlp.__class__ = GeGLU
    with pytest.raises(ValueError, match=r"differs from its config.*layers\.0\.mlp is a \S*GeGLU"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    model.layers[1].mlp.__class__, model.config.mlp = GeGLU, "geglu"
    model.save_pretrained(tmp_path)
    assert_same_model(model, HybridLM.load(tmp_path))
    torch.testing.assert_close(load(tmp_path)(IDS).logits, model(IDS).logits, rtol=0, atol=1e-12)
    assert json.loads((tmp_path / "config.json").read_text())["format_version"] == 2


def test_compiled_blocks_are_saved_under_their_plain_names(tmp_path):
    model = make_model()
    model.layers[0] = torch.compile(model.layers[0], backend="eager")
    model.save_pretrained(tmp_path)
    assert_same_model(make_model(), HybridLM.load(tmp_path))


def test_transformers_keys_survive_a_save_in_place_by_seqmix(tmp_path):
    make_model(eos_token_id=3).bfloat16().save_pretrained(tmp_path)
    HybridLM.load(tmp_path).float().save(tmp_path)
    model = load(tmp_path)
    assert (model.config.eos_token_id, model.dtype) == (3, torch.float32)


def test_shards_replace_an_earlier_single_file(tmp_path):
    make_model(seed=1).save_pretrained(tmp_path)
    model = make_model()
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    assert_same_model(model, HybridLM.load(tmp_path))


def separately(model, documents):
    return torch.cat([model(torch.tensor([ids])).logits[0] for ids in documents])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_position_ids": False, "return_flash_attn_kwargs": True},
        {"return_position_ids": False, "return_seq_idx": True},
        {"return_flash_attn_kwargs": True, "return_seq_idx": True},
    ],
    ids=str,
)
def test_flattened_documents_stay_apart(options):
    model = make_model()
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": ids} for ids in DOCUMENTS])
    torch.testing.assert_close(model(**batch).logits[0], separately(model, DOCUMENTS))


def test_several_packed_rows_with_padding_stay_apart():
    model, (a, b, c, d) = make_model(), DOCUMENTS
    ids = torch.tensor([[0, 0, *a, *b, 0, 0], c + d])
    mask = torch.tensor([[0, 0, *[1] * 6, 0, 0], [1] * 10])
    positions = torch.tensor([[0, 0, *range(5), 0, 0, 0], [*range(7), *range(3)]])
    for marks in ({"position_ids": positions + 2}, {"cu_seqlens": torch.tensor([0, 5, 6, 13, 16])}):
        logits = model(ids, attention_mask=mask, **marks).logits
        torch.testing.assert_close(logits[mask.bool()], separately(model, DOCUMENTS))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize(("reentrant", "every"), [(False, 1), (True, 1), (False, 2)])
def test_checkpointing_recomputes_blocks_and_keeps_the_gradients(reentrant, every):
    model, calls = make_model(",".join([*CORE, "randpe"])).train(), []

    def gradients():
        torch.manual_seed(0)
        model.zero_grad()
        model(IDS, labels=IDS).loss.backward()
        return {name: x.grad for name, x in model.named_parameters()}

    plain = gradients()
    for index, block in enumerate(model.layers):
        block.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant}, every_n_layers=every)
    torch.testing.assert_close(gradients(), plain)
    indices = range(len(model.layers))
    assert calls == [*indices, *reversed(indices[::every])]


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated", "ignore:'pin_memory'")
def test_trainer_takes_the_same_steps_packed_and_checkpointed_as_padded(tmp_path):
    pytest.importorskip("accelerate")
    data = [{"input_ids": ids} for ids in DOCUMENTS]

    def pad(examples):
        rows = [torch.tensor(example["input_ids"]) for example in examples]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        return {"input_ids": labels.clamp(min=0), "attention_mask": labels >= 0, "labels": labels}

    def train(collator, **settings):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, learning_rate=0.3, optim="sgd", report_to=[], disable_tqdm=True, **settings
        )
        trainer = transformers.Trainer(make_model(), arguments, collator, data, data)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < before - 0.2
        return trainer.model

    padded = train(pad, per_device_train_batch_size=4)
    packed = train(
        transformers.DataCollatorWithFlattening(),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
    )
    torch.testing.assert_close(packed.state_dict(), padded.state_dict(), rtol=0, atol=1e-5)
    assert_same_model(packed.cpu(), HybridLM.load(tmp_path / "checkpoint-4"))


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "seqmix\[hf\]"'):
        importlib.reload(hf)
