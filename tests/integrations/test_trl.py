"""TRL's trainers on a seqmix model, given as a model and as the path of a folder that `HybridLM` saved."""

import pytest
import torch
import torch.nn.functional as F

from seqmix import HybridLM
from tests.integrations.support import make_model, random_ids, transformers

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("fla"),
    pytest.mark.filterwarnings("ignore:'pin_memory'"),
]

WORDS = ["<pad>", "<eos>", *"abcdefghi"]


@pytest.fixture(scope="module")
def trl():
    return pytest.importorskip("trl")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers

    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    HybridLM(make_model().config._as_hybrid()).save(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(params=["model", "path"])
def given(request, folder):
    return folder if request.param == "path" else transformers.AutoModelForCausalLM.from_pretrained(folder)


@pytest.fixture
def usual(tmp_path):
    settings = {"output_dir": tmp_path, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
    return settings | {"use_cpu": True, "bf16": False, "logging_steps": 1, "learning_rate": 0.02}


def dataset(rows):
    import datasets

    return datasets.Dataset.from_list(rows)


def logged(trainer, name):
    trainer.train()
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def test_sft_lowers_the_loss_and_saves_a_model_that_seqmix_loads(trl, given, usual, tmp_path):
    texts = dataset([{"text": "a b c d e f g"}, {"text": "c d e f g"}])
    trainer = trl.SFTTrainer(given, trl.SFTConfig(max_steps=6, **usual), train_dataset=texts)
    losses = logged(trainer, "loss")
    assert losses[-1] < losses[0] / 2
    trainer.save_model()
    ids = random_ids(1, 5)
    torch.testing.assert_close(HybridLM.load(tmp_path)(ids), trainer.model(ids).logits)


@pytest.mark.parametrize("how", [{"packing": True}, {"packing": True, "padding_free": True}], ids=",".join)
def test_sft_keeps_packed_documents_apart(how, trl, folder, usual):
    documents = [random_ids(1, length, seed=length).clamp(min=2) for length in (7, 5, 4, 3, 2)]
    model = make_model()
    alone = torch.cat(
        [F.cross_entropy(model(x).logits[0, :-1], x[0, 1:], reduction="none") for x in documents]
    )
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(max_steps=4, max_length=12, **how, **usual),
        train_dataset=dataset([{"input_ids": x[0].tolist()} for x in documents]),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
    )
    assert len(trainer.train_dataset) == 2
    losses = logged(trainer, "loss")
    assert losses[0] == pytest.approx(alone.mean().item(), rel=1e-6)
    assert losses[-1] < losses[0] - 0.3


def test_sft_trains_lora_with_its_default_targets(trl, folder, usual):
    import peft

    texts, settings = dataset([{"text": "a b c d e f g"}]), trl.SFTConfig(max_steps=6, **usual)
    losses = logged(
        trl.SFTTrainer(folder, settings, train_dataset=texts, peft_config=peft.LoraConfig()), "loss"
    )
    assert losses[-1] < losses[0] - 0.1


def test_dpo_starts_at_its_reference_and_lowers_the_loss(trl, given, usual):
    pairs = dataset(
        [{"prompt": prompt, "chosen": " c d ", "rejected": " e f g "} for prompt in ("a", "a b b")]
    )
    losses = logged(
        trl.DPOTrainer(given, args=trl.DPOConfig(max_steps=4, **usual), train_dataset=pairs), "loss"
    )
    assert losses[0] == pytest.approx(0.693147, rel=1e-5)
    assert losses[-1] < losses[0] - 0.2


def test_a_reward_model_learns_from_a_language_models_folder(trl, folder, usual):
    pairs = dataset([{"prompt": "a", "chosen": " c d ", "rejected": " e f g "}])
    trainer = trl.RewardTrainer(folder, args=trl.RewardConfig(max_steps=4, **usual), train_dataset=pairs)
    losses = logged(trainer, "loss")
    assert losses[-1] < losses[0] / 2


def test_grpo_raises_the_reward(trl, given, usual):
    """Its loss has a mean of about 0 by design, so it shows nothing."""

    def share_of_a(completion_ids, **keywords):
        return [ids.count(WORDS.index("a")) / 4 for ids in completion_ids]

    settings = trl.GRPOConfig(
        max_steps=8, max_completion_length=4, per_device_train_batch_size=32, beta=0.01, **usual
    )
    prompts = dataset([{"prompt": prompt} for prompt in ("b", "c d", "e f g", "h")])
    rewards = logged(trl.GRPOTrainer(given, share_of_a, settings, train_dataset=prompts), "reward")
    assert rewards[-1] > rewards[0] + 0.3
