"""Context parallelism by states: any number of heads, little traffic, and documents kept apart."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from seqmix.distributed import context_parallel
from seqmix.layers import DeltaNet, GatedDeltaNet, RotaryEmbedding
from tests.distributed.support import sliced_outcome
from tests.layers.support import HIDDEN, assert_same, make_layer, noise, outcome

pytestmark = pytest.mark.xdist_group("gloo")


class RotaryDeltaNet(GatedDeltaNet):
    passes_states = True

    def __init__(self, hidden_size, num_heads, **options):
        super().__init__(hidden_size, num_heads, **options)
        self.rotary = RotaryEmbedding(self.head_dim)

    def mix(self, heads, context):
        return super().mix(heads | {"k": self.rotary(heads["k"], context)}, context)


def pair(name, **options):
    whole = make_layer(name, **options)
    return whole, context_parallel(copy.deepcopy(whole), dist.group.WORLD)


def check_short_slices(name, options):
    """With 2 tokens a rank, a convolution reaches over several ranks, and some have no real token."""
    whole, layer = pair(name, num_heads=1, head_dim=4, **options)
    masks = torch.tensor([[1, 0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 0, 0, 1, 0], [0] * 8])
    boundaries = [0, 8], [0, 1, 7], [0, 2, 2, 4, 8, 8], [0, 3, 4], [0, 0]
    for rows, keywords in [
        (2, {}),
        (3, {"attention_mask": masks}),
        *[(1, {"cu_seqlens": torch.tensor(bounds)}) for bounds in boundaries],
    ]:
        x = noise(rows, 8, HIDDEN, like=whole)
        assert_same(sliced_outcome(layer, x, **keywords), outcome(whole, x, **keywords))
    assert layer(x[:, :0]).shape == (1, 0, HIDDEN)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (RotaryDeltaNet, {"conv_size": 6, "num_v_heads": 3}),
        ("delta_product", {"conv_size": 1, "allow_neg_eigval": True}),
    ],
)
def test_one_head_runs_on_four_ranks_however_short_the_slices(name, options, groups):
    groups[4].run(check_short_slices, name, options)


def check_isolation():
    whole, layer = pair("gated_deltanet")
    for twin in (whole, layer):
        twin.v_proj.weight.data *= 100  # so that 1e308 overflows in the values, and so in the state
    bounds = torch.tensor([0, 3, 9, 12, 14, 15])  # The slices have 4 tokens each.
    clean = noise(1, 16, HIDDEN, like=whole)
    expected = outcome(whole, clean, cu_seqlens=bounds)
    for document, poison in [(0, torch.nan), (1, torch.nan), (1, 1e308), (2, torch.inf), (4, torch.nan)]:
        start, end = bounds[document : document + 2]
        x, others = clean.clone(), (torch.arange(16) < start) | (torch.arange(16) >= end)
        x[:, start:end], x[:, 15] = poison, torch.nan
        actual = sliced_outcome(layer, x, cu_seqlens=bounds)
        assert not actual["output"][:, start:end].isfinite().all()
        assert_same(
            *({key: found[key][:, others] for key in ("output", "x")} for found in (actual, expected))
        )


def test_a_nan_or_an_overflow_stays_in_its_document(groups):
    groups[4].run(check_isolation)


def check_traffic():
    whole, layer = pair("gated_deltanet", num_v_heads=4, head_v_dim=5)

    def sent(length):
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
            layer(noise(1, length, HIDDEN, like=whole))
        return sum(call.args[1].numel() for call in all_to_all.call_args_list) // dist.get_world_size()

    shape, state, halo = 2, 4 * 8 * (8 + 5), 3 * (2 * 2 * 8 + 4 * 5)
    assert sent(4) == sent(200) == shape + state + halo


def test_what_a_rank_sends_does_not_grow_with_the_length(groups):
    groups[2].run(check_traffic)


def check_own_mix():
    class Hybrid(DeltaNet):
        def mix(self, heads, context):
            return super().mix(heads, context) + context.attention(heads["q"], heads["k"], heads["v"])

    whole, layer = pair(Hybrid)
    x = noise(1, 8, HIDDEN, like=whole)
    assert_same(sliced_outcome(layer, x), outcome(whole, x))
    Hybrid.passes_states = True
    with pytest.raises(NotImplementedError, match="passes_states = True may look along time only through"):
        layer(x)


def test_a_subclass_with_a_mix_of_its_own_trades_heads(groups):
    groups[2].run(check_own_mix)
