"""transformers' form of the model under context parallelism, tensor parallelism and FSDP2."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from seqmix.distributed import context_parallel, tensor_parallel
from tests.distributed.support import whole_of
from tests.integrations.families import make_stock, transformers
from tests.integrations.support import assert_freshly_initialised, hf, make_model, random_ids

pytestmark = pytest.mark.xdist_group("gloo")

IDS = random_ids(1, 12)


def own(x):
    return x.chunk(2, dim=1)[dist.get_rank()]


def make_twin(is_swapped, auto_class="AutoModelForCausalLM"):
    if is_swapped:
        return hf.swap_mixers(make_stock("llama", auto_class), into="path", layers=[1])
    return getattr(transformers, auto_class).from_config(make_model().config)


def check_slices(is_swapped):
    whole = make_twin(is_swapped) if is_swapped else make_model()
    model = context_parallel(copy.deepcopy(whole), dist.group.WORLD)
    mask, bounds = torch.arange(12)[None] >= 2, torch.tensor([0, 4, 9, 12])
    positions = torch.cat([torch.arange(size) for size in bounds.diff()])[None]
    for sliced, shared in [
        ({}, {}),
        ({"attention_mask": mask}, {}),
        ({}, {"cu_seqlens": bounds}),
        ({"position_ids": positions}, {"cu_seq_lens_q": bounds}),
    ]:
        actual = model(own(IDS), **{name: own(x) for name, x in sliced.items()}, **shared)
        torch.testing.assert_close(actual.logits, own(whole(IDS, **sliced, **shared).logits))

    targets = torch.nn.functional.pad(IDS[:, 1:], (0, 1), value=-100)
    loss = model(own(IDS), labels=own(IDS), shift_labels=own(targets), num_items_in_batch=11).loss.detach()
    dist.all_reduce(loss)
    torch.testing.assert_close(loss, whole(IDS, labels=IDS).loss)


def check_refusals(is_swapped):
    model = context_parallel(make_twin(is_swapped), dist.group.WORLD)
    for name in ("position_ids", "seq_idx"):
        with pytest.raises(ValueError, match=f"a slice of {name} cannot show where documents start"):
            model(own(IDS), **{name: own(torch.arange(12)[None] % 4)})
    with pytest.raises(ValueError, match=r"last boundary of cu_seq_lens_q .* 12, got \[0, 6\]"):
        model(own(IDS), cu_seq_lens_q=torch.tensor([0, 6]))
    with pytest.raises(ValueError, match="labels need shift_labels"):
        model(own(IDS), labels=own(IDS))
    with pytest.raises(ValueError, match="labels need shift_labels"):
        model.forward(own(IDS), None, None, None, None, own(IDS))
    classifier = make_twin(is_swapped, "AutoModelForSequenceClassification")
    with pytest.raises(ValueError, match="a sequence classifier needs each row's last token"):
        context_parallel(classifier, dist.group.WORLD)(own(IDS))
    assert context_parallel(classifier, None)(IDS).logits.shape == (1, 2)


def check_sharded_initialisation():
    config = make_model(tie_word_embeddings=True).config
    for initialise in (lambda model: model.apply(model._init_weights), lambda model: model.init_weights()):
        with torch.device("meta"):
            model = hf.SeqmixForCausalLM(config)
        for module in (*model.layers, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
        for tensor in model.to_empty(device="cpu").state_dict().values():
            tensor.fill_(torch.nan)
        initialise(model)
        assert_freshly_initialised({name: x.full_tensor() for name, x in model.state_dict().items()}, config)


def test_a_model_sharded_on_meta_is_initialised_whole(groups):
    groups[2].run(check_sharded_initialisation)


@pytest.mark.parametrize("is_swapped", [False, True])
@pytest.mark.parametrize("check", [check_slices, check_refusals])
def test_context_parallel_equals_one_process_or_refuses(check, is_swapped, groups):
    groups[2].run(check, is_swapped)


def check_tensor_parallel():
    whole = make_model().train()
    model = tensor_parallel(copy.deepcopy(whole), init_device_mesh("cpu", (2,)))
    model.gradient_checkpointing_enable()
    ids = torch.arange(12)[None] % 5

    def results(twin):
        twin(ids, labels=ids, num_items_in_batch=11).loss.backward()
        gradients = [whole_of(parameter.grad) for parameter in twin.eval().parameters()]
        return (
            gradients,
            twin.base_model(ids).last_hidden_state,
            twin.generate(ids, max_new_tokens=2, num_beams=2),
        )

    torch.testing.assert_close(results(model), results(whole))


def test_tensor_parallel_training_and_beam_search_equal_one_process(groups):
    groups[2].run(check_tensor_parallel)
