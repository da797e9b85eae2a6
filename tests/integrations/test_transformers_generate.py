"""transformers' `generate` on a seqmix cache gives what it gives with no cache."""

import copy

import pytest
import torch

from seqmix.layers import Cache
from tests.integrations.support import make_model, random_ids, transformers
from tests.layers.support import CORE, types_like

pytestmark = pytest.mark.xdist_group("fla")

IDS = random_ids(2, 7)
LEFT_PADDED = (torch.arange(7) >= torch.tensor([[3], [0]])).long()


def generate(model, ids, mask=None, max_new_tokens=6, **keywords):
    """The tokens and every step's logits, since a tiny model's tokens alone could hide a fault."""
    torch.manual_seed(0)
    out = model.generate(
        ids.to(model.device),
        attention_mask=(torch.ones_like(ids) if mask is None else mask).to(model.device),
        max_new_tokens=max_new_tokens,
        output_logits=True,
        return_dict_in_generate=True,
        **keywords,
    )
    return out.sequences, torch.stack(out.logits, dim=1)


@types_like(*CORE)
def test_beams_over_a_left_padded_batch(name):
    model = make_model(f"{name},{name}")
    beams = {"num_beams": 3, "num_return_sequences": 2}
    uncached = generate(model, IDS, LEFT_PADDED, use_cache=False, **beams)
    torch.testing.assert_close(generate(model, IDS, LEFT_PADDED, **beams), uncached)


@pytest.mark.parametrize(
    "how",
    [{}, {"do_sample": True, "top_k": 5, "num_return_sequences": 2}, {"repetition_penalty": 2.0}],
    ids=str,
)
def test_greedy_and_sampled_tokens(how, device):
    model, fed = make_model().to(device), []
    uncached = generate(model, IDS, LEFT_PADDED, use_cache=False, **how)
    model.embed_tokens.register_forward_hook(lambda _, ids, y: fed.append(y.shape[1]))
    torch.testing.assert_close(generate(model, IDS, LEFT_PADDED, **how), uncached)
    assert fed == [7, 1, 1, 1, 1, 1]


def test_a_left_padded_row_continues_as_it_would_alone():
    model = make_model()
    tokens, logits = generate(model, IDS, LEFT_PADDED)
    torch.testing.assert_close((tokens[:1, 3:], logits[:1]), generate(model, IDS[:1, 3:]))
    chunked = generate(model, IDS, LEFT_PADDED, prefill_chunk_size=2)
    torch.testing.assert_close(chunked, (tokens, logits))


def drafter(model, tokens, schedule="constant"):
    model.generation_config.update(
        num_assistant_tokens=tokens, num_assistant_tokens_schedule=schedule, assistant_confidence_threshold=0
    )
    return model


@pytest.fixture
def rollbacks(monkeypatch):
    """The depths that seqmix caches were rolled back by."""
    depths, rollback = [], Cache.rollback
    monkeypatch.setattr(Cache, "rollback", lambda self, n: rollback(self, n) or depths.append(int(n.max())))
    return depths


@types_like(*CORE, slow=["mla"])
def test_assisted_decoding(name, rollbacks):
    model = make_model(f"{name},{name}")
    assistant = drafter(make_model(name, seed=1), 3)
    assisted = generate(model, IDS[:1], LEFT_PADDED[:1], assistant_model=assistant)
    torch.testing.assert_close(assisted, generate(model, IDS[:1], LEFT_PADDED[:1], use_cache=False))
    assert max(rollbacks) == 3


def test_drafts_may_outgrow_the_caches_allowance(device):
    model = make_model().to(device)
    uncached = generate(model, IDS[:1], max_new_tokens=34, use_cache=False)
    assistant = drafter(copy.deepcopy(model), 1, "heuristic")
    seen = []

    def spoil_the_fourth_draft(module, arguments, logits):
        seen.append(None)
        return -logits if len(seen) == 1 + 3 + 5 + 1 else logits

    assistant.lm_head.register_forward_hook(spoil_the_fourth_draft)
    torch.testing.assert_close(
        generate(model, IDS[:1], max_new_tokens=34, assistant_model=assistant), uncached
    )


def test_drafts_from_the_prompt_and_from_another_kind_of_model():
    model, ids = make_model(), torch.arange(11).repeat(1, 2)
    uncached = generate(model, ids, use_cache=False)
    torch.testing.assert_close(generate(model, ids, prompt_lookup_num_tokens=3), uncached)
    config = transformers.GPT2Config(
        vocab_size=11, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=None
    )
    other = drafter(transformers.GPT2LMHeadModel(config).eval(), 3)
    torch.testing.assert_close(generate(model, ids, assistant_model=other), uncached)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
def test_a_cached_prompt_can_be_copied_and_continued():
    model, prompt = make_model(), transformers.DynamicCache()
    model(IDS[:, :5], attention_mask=LEFT_PADDED[:, :5], past_key_values=prompt)
    whole = generate(model, IDS, LEFT_PADDED)
    for _ in range(2):
        torch.testing.assert_close(
            generate(model, IDS, LEFT_PADDED, past_key_values=copy.deepcopy(prompt)), whole
        )


@pytest.mark.parametrize("allowance", [0, 4])
def test_a_cache_can_be_cropped_to_any_depth_and_its_rows_chosen(allowance):
    model, cache = make_model(), transformers.DynamicCache()
    mask = torch.tensor([[0, 1, 1, 1, 0, 1, 1], [1] * 7])
    model(IDS, attention_mask=mask, cache=cache)
    cache.reset()
    cache.activate_past_recording()
    cache.layers[0]._wanted_rollback = allowance
    model(IDS, attention_mask=mask, cache=cache)
    cache.crop(-4)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([2, 1]))
    assert cache.get_seq_length() == 3
    ids, mask = IDS.flip(0), mask.flip(0)
    ids[:, 3:] = random_ids(2, 4, seed=1)
    expected = model(ids, attention_mask=mask).logits[:, 3:]
    torch.testing.assert_close(model(ids[:, 3:], attention_mask=mask, cache=cache).logits, expected)


def test_generation_from_embeddings():
    model = make_model()
    embeddings = model.embed_tokens(IDS).detach()
    new = model.generate(inputs_embeds=embeddings, attention_mask=LEFT_PADDED, max_new_tokens=6)
    assert torch.equal(new, generate(model, IDS, LEFT_PADDED)[0][:, 7:])


def test_what_a_cache_cannot_do_is_explained_and_leaves_it_whole():
    model, cache = make_model(), transformers.DynamicCache()
    with pytest.raises(ValueError, match="cache_implementation must be None or 'dynamic', got 'static'"):
        generate(model, IDS, cache_implementation="static")
    with pytest.raises(TypeError, match="takes a plain DynamicCache, got Cache"):
        model(IDS, cache=model.new_cache(2))
    foreign = transformers.DynamicCache()
    foreign.update(torch.ones(2, 1, 3, 4), torch.ones(2, 1, 3, 4), 0)
    with pytest.raises(ValueError, match="filled by a model that is not a seqmix model"):
        model(IDS, cache=foreign)

    model(inputs_embeds=model.embed_tokens(IDS[:, :5]), cache=cache)
    with pytest.raises(ValueError, match="cannot crop 2 tokens from a cache fed with inputs_embeds"):
        cache.crop(-2)
    with pytest.raises(ValueError, match="crop takes minus the number"):
        cache.crop(2)
    with pytest.raises(ValueError, match="must have the cache's 2 rows"):
        model(IDS[:1], cache=cache)
    with pytest.raises(ValueError, match="attention_mask must have shape"):
        model(IDS[:, 5:], attention_mask=LEFT_PADDED[:, 1:], cache=cache)
    with pytest.raises(ValueError, match="cache must come from this SeqmixForCausalLM"):
        make_model()(IDS, cache=cache)
    torch.testing.assert_close(model(IDS[:, 5:], cache=cache).logits, model(IDS).logits[:, 5:])


@pytest.mark.gpu
def test_generation_on_the_kernels():
    model = make_model(hidden_size=128).float().cuda()
    assistant = drafter(make_model(hidden_size=128, seed=1).float().cuda(), 3)
    for rows, how in [(2, {}), (2, {"num_beams": 2}), (1, {"assistant_model": assistant})]:
        tokens, _ = generate(model, IDS[:rows], LEFT_PADDED[:rows], **how)
        how.pop("assistant_model", None)
        assert torch.equal(tokens, generate(model, IDS[:rows], LEFT_PADDED[:rows], use_cache=False, **how)[0])
