"""The flags of `seqmix train` that an ablation needs. Each must also resume bit for bit."""

import io
import json
import re
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import seqmix
from seqmix import HybridLM
from seqmix.cli import main
from seqmix.distributed.ranks import Ranks
from seqmix.layers import registry
from seqmix.training import loop
from seqmix.training.corpus import Corpus
from seqmix.training.sizes import read_model_options
from seqmix.training.text import read_text
from tests.training.support import files_in, weights_file

SIZES = "--text . --device cpu --hidden-size 16 --num-heads 2 --seq-len 24 --batch-size 4"
SMALL = f"{SIZES} --num-layers 2 --steps 4 --checkpoint-every 2"
HYBRID = "--layers gated_deltanet,path_fox"
DOCUMENTS = [f"the café sold {number} books\n" * (1 + number % 2) for number in range(60)]
CONFIG = """
layer_types = [{type = "path", window = 8}, {type = "path", backend = "reference"}, "rope"]
num_layers = 3
hidden_size = 64
mlp = "gelu"
[layer_options.path]
num_kv_heads = 1
"""
OWN_TYPE = """
import torch.nn.functional as F
import seqmix

@seqmix.register("dropped")
class Dropped(seqmix.layers.SoftmaxMixer):
    def project_out(self, mixed, x, context):
        return super().project_out(F.dropout(mixed, 0.5, self.training), x, context)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """The text is the folder that the runs are written into, and must not change as they are."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in DOCUMENTS))
    registry.layer_types()  # Entry points load once, so it must not happen into the copy below.
    monkeypatch.setattr(registry, "_TYPES", dict(registry._TYPES))
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        capsys.readouterr()
        found, (out, err) = main(line.split()), capsys.readouterr()
        assert found == status, err
        return err if status else out

    return run


@pytest.fixture
def tokenizer():
    from tests.integrations.llamas import save_tokenizer

    return save_tokenizer("../tokenizer")


def resumed(run, flags):
    """Train into runs/model, then into runs/model-2 with a stop after step 3. Return the first's output."""
    printed, real = run(f"train {flags}"), Corpus.sample

    def sample(self, batch_size, seed, step, rows):
        if step == 4:
            raise KeyboardInterrupt
        return real(self, batch_size, seed, step, rows)

    with mock.patch.object(Corpus, "sample", sample):
        run(f"train {flags}", 130)
    torch.compiler.reset()
    assert re.search(r"runs.model-2\nresuming: +after step 2", run(f"train {flags} --resume"))
    assert weights_file(Path("runs/model")) == weights_file(Path("runs/model-2"))
    return printed


def refusal(run, flags):
    return run(f"train {flags} --out runs/model --resume", 1)


def vector(folder):
    return torch.nn.utils.parameters_to_vector(HybridLM.load(folder).parameters())


def assert_near(first, second):
    assert (vector(first) - vector(second)).norm() < 1e-5 * vector(second).norm()


def test_a_tokenizer_sets_the_tokens_and_stays_with_the_model(tokenizer, run):
    printed = resumed(run, f"{SMALL} {HYBRID} --tokenizer ../tokenizer")
    model, tokens = (
        HybridLM.load("runs/model"),
        tokenizer.encode("".join(DOCUMENTS), add_special_tokens=False),
    )
    assert model.config.vocab_size == len(tokenizer)
    stored = io.BytesIO(torch.tensor(tokens, dtype=torch.int32).numpy().tobytes())
    windows = Corpus(stored, 24, dtype=torch.int32, start_token=tokenizer.bos_token_id).held_out.long()
    loss = F.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:]).item()
    assert float(re.search(r"held-out loss: +(\S+) nats a token", printed)[1]) == pytest.approx(
        loss, abs=1e-4
    )
    assert type(tokenizer).from_pretrained("runs/model").encode("the café") == tokenizer.encode("the café")
    assert run("generate runs/model --prompt café --max-new-tokens 1").startswith("café")

    tokenizer.add_tokens(["books"])
    tokenizer.eos_token = None
    tokenizer.save_pretrained("../other")
    assert "with another tokenizer;" in refusal(run, f"{SMALL} {HYBRID} --tokenizer ../other")
    assert "holds a tokenizer, but this model reads bytes" in refusal(run, f"{SMALL} {HYBRID}")
    assert "and ../other has none" in run(f"train {SMALL} --tokenizer ../other --pack", 1)


def test_a_tokenizer_is_not_put_beside_a_model_of_bytes(tokenizer, run):
    run(f"train {SMALL} --layers nope")
    before, flags = files_in(Path()), f"{SMALL} --layers nope --tokenizer ../tokenizer"
    assert "holds a model with no tokenizer" in run(f"train {flags} --overwrite", 1)
    assert "with no --tokenizer;" in refusal(run, flags)
    assert files_in(Path()) == before


def test_a_config_file_gives_each_layer_its_options_and_flags_override_it(run):
    Path("../model.toml").write_text(CONFIG)
    flags = f"{SIZES} --steps 4 --checkpoint-every 2"
    resumed(run, f"{flags} --config ../model.toml")
    model = HybridLM.load("runs/model")
    found = [(block.mixer.window, block.mixer.num_kv_heads, block.mixer.backend) for block in model.layers]
    assert found == [(8, 1, "auto"), (None, 1, "reference"), (None, 2, "auto")]
    assert (model.config.hidden_size, model.config.mlp_type["type"]) == (16, "gelu")
    run(f"train {flags} --config runs/model/config.json")
    assert weights_file(Path("runs/model-3")) == weights_file(Path("runs/model"))
    Path("../model.toml").write_text(CONFIG.replace("window = 8", "window = 9"))
    assert "with another --config;" in refusal(run, f"{flags} --config ../model.toml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "Expecting property name"),
        ("hidden_size: 16", r"model.json is not valid JSON, and its name does not end in \.toml"),
        pytest.param("[" * 100_000, "not valid JSON", id="nested"),
        ('{"seq_len": 8}', "give seq_len as --seq-len"),
        ("[]", "must hold an object"),
        ('{"layers": "path"}', "'layers'"),
        ('{"num_layers": "2"}', "num_layers must be"),
        ('{"layer_types": [{"type": "path", "windw": 3}]}', "'windw'.*'window'"),
        ('{"layer_types": ["path", {"type": "path", "window": "3"}]}', "window must be"),
        ('{"vocab_size": 300}', "vocab_size is 300, but .* has 256 tokens"),
    ],
)
def test_a_mistake_in_the_config_is_one_line(content, message, run):
    Path("model.json").write_text(content)
    assert re.fullmatch(f".*: --config: .*{message}.*\n", run(f"train {SMALL} --config model.json", 1))
    assert not Path("runs").exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize(
    ("name", "content"), [("model.TOML", "# café\r\nnum_heads = 2\r\n"), ("model.json", '{"num_heads": 2}')]
)
def test_a_config_file_may_be_saved_in_any_unicode_encoding(name, content, encoding, tmp_path):
    (tmp_path / name).write_bytes(content.encode(encoding))
    assert read_model_options(tmp_path / name) == {"num_heads": 2}


def test_a_folder_as_the_config_is_pointed_to_its_file(run):
    Path("saved").mkdir()
    assert re.search("saved is a folder; .*saved.config.json", run(f"train {SMALL} --config saved", 1))


def test_a_type_of_ones_own_trains_resumes_with_its_dropout_and_generates(run):
    def forget():
        del sys.modules["own_type"], registry._TYPES["dropped"]

    Path("../own_type.py").write_text(OWN_TYPE)
    resumed(run, f"{SMALL} --layers dropped --import ../own_type.py")
    forget()
    assert "unknown layer type 'dropped'" in run("generate runs/model --prompt a", 1)
    run(f"train {SMALL} --layers nope --resume")  # It looks at the other runs, and needs none of their types.
    run("generate runs/model --prompt a --max-new-tokens 2 --import own_type")
    forget()
    run("export runs/model --out ../copy --import ../own_type.py")
    assert not torch.equal(vector("../copy"), vector("runs/model-3"))  # Only the dropout differs.
    forget()

    Path("json.py").touch()
    assert "--import: another module is called json" in run("train --import json.py", 1)
    assert "--import: there is no file absent.py" in run("train --import absent.py", 1)
    assert "--import: No module named 'absent'" in run("train --import absent", 1)


@pytest.mark.parametrize("pack", ["", "--pack"])
def test_accumulation_gives_the_whole_batchs_step_in_smaller_passes(pack, run):
    flags = f"{SMALL} {HYBRID} {pack}"
    with mock.patch.object(HybridLM, "forward", autospec=True, side_effect=HybridLM.forward) as forward:
        resumed(run, f"{flags} --grad-accum 2")
    assert max(call.args[1].numel() for call in forward.call_args_list) == 2 * 24
    run(f"train {flags}")
    assert_near("runs/model", "runs/model-3")
    assert "--grad-accum must divide the 4 sequences" in run(f"train {flags} --grad-accum 3", 1)
    other = flags.removesuffix(pack) if pack else f"{flags} --pack"
    assert f"trained with {pack or 'no --pack'};" in refusal(run, other)


def test_each_record_and_each_other_file_is_a_document():
    Path("plain").write_text("a\n\nb")
    Path("repeat").write_text("a\n\nb")
    read_text([Path()], into := io.BytesIO(), end=b"\xff")
    assert into.getvalue().split(b"\xff") == [b"a\n\nb\n", *(text.encode() for text in DOCUMENTS), b""]


@pytest.mark.parametrize("start_token", [None, 200])
def test_a_packed_document_has_the_losses_that_it_has_alone(start_token):
    """Tokens count up, so a window that skipped held-out text would show."""
    stored = bytes(255 if place % 7 == 3 else place for place in range(190))
    corpus = Corpus(io.BytesIO(stored), 9, start_token=start_token, separator=255)
    assert all(bytes(window[1:].tolist()) in stored for window in corpus.sample(1000, seed=0, step=1))

    sizes = {"vocab_size": 256, "hidden_size": 8, "num_heads": 2, "num_layers": 2}
    model = HybridLM(seqmix.HybridConfig(**sizes, layer_types="gated_deltanet,rope")).double()
    windows, alone = corpus.sample(3, seed=0, step=1), []
    for window in windows.long():
        cuts = [place for place in range(1, 9) if window[place] == 255]
        for ids, targets in zip(window[:-1].tensor_split(cuts), window[1:].tensor_split(cuts), strict=True):
            ids = ids.masked_fill(ids == 255, start_token or 255)
            alone.append(F.cross_entropy(model(ids[None])[0], targets, reduction="none"))
    assert len(alone) > 4
    packed = loop._token_losses(model, corpus, windows, Ranks(torch.device("cpu")))
    torch.testing.assert_close(packed[0], torch.cat(alone))


@pytest.mark.parametrize("vocabulary", ["", "--tokenizer ../tokenizer"])
def test_a_packed_model_learns_where_a_document_ends(vocabulary, run, request):
    if vocabulary:
        request.getfixturevalue("tokenizer")
    Path("text.jsonl").write_text('{"text": "sold cafés"}\n' * 200)
    run(f"train {SIZES} --layers rope --num-layers 1 --steps 50 --lr 3e-2 --pack {vocabulary}")
    assert run("generate runs/model --prompt sold --temperature 0 --max-new-tokens 30") == "sold cafés\n\n"


def test_tensorboard_has_each_step_once_and_evaluation_changes_nothing(run):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

    def scalars(folder):
        found = events.EventAccumulator(f"{folder}/tensorboard").Reload()
        return {tag: [(x.step, x.value) for x in found.Scalars(tag)] for tag in found.Tags()["scalars"]}

    printed = resumed(run, f"{SMALL} {HYBRID} --tensorboard --eval-every 1")
    whole = scalars("runs/model")
    assert scalars("runs/model-2") == whole
    assert whole.keys() == {"loss", "grad_norm", "lr", "held_out_loss"}
    assert all([step for step, _ in points] == [1, 2, 3, 4] for points in whole.values())
    assert [value for _, value in whole["lr"]] == pytest.approx([4e-3, 4e-3, 4e-3, 2e-3])
    assert f"step 2, loss {whole['loss'][1][1]:.4f}" in printed
    shown = [float(loss) for loss in re.findall(r"(\S+) nats a byte", printed)]
    assert shown == pytest.approx([value for _, value in whole["held_out_loss"]], abs=1e-4)

    shorter = run(f"train {SMALL} {HYBRID} --steps 2")  # which has the same rates
    assert f"held-out loss: {shown[1]:.4f}" in shorter
    run(f"train {SMALL} {HYBRID}")
    assert weights_file(Path("runs/model-4")) == weights_file(Path("runs/model"))


def test_tensorboard_names_its_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "seqmix[tensorboard]" in run(f"train {SMALL} --tensorboard", 1)


@pytest.mark.slow
def test_a_compiled_run_has_one_graph_and_gives_the_eager_model(run, device):
    from torch._dynamo.utils import counters

    flags = f"{SMALL} --layers nope --eval-every 1 --device {device}"
    counters.clear()
    resumed(run, f"{flags} --compile")
    assert (counters["stats"]["unique_graphs"], counters["graph_break"]) == (2, {})  # one after the reset
    run(f"train {flags}")
    limit = 1e-5 if device.type == "cpu" else 1e-2  # there it is bf16
    assert (vector("runs/model") - vector("runs/model-3")).norm() < limit * vector("runs/model").norm()
