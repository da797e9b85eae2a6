"""Tiny Llama-family checkpoints with random weights, and a tokenizer for them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

VOCAB_SIZE = 300
LINE = "the naïve café sold 日本語 books to the other café\n"


def save_llama(folder, model_type="llama", **options):
    """Weights are large, and norms differ from 1, so that any wrong option moves the logits."""
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCAB_SIZE, "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-2}
    config = transformers.AutoConfig.for_model(model_type, initializer_range=0.2, **sizes | options)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            torch.nn.init.uniform_(parameter, 0.5, 1.5)
    model.save_pretrained(folder)
    return model


def save_tokenizer(folder):
    """A byte-level BPE that starts each text with a mark. It splits the Japanese of `LINE` into bytes."""
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=inner.pre_tokenizer.alphabet(),
        show_progress=False,
    )
    inner.train_from_iterator([LINE.replace("日本語", "")], trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>"
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
