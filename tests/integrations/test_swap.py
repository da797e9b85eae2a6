"""`swap_mixers`: other types, refusals, training, saving and the rest of transformers' interface."""

import copy
import gc
import pickle
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch

import seqmix
from benchmarks import qwen
from seqmix.integrations.families import FAMILIES
from seqmix.integrations.llama import load_llama
from seqmix.integrations.pretrained import read_config, read_weights
from seqmix.layers import RoPEAttention, registry
from tests.integrations import llamas
from tests.integrations.families import assert_close, gradients, make_stock, random_ids, transformers
from tests.integrations.support import hf

IDS = random_ids(2, 9)


def types_of(model):
    return [spec["type"] for spec in model.config.mixer_types]


@pytest.mark.parametrize(
    ("family", "into"),
    [("qwen3_5_text", "path_fox"), ("gpt_oss", "path"), ("gemma2", "path"), ("olmo2", "fox")],
)
def test_a_new_type_keeps_every_option_and_weight(family, into):
    """With nothing to turn or forget, it is the stock model with no RoPE."""
    stock = make_stock(family)
    model = hf.swap_mixers(copy.deepcopy(stock), into=into)
    stock.model.rotary_emb.inv_freq.zero_()
    stock.model.rotary_emb.attention_scaling = 1.0
    assert not torch.allclose(model(IDS).logits, stock(IDS).logits, atol=1e-3)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bt_proj.bias"):
                parameter.fill_(-1e4)
            elif name.endswith(("self_attn.g_proj.bias", "f_proj.bias")):
                parameter.fill_(1e4)
    assert_close(model(IDS).logits, stock(IDS).logits)


def test_chosen_layers_take_any_type_and_a_model_is_swapped_again(monkeypatch, tmp_path):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))

    @seqmix.register("local")
    class Local(RoPEAttention):
        def __init__(self, hidden_size, num_heads, *, window=3, **options):
            super().__init__(hidden_size, num_heads, window=window, **options)

    stock = make_stock("llama", num_hidden_layers=3).bfloat16()
    stock.model.layers[0].self_attn.k_proj.requires_grad_(False)
    model = hf.swap_mixers(copy.deepcopy(stock), into="local", layers=[0])
    assert hf.swap_mixers(model, into={"type": "Gated DeltaNet", "conv_size": 2}, layers=[2]) is model
    assert types_of(model) == ["local", "rope", "gated_deltanet"]
    first, _, last = (block.self_attn for block in model.model.layers)
    assert (first.window, first.rotary.kind, last.q_conv1d.weight.shape[-1]) == (3, "llama3", 2)
    assert torch.equal(last.q_proj.weight, stock.model.layers[2].self_attn.q_proj.weight)
    assert {x.dtype for x in model.parameters()} == {torch.bfloat16}
    assert [name for name, x in first.named_parameters() if not x.requires_grad] == [
        "k_proj.weight",
        "k_proj.bias",
    ]
    model.save_pretrained(tmp_path)
    assert_close(type(model).from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)
    del registry._TYPES["local"]
    with pytest.raises(ValueError, match="unknown layer type 'local'"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_tape_starts_as_rope_and_its_stream_is_that_of_a_hybrid(tmp_path):
    stock = make_stock("llama", num_hidden_layers=3, attention_bias=False)
    model = hf.swap_mixers(copy.deepcopy(stock), into="tape", layers=[0, 2]).train()
    assert_close(model(IDS).logits, stock(IDS).logits)

    stock.save_pretrained(tmp_path)
    twin = load_llama(tmp_path)
    for index in (0, 2):
        mixer = model.model.layers[index].self_attn
        torch.nn.init.normal_(mixer.position_gain), torch.nn.init.normal_(mixer.position_mixer.up)
        twin.layers[index].mixer = mixer = copy.deepcopy(mixer)
        mixer._forward_hooks.clear()
    assert_close(model(IDS).logits, twin(IDS))
    assert torch.equal(*(model.generate(IDS, max_new_tokens=3, use_cache=cached) for cached in (True, False)))

    expected = gradients(model, model(IDS, labels=IDS).loss)
    assert expected["model.layers.0.self_attn.position_mixer.up"].any()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.testing.assert_close(gradients(model, model(IDS, labels=IDS).loss), expected)
    held = []
    model.model.layers[2].self_attn.register_forward_pre_hook(lambda _, x: held.append(weakref.ref(x[0])))
    model(IDS)
    gc.collect()
    assert held[0]() is None
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        model(IDS)


def _narrowed(model):
    model.model.layers[1].self_attn.o_proj = torch.nn.Linear(8, 24)


def _patched(model):
    model.model.layers[1].self_attn.forward = print


def _replaced(model):
    model.model.layers[1].self_attn = torch.nn.Identity()


@pytest.mark.parametrize(
    ("family", "changes", "call", "message"),
    [
        ("llama", {"attention_dropout": 0.1}, {}, "attention_dropout=0.1"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "rope_type='dynamic'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, {}, "use_bidirectional_attention=True"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, {}, "hidden_act='gelu'"),
        ("llama", _narrowed, {}, "layer 1 .* o_proj.weight has shape"),
        ("llama", _patched, {}, "layer 1 is a changed LlamaAttention"),
        ("llama", _replaced, {}, "layer 1 .* Identity"),
        ("llama", {}, {"into": "paht"}, "unknown layer type 'paht'"),
        ("llama", {}, {"into": "path,rope"}, "into must be one layer type"),
        ("llama", {}, {"into": {"type": "path", "rank": 2}}, "path has no option 'rank'"),
        ("llama", {}, {"into": "path", "layers": [0, 2]}, "there is no layer 2"),
        ("llama", {}, {"layers": [0]}, "needs `into`"),
    ],
)
def test_a_refusal_names_the_cause_and_changes_nothing(family, changes, call, message):
    model = make_stock(family, **({} if callable(changes) else changes))
    if callable(changes):
        changes(model)

    def described():
        tensors = {name: (id(x), x.requires_grad, x.tolist()) for name, x in model.named_parameters()}
        return [(type(x), id(x)) for x in model.modules()], tensors, repr(model.config)

    before = described()
    with pytest.raises((TypeError, ValueError), match=message):
        hf.swap_mixers(model, **call)
    assert described() == before


def test_other_models_are_refused_by_name():
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8))
    with pytest.raises(ValueError, match="GPT2Model has model_type='gpt2'"):
        hf.swap_mixers(gpt2)
    with pytest.raises(TypeError, match=r"must be a transformers model.*got Linear"):
        hf.swap_mixers(torch.nn.Linear(1, 1))


def test_a_model_that_sees_images_is_refused_with_the_way_to_its_text_model(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = sizes | {"image_size": 4, "patch_size": 2}
    config = transformers.Gemma3Config(
        text_config=make_stock("gemma3_text").config.to_dict(), vision_config=vision, mm_tokens_per_image=1
    )
    whole = transformers.Gemma3ForConditionalGeneration(config).eval()
    with pytest.raises(ValueError, match="load its text model with") as refusal:
        hf.swap_mixers(whole)
    whole.save_pretrained(tmp_path)
    advised = eval(f"transformers.{str(refusal.value).partition(' with ')[2]}", globals(), {"name": tmp_path})
    for text in (advised, read_weights(tmp_path, read_config(tmp_path, FAMILIES), torch.float32)):
        assert_close(hf.swap_mixers(text)(IDS).logits, whole(IDS).logits)


def test_a_model_that_shares_the_config_stays_stock():
    model = make_stock("llama")
    other = type(model)(model.config)
    hf.swap_mixers(model, into="path")
    assert type(other.config) is transformers.LlamaConfig
    assert not hasattr(other.config, "mixer_types")
    assert model.config is model.model.config is model.model.layers[0].mlp.config


def test_padding_packing_and_the_routers_loss():
    stock = make_stock("qwen3_5_moe_text")
    model, mask = hf.swap_mixers(copy.deepcopy(stock)), torch.tensor([[1] * 9, [1] * 6 + [0] * 3])
    ours, theirs = (x(IDS, attention_mask=mask, output_router_logits=True) for x in (model, stock))
    assert_close(ours.logits[mask.bool()], theirs.logits[mask.bool()])
    assert_close(ours.aux_loss, theirs.aux_loss)

    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4], [0, 1, 0, 1, 2, 3, 0, 0, 0]])
    packed = model(IDS, attention_mask=mask, position_ids=positions).logits
    for row, part in ((0, slice(4, 9)), (1, slice(2, 6))):
        assert_close(packed[row, part], stock(IDS[row, part][None]).logits[0])
    with pytest.raises(ValueError, match="position_ids must rise by 1"):
        model(IDS, position_ids=2 * torch.arange(9)[None])


def test_beams_embeddings_weights_and_tuples_are_as_in_the_stock_model():
    stock = make_stock("qwen2")
    model = hf.swap_mixers(copy.deepcopy(stock))
    for call in ({"inputs": IDS, "num_beams": 2}, {"inputs_embeds": stock.model.embed_tokens(IDS)}):
        assert torch.equal(*(x.generate(max_new_tokens=3, **call) for x in (model, stock)))
    assert_close(*(torch.stack(x(IDS, output_attentions=True).attentions) for x in (model, stock)))
    hidden, cache, states = model.model(IDS[:, :5], return_dict=False, output_hidden_states=True)
    assert torch.equal(states[-1], hidden)
    assert_close(model(IDS[:, 5:], None, None, cache).logits, stock(IDS).logits[:, 5:])
    with pytest.raises(ValueError, match="cache_implementation"):
        model.generate(IDS, max_new_tokens=1, cache_implementation="static")


def test_a_folder_opens_under_another_head_and_a_missing_weight_starts_afresh(tmp_path):
    model = hf.swap_mixers(make_stock("olmo_hybrid", "AutoModel"), into="path")
    model.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["layers.0.linear_attn.A_log"], tensors["layers.1.self_attn.w_conv1d.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors", metadata={"format": "pt"})
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).model
    assert all(torch.equal(x, loaded.state_dict()[name]) for name, x in tensors.items())
    rates, filters = loaded.layers[0].linear_attn.A_log.exp(), loaded.layers[1].self_attn.w_conv1d.weight
    assert ((rates >= 1) & (rates <= 16)).all()
    assert 0.2 < filters.std() < 0.5

    model.layers[1].self_attn.window = 3
    with pytest.raises(ValueError, match="has window 3 instead of None"):
        model.save_pretrained(tmp_path)


def test_a_classifier_scores_as_the_stock_one():
    stock = make_stock("gemma3_text", "AutoModelForSequenceClassification")
    model = pickle.loads(pickle.dumps(hf.swap_mixers(copy.deepcopy(stock))))
    assert_close(model(IDS).logits, stock(IDS).logits)


def test_trainer_learns_on_packed_batches_and_resumes(tmp_path):
    def trainer(model):
        arguments = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "per_device_train_batch_size": 2}
        arguments |= {"gradient_checkpointing": True, "use_cpu": True, "report_to": [], "disable_tqdm": True}
        return transformers.Trainer(
            model,
            transformers.TrainingArguments(tmp_path, **arguments),
            transformers.DataCollatorWithFlattening(),
            train_dataset=[{"input_ids": row} for row in IDS.tolist()],
        )

    model = hf.swap_mixers(make_stock("qwen3_5_text"), into="path")
    resumed, before = copy.deepcopy(model), model(IDS, labels=IDS).loss
    trainer(model).train()
    assert model(IDS, labels=IDS).loss < before - 0.5
    trainer(resumed).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-4")
    for other in (resumed, saved):
        torch.testing.assert_close(other.state_dict(), model.state_dict())


def test_the_manuals_first_example_runs_on_a_small_checkpoint(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "swapping.md").read_text(encoding="utf-8")
    code = re.search(r"```py\n(.*?)```", page, re.S)[1]
    monkeypatch.chdir(tmp_path)
    make_stock("qwen3_5_text", vocab_size=llamas.VOCAB_SIZE).save_pretrained("Qwen/Qwen3.5-0.8B")
    llamas.save_tokenizer("Qwen/Qwen3.5-0.8B")
    Path("text.txt").write_text("the books\n" * 2)
    exec(code.replace("max_steps=1000", "max_steps=1, use_cpu=True").replace("=40", "=2"), {})
    assert "It was a" in capsys.readouterr().out
    assert transformers.AutoTokenizer.from_pretrained("hybrid")("It was a").input_ids
    assert types_of(transformers.AutoModelForCausalLM.from_pretrained("hybrid")) == ["gated_deltanet", "path"]


def test_a_stock_models_adapter_fits_and_a_new_types_adapter_names_no_stock_base(tmp_path):
    peft = pytest.importorskip("peft")
    make_stock("qwen2").save_pretrained(tmp_path / "base")
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=2, init_lora_weights=False)
    theirs = peft.get_peft_model(copy.deepcopy(stock), copy.copy(lora))
    theirs.save_pretrained(tmp_path / "adapter")
    ours = peft.PeftModel.from_pretrained(hf.swap_mixers(copy.deepcopy(stock)), tmp_path / "adapter")
    assert_close(ours(IDS).logits, theirs(IDS).logits)
    with pytest.raises(ValueError, match="q_proj of layer 0 is a changed Linear; merge any adapter"):
        hf.swap_mixers(theirs.get_base_model())
    changed = peft.get_peft_model(hf.swap_mixers(stock, into="path"), lora)
    assert not changed.peft_config["default"].base_model_name_or_path


_WITHOUT_AN_IMPORT = """
import sys, pytest, transformers
load = transformers.AutoModelForCausalLM.from_pretrained
with pytest.raises(ValueError, match="trust_remote_code"):
    load(sys.argv[1], trust_remote_code=False)
model = load(sys.argv[1], trust_remote_code=True)
assert type(model.model.layers[1].self_attn).__name__ == "PaTHAttention"
model.save_pretrained(sys.argv[2])
"""


@pytest.mark.slow
def test_a_folder_needs_an_import_or_remote_code(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    first, second = tmp_path / "first", tmp_path / "second"
    hf.swap_mixers(make_stock("qwen3_moe"), into="path").save_pretrained(first)
    subprocess.run([sys.executable, "-c", _WITHOUT_AN_IMPORT, first, second], check=True)
    assert {x.name: x.read_bytes() for x in first.iterdir()} == {
        x.name: x.read_bytes() for x in second.iterdir()
    }


@pytest.mark.slow
@torch.no_grad()
def test_the_real_smollm2_generates_the_same():
    name = "HuggingFaceTB/SmolLM2-135M"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
    ids = torch.tensor([tokenizer.encode(hf.swap_mixers.__doc__)[:48]])
    logits, text = model(ids).logits, model.generate(ids, max_new_tokens=4)
    torch.testing.assert_close(hf.swap_mixers(model)(ids).logits, logits, rtol=0, atol=1e-3)
    assert torch.equal(model.generate(ids, max_new_tokens=4), text)


def test_the_benchmark_checks_a_side_before_it_times_it(monkeypatch):
    make_stock("qwen3_5_text")  # which imports its code with no flash-linear-attention
    assert qwen.training("swapped", qwen.TRIAL)["ms"] > 0
    monkeypatch.setattr(qwen, "LIMIT", 0)
    with pytest.raises(ValueError, match="the logits are off"):
        qwen.generation(["swapped"], qwen.TRIAL)


def test_the_benchmarks_sides_generate_in_turns_and_are_compared_within_each(monkeypatch):
    make_stock("qwen3_5_text")
    running, prompt_then_whole = qwen.running, iter([1, 5, 2, 5, 1, 9, 2, 12])
    monkeypatch.setattr(qwen, "running", lambda side: running(side.replace("fla", "stock")))
    monkeypatch.setattr(qwen, "wall_ms", lambda *_, **__: next(prompt_then_whole))
    monkeypatch.setattr(qwen, "TURNS", 2)
    monkeypatch.setattr(qwen.report, "machine_line", lambda run: "")
    figures = {"status": "ok"} | qwen.generation(["fla", "swapped"], qwen.TRIAL)
    page = qwen.page({"shape": vars(qwen.TRIAL), "parts": {"generate": figures}})
    assert page.endswith("| `swap_mixers` |  |  |  | 2.0 | 6.5 | 1.00 (0.75 to 1.25) |\n")


def test_the_benchmark_makes_tables_only_of_its_own_results(tmp_path, capsys):
    (tmp_path / "steps.json").write_text('{"suite": "steps"}')
    for name in "steps.json", "missing.json":
        with pytest.raises(SystemExit):
            qwen.main(["--from", str(tmp_path / name)])
        assert f"{name} is not a result file" in capsys.readouterr().err
