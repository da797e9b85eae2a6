"""A small seqmix model as transformers builds it."""

import pytest
import torch

from seqmix import HybridLM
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


def assert_freshly_initialised(tensors, config):
    """Constants are equal, and draws have about the deviation that another draw has."""
    first, second = (HybridLM(config._as_hybrid()).state_dict() for _ in range(2))
    assert tensors.keys() == first.keys()
    for name, x in tensors.items():
        assert x.isfinite().all(), name
        if torch.equal(first[name], second[name]):
            assert torch.equal(x, first[name]), name
        elif x.numel() >= 48:
            assert 0.7 < x.std() / first[name].std() < 1.4, name
        elif name.endswith("A_log"):
            assert ((x.exp() >= 1) & (x.exp() <= 16)).all(), name
        elif name.endswith("dt_bias"):
            assert ((x.exp().log1p() >= 0.001) & (x.exp().log1p() <= 0.1)).all(), name
