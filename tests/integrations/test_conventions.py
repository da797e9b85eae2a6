"""What works for transformers' own Llama works for a seqmix model with its weights, and gives the same."""

import copy
import io

import pytest
import torch

from seqmix.integrations.llama import load_llama
from tests.integrations.llamas import save_llama
from tests.integrations.support import hf, make_model, random_ids, transformers

pytestmark = [pytest.mark.xdist_group("fla"), pytest.mark.filterwarnings("ignore:`past_key_values`")]

IDS = random_ids(2, 9)
MASK = (torch.arange(9) >= torch.tensor([[2], [0]])).long()
CACHE = hf.cache.CACHE_KEYWORD
newer = pytest.mark.skipif(CACHE != "cache", reason="this transformers' Llama does not take it")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    theirs = save_llama(folder / "theirs", vocab_size=11, bos_token_id=None, eos_token_id=None)
    load_llama(folder / "theirs").save(folder / "ours")
    return hf.SeqmixForCausalLM.from_pretrained(folder / "ours"), theirs


@pytest.fixture
def assert_same(originals):
    """Run a function on a copy of each model, and compare what it returns."""

    def compare(use):
        results = []
        for model in originals:
            torch.manual_seed(0)
            results.append(use(copy.deepcopy(model)))
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)

    return compare


@pytest.mark.parametrize(
    "keywords",
    [
        {"labels": IDS},
        {"labels": IDS, "num_items_in_batch": 5, "ignore_index": 3},
        {"labels": IDS, "shift_labels": IDS.flip(1)},
        {"output_hidden_states": True},
        {"output_attentions": True, "use_cache": False},
        {"logits_to_keep": 2},
        {"logits_to_keep": torch.tensor([0, 4])},
        {"position_ids": torch.arange(9)[None] + 5},
        {"position_ids": torch.arange(9)[None] % 5, "use_cache": False},
        {"attention_mask": torch.ones(2, 9)},
        {"use_cache": False},
        {"use_cache": True},
        pytest.param({"output_hidden_states": [0, -1]}, marks=newer),
        pytest.param({"output_hidden_states": 1}, marks=newer),
        pytest.param({"logits_to_keep": torch.tensor([[1], [7]])}, marks=newer),
        pytest.param({"logits_to_keep": IDS > 5}, marks=newer),
    ],
    ids=",".join,
)
def test_forward_returns_the_same_fields(keywords, assert_same):
    def use(model):
        if "output_attentions" in keywords:  # Llama gives none under SDPA
            model.set_attn_implementation("eager")
        out = model(IDS, **keywords)
        assert len(model(IDS, return_dict=False, **keywords)) == len(out)
        return {name: x.get_seq_length() if name == CACHE else x for name, x in out.items()}

    assert_same(use)


@pytest.mark.parametrize("use_cache", [None, True])
@pytest.mark.parametrize("mode", ["no_grad", "inference_mode", "enable_grad"])
@pytest.mark.parametrize("embedded", [False, True])
def test_a_decoding_loop_written_by_hand(use_cache, mode, embedded, assert_same):
    def use(model):
        prompt = {"inputs_embeds": model.get_input_embeddings()(IDS[:, :5])} if embedded else {}
        prompt = prompt or {"input_ids": IDS[:, :5]}
        out, logits = model(**prompt, attention_mask=MASK[:, :5], use_cache=use_cache), []
        for end in range(6, 9):
            past = out.past_key_values
            out = model(IDS[:, end - 1 : end], attention_mask=MASK[:, :end], past_key_values=past)
            logits.append(out.logits)
        return logits

    with getattr(torch, mode)():
        assert_same(use)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("use_cache", [None, True])
def test_a_call_that_returns_a_cache_can_be_backpropagated_through(training, use_cache, assert_same):
    def use(model):
        out = model.train(training)(IDS, labels=IDS, use_cache=use_cache)
        out.loss.backward()
        return model.get_input_embeddings().weight.grad, out.past_key_values.get_seq_length()

    assert_same(use)


@pytest.mark.parametrize(
    "how",
    [
        {"num_beams": 2},
        {"do_sample": True, "top_p": 0.9, "num_return_sequences": 2},
        {"eos_token_id": [2, 3, 4], "pad_token_id": 0},
        {"guidance_scale": 2.0},
    ],
    ids=",".join,
)
def test_generate_gives_the_same_tokens(how, assert_same):
    assert_same(lambda model: model.generate(IDS, attention_mask=MASK, max_new_tokens=4, **how))


@pytest.mark.filterwarnings("ignore:'pin_memory'")
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_trainer_takes_the_same_steps_and_predicts_the_same(smoothing, assert_same, tmp_path):
    pytest.importorskip("accelerate")
    rows = [{"input_ids": row, "labels": row} for row in (torch.arange(8)[:, None] + torch.arange(6)) % 11]
    settings = {"max_steps": 2, "learning_rate": 0.1, "optim": "sgd", "save_strategy": "no", "use_cpu": True}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "report_to": []}

    def use(model):
        arguments = transformers.TrainingArguments(tmp_path, label_smoothing_factor=smoothing, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        model.config.use_cache = True
        out = trainer.predict(rows)
        return loss, out.predictions, out.metrics["test_loss"]

    assert_same(use)


def test_a_smaller_num_hidden_layers_exits_early(assert_same):
    def use(model):
        model.config.num_hidden_layers = 1
        past = model(IDS[:, :8]).past_key_values
        out = model(IDS[:, 8:], past_key_values=past, output_hidden_states=True)
        return out.logits, out.hidden_states

    assert_same(use)


def test_a_subclass_is_still_a_causal_model_to_trainer():
    class Mine(hf.SeqmixForCausalLM):
        pass

    assert Mine(make_model().config)._get_name() in hf.registration.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def test_loaded_weights_survive_initialisation(assert_same, tmp_path):
    def use(model):
        model.init_weights()
        first = model(IDS).logits
        model.save_pretrained(tmp_path / model.config.model_type)
        model = type(model).from_pretrained(tmp_path / model.config.model_type)
        return first, model.apply(model._init_weights)(IDS).logits

    assert_same(use)


def test_offloaded_layers_generate_the_same(assert_same, tmp_path):
    pytest.importorskip("accelerate")

    def use(model):
        folder, prefix = tmp_path / model.config.model_type, "model." * hasattr(model, "model")
        model.save_pretrained(folder)
        places = {f"{prefix}{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
        places |= {f"{prefix}layers.1": "disk", "lm_head": "cpu"}
        model = type(model).from_pretrained(folder, device_map=places, offload_folder=folder / "offload")
        model.save_pretrained(folder / "again")
        return model(IDS).logits, model.generate(IDS, attention_mask=MASK, max_new_tokens=3)

    assert_same(use)


@torch.no_grad()
def test_a_mask_may_change_for_tokens_that_are_cached():
    model = make_model()
    past = model(IDS[:, :6], use_cache=True).past_key_values
    logits = model(IDS[:, 6:], attention_mask=MASK, past_key_values=past).logits
    torch.testing.assert_close(logits, model(IDS, attention_mask=MASK).logits[:, 6:])


@torch.no_grad()
@pytest.mark.parametrize("use_cache", [None, True])
def test_a_saved_cache_is_small_and_continues_the_prompt(use_cache):
    model, file = make_model(vocab_size=20_000), io.BytesIO()
    torch.save(model(IDS[:, :6], attention_mask=MASK[:, :6], use_cache=use_cache).past_key_values, file)
    assert file.tell() < model.lm_head.weight.nbytes / 10
    file.seek(0)
    logits = copy.deepcopy(model)(IDS[:, 6:], attention_mask=MASK, past_key_values=torch.load(file)).logits
    torch.testing.assert_close(logits, model(IDS, attention_mask=MASK).logits[:, 6:])


def test_the_default_call_compiles_as_one_graph():
    model = make_model("nope")
    out = torch.compile(model, fullgraph=True, backend="eager")(IDS[:, :8])
    logits = model(IDS[:, 8:], past_key_values=out.past_key_values).logits
    torch.testing.assert_close(torch.cat([out.logits, logits], 1), model(IDS).logits)
