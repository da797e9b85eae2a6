"""Every family with swapped mixers against the stock model. The manual's table is made from these tests."""

import copy
import functools

import pytest
import torch

from seqmix.integrations.families import FAMILIES
from seqmix.layers import SequenceMixer
from tests.integrations import family_table
from tests.integrations.families import assert_close, gradients, make_stock, random_ids, transformers
from tests.integrations.support import hf

every_family = pytest.mark.parametrize("family", FAMILIES)


@functools.cache
def pair(family):
    stock = make_stock(family)
    return stock, hf.swap_mixers(copy.deepcopy(stock))


def assert_same_gradients(ours, stock, theirs):
    """A swap only moves numbers, so it takes the stock gradients to where the swapped ones should be."""
    moved = copy.deepcopy(stock)
    moved.load_state_dict(theirs, strict=False)
    expected = dict(hf.swap_mixers(moved).named_parameters())
    assert ours.keys() == expected.keys()
    least = 0.01 * max(x.abs().max().item() for x in expected.values())  # A bias on k has no gradient.
    for name in ours:
        assert_close(ours[name], expected[name], least)


@every_family
def test_logits_and_gradients(family):
    (stock, swapped), ids = pair(family), random_ids(2, 11)
    assert sum(isinstance(module, SequenceMixer) for module in swapped.modules()) == 2
    ours, theirs = (model(ids, labels=ids, output_hidden_states=True) for model in (swapped, stock))
    assert type(ours) is type(theirs)
    assert_close(ours.logits, theirs.logits)
    assert_close(torch.stack(ours.hidden_states), torch.stack(theirs.hidden_states))
    assert_same_gradients(gradients(swapped, ours.loss), stock, gradients(stock, theirs.loss))


@every_family
def test_packed_training(family):
    (stock, swapped), documents = pair(family), random_ids(1, 13).split([7, 6], dim=1)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": ids[0].tolist()} for ids in documents])
    ours = swapped(**batch, num_items_in_batch=11)
    theirs = [stock(ids, labels=ids, num_items_in_batch=11) for ids in documents]
    assert_close(ours.logits, torch.cat([out.logits for out in theirs], dim=1))
    assert_same_gradients(gradients(swapped, ours.loss), stock, gradients(stock, sum(x.loss for x in theirs)))


@every_family
def test_cached_generation(family):
    ids, mask = random_ids(2, 6), torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    call = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    theirs, ours = (model.generate(ids, attention_mask=mask, **call) for model in pair(family))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@every_family
def test_assisted_decoding(family):
    (stock, swapped), ids = pair(family), random_ids(1, 5)
    assistant = copy.deepcopy(swapped)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    expected = stock.generate(ids, max_new_tokens=6)
    # It never drafts the second token, so some of its draft has to be taken back.
    assistant.lm_head.register_forward_hook(lambda _, x, y: y.index_fill(-1, expected[0, 6], -1e9))
    assert torch.equal(swapped.generate(ids, max_new_tokens=6, assistant_model=assistant), expected)


@every_family
def test_path_saves_and_loads(family, tmp_path):
    model, ids = hf.swap_mixers(copy.deepcopy(pair(family)[0]), into="path"), random_ids(2, 9)
    assert model.config.mixer_types[1]["type"] == "path"
    model.save_pretrained(tmp_path)
    loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True, experts_implementation="eager"
    )
    assert type(loaded) is type(model)
    assert not any(notes.values())
    with torch.no_grad():
        torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    with pytest.raises(Exception, match="This model has seqmix layers"):
        type(pair(family)[0]).from_pretrained(tmp_path)


def test_the_manuals_table_is_that_of_a_run_of_every_family():
    assert family_table.PAGE.read_text() == family_table.table(lambda test: "passed")
