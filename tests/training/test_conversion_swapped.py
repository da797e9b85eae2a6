"""Converting the families that no `HybridLM` can hold, and types of one's own."""

import math

import pytest
import torch
import torch.nn.functional as F

import seqmix
from seqmix.cli import main
from seqmix.integrations.families import FAMILIES
from seqmix.layers import RoPEAttention, registry
from seqmix.training.conversion import convert, run
from seqmix.training.conversion.student import build_student, choose_layers
from tests.integrations.families import make_stock, transformers
from tests.integrations.llamas import LINE, VOCAB_SIZE, save_tokenizer
from tests.integrations.support import hf  # noqa: F401  # which registers the Auto classes
from tests.training.support import weights_file

SHORT = {"device": "cpu", "seq_len": 12, "batch_size": 2, "held_out": 26, "match_steps": 1, "distil_steps": 1}


def save_teacher(folder, family):
    (folder / "text").write_text(LINE * 30, encoding="utf-8")
    stock = make_stock(family, vocab_size=VOCAB_SIZE)
    stock.save_pretrained(folder / "teacher")
    save_tokenizer(folder / "teacher")
    return stock


@pytest.mark.parametrize(
    "family",
    [pytest.param(x, marks=() if x in ("gemma2", "gpt_oss") else pytest.mark.slow) for x in FAMILIES],
)
def test_conversion(family, tmp_path, monkeypatch):
    """The figures are those of the stock model, and of the saved one in transformers."""
    stock, corpora, tokenized = save_teacher(tmp_path, family), [], run.tokenized
    monkeypatch.setattr(run, "tokenized", lambda *x, **y: corpora.append(tokenized(*x, **y)) or corpora[0])
    found = convert(tmp_path / "teacher", tmp_path / "text", tmp_path / "out", **SHORT).perplexities
    student, windows = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        corpora[0].held_out,
    )
    assert "path" in [spec["type"] for spec in student.config.mixer_types]
    assert found["match"] != found["copied"]
    for name, model in {"teacher": stock, "distil": student}.items():
        loss = F.cross_entropy(model(windows[:, :-1].long()).logits.mT, windows[:, 1:].long())
        assert found[name] == pytest.approx(math.exp(loss.item()), rel=1e-4)


def test_it_resumes_exports_generates_and_converts_again(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_teacher(tmp_path, "gemma3_text")
    settings = SHORT | {"layers": [1], "dtype": "bfloat16"}
    model = convert("teacher", "text", "whole", train_steps=2, **settings).model
    convert("teacher", "text", "out", **settings)
    convert("teacher", "text", "out", train_steps=2, resume=True, **settings)
    assert main(["export", "out", "--out", "exported"]) == 0
    assert len({weights_file(tmp_path / name) for name in ("whole", "out", "exported")}) == 1

    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    prompt = torch.tensor([tokenizer.encode("the café")])
    ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4)[0]
    capsys.readouterr()
    flags = ["--prompt=the café", "--temperature=0", "--max-new-tokens=4", "--device=cpu"]
    assert main(["generate", "exported", *flags]) == 0
    shown = "".join(
        x if x.isprintable() else "\ufffd" for x in tokenizer.decode(ids, skip_special_tokens=True)
    )
    assert capsys.readouterr().out == f"{shown}\n"

    again = convert("exported", "text", "again", to="path_fox", **SHORT).model
    assert [spec["type"] for spec in again.config.mixer_types] == ["path_fox", "path"]
    make_stock("gemma3_text", vocab_size=VOCAB_SIZE, query_pre_attn_scalar=5).save_pretrained("teacher")
    with pytest.raises(ValueError, match="another MODEL"):
        convert("teacher", "text", "out", train_steps=2, resume=True, **settings)


def test_a_subclass_of_rope_is_converted_with_the_options_that_it_fixes(monkeypatch):
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))

    @seqmix.register("local")
    class Local(RoPEAttention):
        def __init__(self, hidden_size, num_heads, **options):
            super().__init__(hidden_size, num_heads, window=3, qk_norm=True, **options)

    sizes = {"vocab_size": 256, "hidden_size": 16, "num_heads": 2, "num_layers": 4}
    teacher = seqmix.HybridLM(seqmix.HybridConfig(layer_types="local,tape,nope,rope", **sizes))
    assert choose_layers(teacher, None) == [0, 3]
    old = teacher.layers[0].mixer
    torch.nn.init.normal_(old.q_norm.weight)
    new = build_student(teacher, "path", [0, 3], seed=0).layers[0].mixer
    assert new.window == 3
    assert torch.equal(new.maybe_q_norm.weight, old.q_norm.weight)


@pytest.mark.parametrize("q_lora_rank", [None, 48])
def test_latent_attention_starts_near_its_teacher(q_lora_rank):
    spec = {"type": "mla", "rope_base": None, "kv_lora_rank": 48, "q_lora_rank": q_lora_rank, "head_v_dim": 8}
    torch.manual_seed(0)
    config = seqmix.HybridConfig(
        vocab_size=256, hidden_size=64, num_heads=2, num_layers=1, layer_types=[spec]
    )
    teacher, x = seqmix.HybridLM(config), torch.randn(2, 20, 64)
    student = build_student(teacher, "path", choose_layers(teacher, None), seed=0)
    old, new = (model.layers[0].mixer(x) for model in (teacher, student))
    assert (new - old).norm() < 0.3 * old.norm()  # Weights of its own would give 1.4 or so.
