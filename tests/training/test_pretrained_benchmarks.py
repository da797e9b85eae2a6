"""The benchmarks of a pretrained model, on a tiny random Llama."""

import math
import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness import results
from benchmarks.pretrained import conversion, scoring, tuning
from seqmix.integrations.llama import load_llama
from seqmix.integrations.tokenizer import Tokenizer
from seqmix.training.conversion.stages import Pair
from seqmix.training.corpus import Corpus
from seqmix.training.vocabulary import Bytes
from tests.integrations.llamas import LINE, save_llama, save_tokenizer

CONVERSION = "--step-tokens 32 --seq-len 16 --match-steps 1 --distil-steps 1"
TUNING = "--steps 2 --passkeys 1 --tape-lr 0.02 --lora-lr 0.03"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    save_llama(folder / "llama", max_position_embeddings=160, tie_word_embeddings=True)
    save_tokenizer(folder / "llama")
    (folder / "text").write_text("".join(f"<{n}> {LINE}" for n in range(150)), encoding="utf-8")
    (folder / "short").write_text(LINE, encoding="utf-8")
    (folder / "long").write_text(LINE * 30, encoding="utf-8")
    return folder


@pytest.fixture
def run(folder, tmp_path, monkeypatch, capsys):
    """Run a command, and return its result with the table that `--table` makes of it."""
    monkeypatch.chdir(folder)

    def run(module, flags):
        out = tmp_path / "run.json"
        windows = [] if "--score-on" in flags else ["--windows=2"]
        windows += [f"--checkpoints={tmp_path}"] if module is conversion else []
        module.main(["llama", "--text=text", "--device=cpu", f"--out={out}", *windows, *flags.split()])
        printed = capsys.readouterr().out
        module.main([f"--table={out}"])
        table = capsys.readouterr().out
        assert table in printed
        return results.load(out), table

    return run


def test_windows_are_cut_out_of_the_text(folder):
    windows, rest = scoring.set_aside(b"abcdefgh", Bytes(), count=2, width=1)
    assert (windows.tolist(), rest) == ([[ord("d")], [ord("h")]], b"abcefg")
    tokenizer = Tokenizer(folder / "llama")
    windows, rest = scoring.set_aside((folder / "text").read_bytes(), tokenizer, count=3, width=100)
    assert windows.shape == (3, 100)
    for window in windows.tolist():
        marks = re.findall(r"<\d+>", "".join(tokenizer.decode(window)))
        assert window[0] == tokenizer.start_token and marks
        assert not any(mark.encode() in rest for mark in marks)


def test_spans_hold_the_mean_loss_of_their_positions(folder):
    assert scoring.span_ends(3000, 6000) == [256, 512, 1024, 2048, 3000, 3375, 3750, 4096, 4500, 6000]
    assert scoring.span_ends(8192, 512) == [256, 512]
    model, windows = load_llama(folder / "llama"), torch.arange(18).view(2, 9)
    losses = F.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:], reduction="none")
    expected = torch.stack([losses[:, :3].mean(1), losses[:, 3:].mean(1)])
    torch.testing.assert_close(torch.tensor(scoring.span_losses(model, windows, [3, 8])), expected)


def test_a_file_counts_in_the_spans_that_it_fills(folder, tmp_path):
    files = [tmp_path / name for name in ("a" * 2, "b" * 7, "c" * 20)]
    for file in files:
        file.write_text(file.name)
    starts = scoring.file_starts(files, Bytes(), [3, 8], trained_on=b"")
    assert [bytes(window.tolist()) for window in starts.values()] == [b"b" * 4, b"c" * 9]
    model, windows = load_llama(folder / "llama"), list(starts.values())
    [short] = scoring.span_losses(model, windows[:1], [3])
    first, second = scoring.span_losses(model, windows[1:], [3, 8])
    assert scoring.span_losses(model, windows, [3, 8]) == [short + first, second]


def test_a_passkey_is_hidden_ever_deeper_and_asked_for_last(folder):
    tokenizer, depths = Tokenizer(folder / "llama"), []
    for tokens, answer in scoring.passkey_trials(tokenizer, 2000, 4):
        prompt, key = ("".join(tokenizer.decode(x.tolist())) for x in (tokens[:-answer], tokens[-answer:]))
        assert len(tokens) == 2000 and re.fullmatch(r" \d{5}", key) and prompt.endswith("The pass key is")
        depths.append(prompt.index(f"The pass key is{key}.") / len(prompt))
    assert depths == sorted(depths) and depths[0] < 0.25 and depths[-1] > 0.65


def test_retrieval_is_that_of_greedy_decoding(folder):
    model = load_llama(folder / "llama")
    tokens = model.generate(torch.arange(5)[None], 3)[0]
    assert scoring.retrieves(model, (tokens, 3))
    tokens[-1] ^= 1
    assert not scoring.retrieves(model, (tokens, 3))


@pytest.mark.parametrize(("method", "mark"), [("tape", ".position_"), ("lora", ".lora_")])
def test_a_method_starts_as_the_scaled_model_and_tunes_only_its_own_weights(folder, method, mark):
    pytest.importorskip("peft")
    model, ids = load_llama(folder / "llama"), torch.arange(12)[None]
    specs = tuning.stretched_layers(model, "yarn", 160, 320)
    scaled, adapted = (tuning.adapted(model, specs, name, seed=0, rank=2) for name in (None, method))
    torch.testing.assert_close(adapted(ids), scaled(ids))
    assert not torch.allclose(scaled(ids), model(ids))
    assert all(x.requires_grad == (mark in name) for name, x in adapted.named_parameters())
    adapted(ids).sum().backward()
    assert all(x.grad is not None for x in adapted.parameters() if x.requires_grad)


def test_tuning_keeps_every_seed_and_gives_both_methods_the_same_tokens(run):
    pytest.importorskip("peft")
    with mock.patch.object(Corpus, "batch", autospec=True, side_effect=Corpus.batch) as batch:
        result, table = run(tuning, f"{TUNING} --seeds 0 1")
    seen = torch.stack([call.args[1] for call in batch.call_args_list]).view(2, 2, -1)  # seed, method
    assert torch.equal(seen[:, 0], seen[:, 1]) and not torch.equal(seen[0], seen[1])
    rows = result["rows"]
    assert [(row["name"], row.get("seed")) for row in rows] == [
        *[("untuned", None), ("untuned, linear scaling", None), ("untuned, yarn scaling", None)],
        *[("tape", 0), ("lora", 0), ("tape", 1), ("lora", 1)],
    ]
    assert [row["lr"] for row in rows[3:]] == [0.02, 0.03] * 2
    assert len({str(row["losses"]) for row in rows}) == 7
    assert "| 0 to 159 | 160 to 179 | 180 to 199 | 200 to 239 | 240 to 255 | 256 to 319 | passkey" in table
    assert "| passkey at 160 | passkey at 240 | passkey at 320 |" in table
    assert table.count("| tape |") == table.count("| lora |") == 2


def test_a_seed_that_diverges_is_kept_and_a_stopped_run_says_so(run, tmp_path):
    ends = [FloatingPointError("the loss is nan"), KeyboardInterrupt]
    with mock.patch.object(tuning, "tune", side_effect=ends), pytest.raises(KeyboardInterrupt):
        run(tuning, f"{TUNING} --methods tape --scaling none")
    table = tuning.table(results.load(tmp_path / "run.json"))
    assert "| 0 | diverged |" in table and "did not finish" in table


def test_a_failed_row_costs_no_other_and_is_the_only_one_tried_again(run, tmp_path):
    flags = f"{TUNING} --methods tape --scaling none"
    ends = [torch.OutOfMemoryError("no room"), {}]
    with mock.patch.object(tuning, "tune", side_effect=ends), pytest.raises(SystemExit, match="a row failed"):
        run(tuning, flags)
    before = results.load(tmp_path / "run.json")
    assert "| 0 | failed |" in tuning.table(before)
    result, table = run(tuning, flags)
    assert result["rows"][:2] == before["rows"][::2] and result["rows"][2]["seed"] == 0
    assert "failed" not in table and "did not finish" not in table
    with pytest.raises(SystemExit, match="another set-up"):
        run(tuning, f"{flags} --steps 3")


def test_tape_starts_and_learns_at_the_scale_of_its_input(folder):
    model, ids = load_llama(folder / "llama"), torch.arange(12)[None]
    model.layers[0].mlp.down_proj.weight.data *= 1e5
    tape = tuning.adapted(model, tuning.stretched_layers(model, "none", 160, 320), "tape", seed=0, rank=2)
    outputs, weight = [], tape.layers[0].mixer.position_mixer.x_proj.weight
    tape.layers[0].mlp.register_forward_hook(lambda module, inputs, y: outputs.append(y))
    start, groups = weight.detach().clone(), tuning.calibrated_groups(tape, ids)
    size = outputs[0].norm(dim=-1).max().item() / outputs[0].shape[-1] ** 0.5
    assert size > 10 and groups[1]["params"][0] is weight
    assert groups[1]["lr_scale"] == pytest.approx(1 / size, rel=1e-5)
    torch.testing.assert_close(weight * size, start)
    assert sum(len(group["params"]) for group in groups) == sum(x.requires_grad for x in tape.parameters())
    torch.testing.assert_close(tape(ids), model(ids))


def test_a_conversion_goes_on_from_its_last_stage(run):
    matched, _ = run(conversion, f"{CONVERSION} --distil-steps 0")
    with mock.patch.object(Pair, "mismatch", side_effect=AssertionError):
        distilled, _ = run(conversion, f"{CONVERSION} --distil-lr 0.01")
        result, table = run(conversion, f"{CONVERSION} --distil-lr 0.01 --train-steps 2")
    assert result["rows"][:2] == matched["rows"] and result["rows"][:3] == distilled["rows"]
    assert "| `path` | 16 | 0 | match 1, distil 1, train 2 |" in table and "the text itself" in table


def test_conversion_scores_each_length_against_the_teacher(run):
    result, table = run(conversion, f"{CONVERSION} --seq-len 16 32 --score-on short long")
    teacher, *students = result["rows"]
    assert result["scored_files"] == ["long"]
    assert [x["stage"] for x in students] == ["match", "distil"] * 2
    assert [(x["settings"]["seq_len"], x["settings"]["batch_size"]) for x in students[::2]] == [
        (16, 2),
        (32, 1),
    ]
    [theirs], [ours] = teacher["losses"][-1], students[-1]["losses"][-1]
    assert ours != theirs
    assert table.endswith(f"| {math.exp(ours):,.2f} ({math.exp(ours - theirs) - 1:+.1%}) |\n")


@pytest.mark.parametrize(
    ("module", "flags", "message"),
    [
        (conversion, "--seq-len 100", "must divide --step-tokens"),
        (conversion, "--match-steps 0 --distil-steps 0", "a student needs steps"),
        (conversion, "--length 5000", "the text is too short"),
        (conversion, "--score-on short", "no file to score on has 321 tokens"),
        (conversion, "--score-on text", "is part of the text to train on"),
        (conversion, "--table llama/config.json", "not a result of this command"),
        (tuning, "--length 160", "must be over the model's context"),
        (tuning, "--context 20 --methods tape", "a passkey needs"),
    ],
)
def test_bad_flags_are_refused_before_any_row(run, tmp_path, module, flags, message):
    with pytest.raises(SystemExit, match=message):
        run(module, flags)
    assert not (tmp_path / "run.json").exists()
