"""A model works out its padding and documents once, however many layers it has."""

from unittest import mock

import pytest
import torch

import seqmix
from seqmix.layers import padding
from seqmix.ops import checks
from tests.layers.support import HIDDEN

MASK = torch.tensor([[0, 1, 1, 0, 1, 1]])


@pytest.mark.parametrize(
    ("keywords", "is_cached", "expected"),
    [
        ({"attention_mask": MASK}, False, (1, 1, 0)),
        ({"attention_mask": MASK}, True, (1, 0, 0)),
        ({"cu_seqlens": torch.tensor([0, 2, 5])}, False, (0, 1, 1)),
    ],
)
def test_packing_and_checks_happen_once_for_each_call(keywords, is_cached, expected):
    sizes = {"vocab_size": 11, "hidden_size": HIDDEN, "num_heads": 2, "num_layers": 4}
    model = seqmix.HybridLM(seqmix.HybridConfig(**sizes, layer_types="rope,gated_deltanet,path,tape"))
    with (
        mock.patch.object(padding.Packing, "of", wraps=padding.Packing.of) as packings,
        mock.patch.object(padding, "varlen_of", wraps=padding.varlen_of) as varlens,
        mock.patch.object(checks, "_check_boundaries", wraps=checks._check_boundaries) as checked,
    ):
        model(MASK, cache=model.new_cache(1) if is_cached else None, **keywords)
    assert (packings.call_count, varlens.call_count, checked.call_count) == expected


def test_metadata_is_not_combined_with_what_it_stands_for():
    with pytest.raises(ValueError, match="metadata stands for cu_seqlens and attention_mask"):
        seqmix.build("nope", HIDDEN, 2)(
            torch.zeros(1, 6, HIDDEN), attention_mask=MASK, metadata=padding.BatchMetadata()
        )
