"""`seqmix convert` under FSDP2, against one process."""

import re

import pytest
import safetensors.torch
import torch

from seqmix import HybridConfig, HybridLM
from tests.distributed.support import command

pytestmark = pytest.mark.xdist_group("gloo")

FLAGS = "--device cpu --seq-len 12 --batch-size 2 --held-out 39 --layers 1 --match-steps 2 --distil-steps 2"


def convert(folder, out, flags):
    return command(
        "convert", folder / "teacher", "--text", folder / "text", "--out", folder / out, FLAGS, flags
    )


@pytest.mark.parametrize("family", [None, pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow)])
def test_two_ranks_convert_and_resume_as_one_process_does(family, groups, tmp_path):
    if family:
        from tests.training.test_conversion_swapped import save_teacher

        save_teacher(tmp_path, family)
    else:
        sizes = {"vocab_size": 256, "hidden_size": 16, "num_heads": 2, "num_layers": 2}
        torch.manual_seed(0)
        HybridLM(HybridConfig(layer_types="rope", tie_word_embeddings=True, **sizes)).save(
            tmp_path / "teacher"
        )
        (tmp_path / "text").write_text("the cat sat on the mat\n" * 30)
    status, alone = convert(tmp_path, "alone", "--train-steps 2")
    assert status == 0, alone
    for flags in ("", "--train-steps 2 --resume"):
        status, printed = groups[2].run(convert, tmp_path, "shared", flags)
        assert status == 0, printed
    expected, found = (
        [float(x) for x in re.findall(r"perplexity ([\d.]+)", text.replace(",", ""))]
        for text in (alone, printed)
    )
    assert len(found) == 5 and found == pytest.approx(expected, rel=1e-4)
    weights = (
        safetensors.torch.load_file(tmp_path / out / "model.safetensors") for out in ("shared", "alone")
    )
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    status, printed = groups[2].run(convert, tmp_path, "odd", "--batch-size 3")
    assert status == 1 and "multiple of the number of processes, 2, got 3" in printed
