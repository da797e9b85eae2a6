"""A small seqmix model as transformers builds it."""

import pytest
import torch

from tests.layers.support import set_decay

transformers = pytest.importorskip("transformers")
hf = pytest.importorskip("seqmix.integrations.transformers")


def make_model(pattern="gated_deltanet,path_fox", seed=0, **fields):
    """In float64 and with weak decay, so that a leak or a stale cache shows."""
    torch.manual_seed(seed)
    sizes = {"vocab_size": 11, "hidden_size": 16, "num_heads": 2, "num_layers": len(pattern.split(","))}
    model = hf.SeqmixForCausalLM(hf.SeqmixConfig(layer_types=pattern, **sizes | fields)).double().eval()
    set_decay(model, 0.01)
    return model


def random_ids(*shape, seed=0):
    return torch.randint(11, shape, generator=torch.Generator().manual_seed(seed))
