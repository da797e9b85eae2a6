"""A folder that is missing, or meant for another loader, gets an error that says so."""

from unittest import mock

import pytest

from seqmix import HybridConfig, HybridLM
from seqmix.cli import main
from seqmix.integrations.llama import load_llama
from seqmix.integrations.transformers import swap_mixers
from tests.integrations.llamas import save_llama, transformers


@pytest.mark.parametrize(
    ("source", "message", "is_looked_up"),
    [
        ("./nope", "there is no such folder; give a folder", False),
        ("a/b/c", "there is no such folder; give a folder", False),
        ("text.txt", "it is not a folder; give a folder", False),
        ("runs/nope", "there is no such folder, and it could not be read from the Hugging Face Hub", True),
    ],
)
def test_a_tokenizer_that_is_no_folder(source, message, is_looked_up, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("some text\n")
    with mock.patch.object(transformers.AutoTokenizer, "from_pretrained", side_effect=OSError("404")) as hub:
        assert main(["train", "--text", "text.txt", "--tokenizer", source]) == 1
    assert f"cannot load the tokenizer of {source}: {message}" in capsys.readouterr().err
    assert hub.called == is_looked_up


def test_the_wrong_loader_names_the_right_one(tmp_path):
    swap_mixers(save_llama(tmp_path / "llama")).save_pretrained(tmp_path / "swapped")
    config = HybridConfig(vocab_size=8, hidden_size=8, num_heads=1, num_layers=1, layer_types="rope")
    HybridLM(config).save(tmp_path / "hybrid")
    auto = "import seqmix.integrations.transformers, and load it with AutoModelForCausalLM"
    for load, folder, advice in [
        (load_llama, "hybrid", "seqmix.HybridLM.load"),
        (load_llama, "swapped", auto),
        (HybridLM.load, "swapped", auto),
        (HybridLM.load, "llama", "seqmix.integrations.llama.load_llama"),
    ]:
        with pytest.raises(ValueError, match=advice):
            load(tmp_path / folder)
