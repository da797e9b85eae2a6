"""A model's cache, and `generate`."""

import gc
import re
from pathlib import Path

import pytest
import torch

import seqmix
from seqmix import HybridConfig, HybridLM
from seqmix.layers import DeltaNet
from seqmix.models.generation import GraphedStep, Sampler
from tests.cache.support import assert_untouched
from tests.layers.support import CORE

IDS = torch.randint(11, (3, 70), generator=torch.Generator().manual_seed(0))
MASK = torch.stack([torch.arange(70) >= 9, torch.arange(70) < 58, torch.arange(70) % 9 == 4])


def make_model(device="cpu"):
    """One layer of each core type in float64, or on a GPU of each type at the other tests' head size."""
    torch.manual_seed(0)
    types = CORE if device == "cpu" else seqmix.layer_types()
    options = {} if device == "cpu" else {name: {"head_dim": 64} for name in types}
    sizes = {"vocab_size": 11, "hidden_size": 16, "num_heads": 2, "num_layers": len(types)}
    model = HybridLM(HybridConfig(**sizes, layer_types=types, layer_options=options)).eval()
    with torch.no_grad():
        model.embed_tokens.weight.mul_(0.05)  # so that the next token depends on more than the last one
    return model.double() if device == "cpu" else model.to(device)


@torch.no_grad()
def assert_greedy(model, ids, mask, tolerance):
    """Each new token has the largest logit of an uncached pass over its row alone."""
    new = ids.shape[1] - mask.shape[1]
    for row, real in zip(ids, mask, strict=True):
        alone = torch.cat([row[:-new][real], row[-new:]])
        logits = model(alone[None, :-1])[0, -new:]
        assert (logits.amax(1) - logits.gather(1, alone[-new:, None])[:, 0]).max() <= tolerance
    assert len(ids[:, -new:].unique()) > 3


def test_one_cache_serves_every_layer():
    model = make_model()
    cache, expected = model.new_cache(3, max_rollback=2), model(IDS, attention_mask=MASK)
    parts = zip(IDS.split([5, 0, 64, 1], 1), MASK.split([5, 0, 64, 1], 1), strict=True)
    torch.testing.assert_close(
        torch.cat([model(x, attention_mask=m, cache=cache) for x, m in parts], 1), expected
    )
    assert cache.lengths.tolist() == MASK.sum(1).tolist()
    cache.select([0, 0])
    cache.rollback([2, 1])
    logits = model(torch.stack([IDS[0, -2], IDS[0, -1]])[:, None], cache=cache)
    torch.testing.assert_close(logits[:, 0], expected[0, -2:])
    with pytest.raises(RuntimeError, match="cannot backpropagate"):
        logits.sum().backward()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model, cache: model(IDS[:, :3], cache=cache), "max_length=6"),
        (lambda model, cache: model(IDS[:2, :1], cache=cache), "the cache's 3 rows"),
        (lambda model, cache: model(IDS[:, :1] + 11, cache=cache), "input_ids must be in 0 to 10"),
        (lambda model, cache: model.float()(IDS[:, :1], cache=cache), "the cache holds torch.float64"),
        (
            lambda model, cache: model.layers[0].mixer(torch.zeros(3, 1, 16).double(), cache=cache),
            "a HybridLM",
        ),
    ],
)
def test_a_refused_call_leaves_every_layers_cache_as_it_was(misuse, message):
    model = make_model()
    cache = model.new_cache(3, max_length=6)
    model(IDS[:, :4], cache=cache)
    twin = cache.clone()
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(model, cache)
    assert_untouched(cache, twin)


def test_a_late_layer_that_cannot_be_cached_leaves_the_cache_empty():
    class Own(DeltaNet):
        def mix(self, heads, context):
            return heads["v"].cumsum(1)

    model = make_model()
    cache, model.layers[-1].mixer = model.new_cache(3), Own(16, 2, dtype=torch.float64)
    with pytest.raises(NotImplementedError, match="Own cannot take a cache"):
        model(IDS, cache=cache)
    assert_untouched(cache, model.new_cache(3))


def test_greedy_decoding_of_a_padded_batch():
    model, prompts = make_model(), IDS.masked_fill(~MASK, -1).int()
    ids = model.generate(prompts, 12, attention_mask=MASK.long())
    assert (ids.dtype, ids.shape) == (torch.int32, (3, 82))
    assert torch.equal(ids[:, :70], prompts)
    assert_greedy(model, ids.long(), MASK, 1e-12)
    assert torch.equal(model.generate(IDS, 0), IDS)


def test_a_row_ends_at_the_end_token_and_the_batch_when_all_have():
    model = make_model()

    def sample(**options):
        generator = torch.Generator().manual_seed(3)
        return model.generate(IDS[:, :4], 60, temperature=2, generator=generator, **options)[:, 4:]

    free = sample()
    ended = (free == 5).cumsum(1) > 0
    assert ended[:, -2].all()
    assert len(ended.sum(1).unique()) > 1
    assert torch.equal(sample(eos_token_id=5), free.masked_fill(ended, 5)[:, : (~ended).sum(1).max() + 1])

    def after_end(other):
        is_end = (free == 5) | (free == other)
        after = is_end.cumsum(1) > is_end
        return after, set(free[is_end & ~after].tolist())

    other = next(token for token in range(11) if len(after_end(token)[1]) == 2)  # Each must end some row.
    after = after_end(other)[0]
    assert torch.equal(
        sample(eos_token_id=[5, other]), free.masked_fill(after, 5)[:, : (~after).sum(1).max()]
    )


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [1, 4, 0, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 0, 4, 9]),
        ({"temperature": 1e-60}, [0, 1, 0, 0, 0]),
        ({"temperature": 1.0, "top_k": 2}, [0, 4, 0, 0, 3]),
        ({"temperature": 1.0, "top_k": 99, "top_p": 0.75}, [0, 4, 0, 2, 3]),
        ({"temperature": 1.0, "top_p": 1e-60}, [0, 1, 0, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(options, weights):
    logits = torch.tensor([1.0, 4, 0, 2, 3]).log().expand(20000, 5)
    tokens = Sampler(**options, generator=torch.Generator().manual_seed(0))(logits)
    shares, expected = tokens[:, 0].bincount(minlength=5) / 20000, torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(shares, expected, rtol=0.08, atol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": IDS[:, :0]}, r"at least one row and one token, got \[3, 0\]"),
        ({"input_ids": IDS[0]}, "input_ids must have shape"),
        ({"attention_mask": MASK * torch.tensor([[1], [0], [1]])}, "row 1 has none"),
        ({"max_new_tokens": -1}, "max_new_tokens must be an integer, 0 or more, got -1"),
        ({"temperature": float("nan")}, "temperature must be 0 or a positive number, got nan"),
        ({"temperature": None}, "temperature must be a number, got None"),
        ({"top_k": 0}, "top_k must be a positive integer, got 0"),
        ({"top_p": 1.5}, "top_p must be above 0 and at most 1, got 1.5"),
        ({"eos_token_id": 11}, "eos_token_id must be in 0 to 10, got 11"),
        ({"eos_token_id": [1, 11]}, "eos_token_id must be in 0 to 10, got 11"),
        ({"generator": 0}, "generator must be a torch.Generator or None, got 0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_model().generate(**{"input_ids": IDS} | arguments)


@pytest.mark.gpu
def test_graph_replay_gives_the_eager_tokens(monkeypatch):
    model, ids, mask = make_model("cuda"), IDS.cuda(), MASK.cuda()
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    for cuda_graph in (False, True, True):
        assert_greedy(model, model.generate(ids, 80, attention_mask=mask, cuda_graph=cuda_graph), mask, 1e-3)
    assert len(replays) == 2 * 78  # The prefill gives one token, and the warm-up another.

    seeds = (torch.Generator("cuda").manual_seed(0) for _ in range(2))
    assert torch.equal(*(model.generate(ids, 9, temperature=1, top_p=0.9, generator=seed) for seed in seeds))


@pytest.mark.gpu
def test_a_graph_that_becomes_garbage_does_not_spoil_a_capture():
    def step(x):
        if torch.cuda.is_current_stream_capturing():
            cycle = [older.pop()]
            cycle.append(cycle)
            del cycle
            _ = [[] for _ in range(100 * gc.get_threshold()[0])]  # enough to start a collection
        return x + 1

    x, older, newer = torch.zeros(1, device="cuda"), [GraphedStep(torch.neg)], GraphedStep(step)
    for _ in range(2):
        older[0](x)
    assert [newer(x + n).item() for n in range(3)] == [1, 2, 3]
    assert gc.isenabled() and not older


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "generation.md").read_text()
    names = {}
    for code in re.findall(r"```python\n(.*?)```", page, re.S):
        if "cuda" not in code or torch.cuda.is_available():
            exec(code, names)
    assert names["cache"].lengths.tolist() == ([101, 101] if torch.cuda.is_available() else [0, 3, 3])
