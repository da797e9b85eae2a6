"""`load_llama` against transformers' own models, and the tokenizer that goes with them."""

import io
import json
import sys

import pytest
import safetensors.torch
import torch

from seqmix import HybridLM
from seqmix.integrations import tokenizer as tokenizer_module
from seqmix.integrations.llama import load_llama
from seqmix.integrations.tokenizer import Tokenizer
from tests.integrations.llamas import LINE, VOCAB_SIZE, save_llama, save_tokenizer, tokenizers, transformers

SMOLLM = "HuggingFaceTB/SmolLM2-135M"
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
FAMILY = {
    "llama": {},
    "tied": {"tie_word_embeddings": True},
    "linear": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}},
    "llama3": {
        "rope_parameters": STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "yarn": {
        "rope_parameters": STRETCHED | {"rope_type": "yarn", "beta_fast": 2.0},
        "max_position_embeddings": 64,
    },
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen3": {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "biased": {"attention_bias": True},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "smollm3": {"model_type": "smollm3", "no_rope_layers": [1, 0], "pad_token_id": 0},
}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    change(weights)
    safetensors.torch.save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


@torch.no_grad()
def assert_same_logits(ours, theirs):
    ids = torch.randint(VOCAB_SIZE, (2, 40), generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(ours(ids), theirs(ids).logits, rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", FAMILY)
def test_logits_match_before_and_after_a_save(name, tmp_path):
    theirs = save_llama(tmp_path / "theirs", **FAMILY[name])
    ours = load_llama(tmp_path / "theirs")
    assert_same_logits(ours, theirs)
    assert (ours.lm_head.weight is ours.embed_tokens.weight) == (name in ("tied", "smollm3"))
    assert all(parameter.requires_grad for parameter in ours.parameters())
    ours.save(tmp_path / "ours")
    assert_same_logits(HybridLM.load(tmp_path / "ours"), theirs)


YARN = {"rope_type": "yarn", "factor": 4.0}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LENGTH = "original_max_position_embeddings"


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": YARN, LENGTH: 16},
        {"rope_parameters": LLAMA3, LENGTH: 16},
        {"rope_scaling": YARN | {LENGTH: 512}, LENGTH: 16, "rope_theta": 500},
        {"rope_scaling": LLAMA3 | {LENGTH: 512}, LENGTH: 16},
        {"rope_scaling": LLAMA3, "max_position_embeddings": 32},
        {"rope_scaling": {"type": "yarn", "factor": None, LENGTH: 16}, "max_position_embeddings": 128},
        {"rope_scaling": YARN | {LENGTH: 64, "mscale": 2.0, "mscale_all_dim": 0.5, "finetuned": True}},
        {"rope_scaling": YARN | {LENGTH: 64, "attention_factor": 0.7, "beta_fast": None, "truncate": False}},
        {"rope_scaling": {"type": "linear", "factor": 2.0, LENGTH: 16}},
        {"rope_parameters": {"rope_type": "default", "factor": 2.0, "rope_theta": 50}, "rope_theta": 9000},
    ],
)
def test_every_spelling_of_rope_gives_transformers_logits(changes, tmp_path):
    save_llama(tmp_path, num_hidden_layers=1)
    edit_config(tmp_path, **{"rope_parameters": None} | changes)
    assert_same_logits(load_llama(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_keys_that_transformers_ignores_are_ignored(model_type, tmp_path):
    save_llama(tmp_path, model_type)
    ignored = {"rope_interleaved": True, "partial_rotary_factor": 0.5, "use_bidirectional_attention": True}
    if model_type == "llama":
        ignored |= {"layer_types": ["full_attention"] * 2, "sliding_window": 3}
    else:
        ignored |= {"mlp_bias": True, "attention_bias": False, "sliding_window": 3}
    edit_config(tmp_path, **ignored)
    assert_same_logits(load_llama(tmp_path), transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_an_older_config_and_shards_load_in_any_dtype(tmp_path):
    theirs = save_llama(tmp_path / "new", **FAMILY["linear"])
    theirs.save_pretrained(tmp_path, max_shard_size="40KB")
    edit_config(
        tmp_path, rope_parameters=None, rope_theta=100, rope_scaling={"type": "linear", "factor": 2.0}
    )
    assert_same_logits(load_llama(str(tmp_path)), theirs)
    assert {x.dtype for x in load_llama(tmp_path, dtype=torch.bfloat16).parameters()} == {torch.bfloat16}


@pytest.mark.slow
@torch.no_grad()
def test_the_real_smollm2_matches_in_float32():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"cannot get {SMOLLM}: {error}")
    ids = torch.tensor([tokenizer.encode(HybridLM.generate.__doc__)[:128]])
    torch.testing.assert_close(load_llama(SMOLLM)(ids), theirs(ids).logits, rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gemma"}, "model_type='gemma'"),
        ({"model_type": "unheard_of"}, "model_type='unheard_of'"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"mlp_bias": True}, "mlp_bias=True"),
        ({"attention_dropout": 0.1}, "attention_dropout=0.1"),
        ({"is_causal": False}, "is_causal=False"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config="),
        ({"partial_rotary_factor": 0.5, "rope_parameters": YARN | {LENGTH: 16}}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type='dynamic'"),
        (
            {"model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"]},
            "ministral|layer_types",
        ),
        ({"num_hidden_layers": "two"}, "num_hidden_layers"),
        ({"model_type": "qwen3", "num_hidden_layers": 10**9}, "num_layers must be at most 4,096"),
        ({"vocab_size": 10**10}, "vocab_size must be at most"),
    ],
)
def test_an_option_that_cannot_be_reproduced_is_named_before_weights_are_read(changes, message, tmp_path):
    transformers.LlamaConfig(num_hidden_layers=2).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=message):
        load_llama(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: weights.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda weights: weights.update({"model.norm.bias": torch.ones(32)}), "norm.bias is not part"),
        (lambda weights: weights.update({"model.norm.weight": torch.ones(3)}), "model.norm.weight has"),
    ],
)
def test_weights_that_differ_from_the_config_are_named(change, message, tmp_path):
    save_llama(tmp_path)
    edit_weights(tmp_path, change)
    with pytest.raises(ValueError, match=message):
        load_llama(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("pytorch_model.bin", "version https://git-lfs.github.com/spec/v1"),
        ("pytorch_model.bin", ""),
        ("model.safetensors.index.json", "{}"),
        ("model.safetensors.index.json", "{"),
        ("config.json", "[]"),
    ],
)
def test_a_damaged_folder_is_explained(name, content, tmp_path):
    save_llama(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / name).write_text(content)
    with pytest.raises((ValueError, OSError), match=r"cannot load the (weights|config) of .*: \S"):
        load_llama(tmp_path)


def test_the_sources_choice_of_attention_does_not_matter(tmp_path):
    save_llama(tmp_path)
    edit_config(tmp_path, attn_implementation="flash_attention_2")
    assert len(load_llama(tmp_path).layers) == 2


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"seqmix\[hf\]"):
        load_llama(tmp_path)


def test_a_file_is_encoded_in_pieces_and_decoded_in_whole_characters(tmp_path, monkeypatch):
    theirs, text = save_tokenizer(tmp_path), LINE + "日本語" * 40 + LINE
    ours = Tokenizer(tmp_path, VOCAB_SIZE)
    monkeypatch.setattr(tokenizer_module, "_PIECE_BYTES", 2)
    stored = ours.encode_file(io.BytesIO(text.encode()), io.BytesIO())
    assert theirs.decode(torch.frombuffer(bytearray(stored.getvalue()), dtype=ours.dtype)) == text
    assert ours.encode(text) == theirs.encode(text)
    assert ours.start_token == theirs.bos_token_id
    assert "".join(ours.decode(ours.encode(text))) == text


def test_decoding_keeps_the_spaces_that_a_tokenizer_drops_at_the_start(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1, "?": 2}, unk_token="?"))
    inner.pre_tokenizer, inner.decoder = (
        tokenizers.pre_tokenizers.Metaspace(),
        tokenizers.decoders.Metaspace(),
    )
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(tmp_path)
    ours, text = Tokenizer(tmp_path, 3), " ".join("ab" * 10)
    assert (ours.start_token, "".join(ours.decode(ours.encode(text)))) == (None, text)
    with pytest.raises(ValueError, match="has 3 tokens, but the model has 2"):
        Tokenizer(tmp_path, 2)
