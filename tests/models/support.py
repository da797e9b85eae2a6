"""A small `HybridLM`, and what it means for two to be the same."""

from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from seqmix import HybridConfig, HybridLM

# Written once, by the first release of the format. A change that needs it rewritten breaks users' models.
FORMAT_1 = Path(__file__).parent / "format_1"
# The other types, tied and in shards, as `save_pretrained` wrote them.
FORMAT_1_TRANSFORMERS = Path(__file__).parent / "format_1_transformers"
IDS = torch.arange(12).view(2, 6) % 11


def make_model(layer_types="gated_deltanet", hidden_size=16, vocab_size=11, **fields):
    return HybridLM(
        HybridConfig(
            vocab_size=vocab_size,
            hidden_size=hidden_size,
            num_heads=2,
            num_layers=2,
            layer_types=layer_types,
            **fields,
        )
    )


def assert_same_model(actual, expected):
    assert actual.config == expected.config
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(actual.eval()(IDS), expected.eval()(IDS))


class LogitRows(TorchDispatchMode):
    """Finds the `most` tokens whose logits any op has returned."""

    def __init__(self, vocab_size):
        super().__init__()
        self.vocab_size, self.most = vocab_size, 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        out = function(*arguments, **keywords or {})
        if isinstance(out, torch.Tensor) and out.shape[-1:] == (self.vocab_size,):
            self.most = max(self.most, out.numel() // self.vocab_size)
        return out
