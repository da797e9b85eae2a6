"""A conversion from end to end: check all that can fail, run the stages that are left, and save."""

import hashlib
import io
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch

from seqmix.distributed.ranks import Ranks, is_launched
from seqmix.integrations.llama import load_llama
from seqmix.integrations.tokenizer import Tokenizer, holds_tokenizer
from seqmix.layers.options import positive_int
from seqmix.models import HybridLM, storage
from seqmix.training import loop
from seqmix.training.checkpoints import Checkpoint, Checkpoints
from seqmix.training.conversion.settings import DTYPES, choose_settings
from seqmix.training.conversion.stages import Pair, freeze
from seqmix.training.conversion.student import build_student, choose_layers
from seqmix.training.corpus import Corpus
from seqmix.training.devices import describe_backends, pick_device
from seqmix.training.report import Report
from seqmix.training.text import DEFAULT_FIELD, read_text, scratch_file
from seqmix.training.vocabulary import Vocabulary, saved_vocabulary

_Path = str | os.PathLike[str]


@dataclass(frozen=True)
class Conversion:
    """What `convert` returns.

    Attributes:
        model: The converted model, in float32 on the device that it was trained on.
        perplexities: On the held-out text, of the `"teacher"`, of the student as `"copied"`, and after each
            of `"match"`, `"distil"` and `"train"` that had steps.
    """

    model: HybridLM
    perplexities: dict[str, float]


def convert(
    model: _Path,
    text: _Path | Sequence[_Path],
    out: _Path,
    *,
    text_field: str = DEFAULT_FIELD,
    device: torch.device | str | None = None,
    checkpoint_every: int = loop.DEFAULT_CHECKPOINT_EVERY,
    resume: bool = False,
    **settings: Any,
) -> Conversion:
    """Convert a model's `rope` layers to PaTH, printing the progress. This is `seqmix convert`.

    Args:
        model: A folder that `HybridLM.save` wrote, or a name or folder for `load_llama`.
        text: Files and folders to train on.
        out: The folder for the model, its tokenizer and the checkpoints.
        text_field: The field that holds the text in JSON Lines.
        device: The default is a CUDA GPU if there is one, else the CPU.
        checkpoint_every: Steps between checkpoints. Each stage also ends with one.
        resume: Go on from the checkpoint in `out`, if there is one.
        settings: The command's other flags, with underscores: `to`, `layers` (a list of indices), `seq_len`,
            `batch_size`, `held_out`, `match_steps`, `distil_steps`, `train_steps`, `match_lr`, `distil_lr`,
            `train_lr`, `dtype` and `seed`.
    """
    if is_launched() and int(os.environ["WORLD_SIZE"]) > 1:
        raise ValueError("a conversion runs in one process; start it without torchrun")
    ranks = Ranks(pick_device(None if device is None else str(device)))
    chosen, out = choose_settings(ranks.device, settings), Path(out)
    plans, dtype = chosen.plans(positive_int("checkpoint_every", checkpoint_every)), DTYPES[chosen.dtype]
    paths = [Path(path) for path in ([text] if isinstance(text, str | os.PathLike) else text)]
    _check_out(out, paths, resume)

    with ExitStack() as files:
        copy, tokens = (files.enter_context(scratch_file()) for _ in range(2))
        source = read_text(paths, copy, text_field, [out])
        teacher, vocabulary = _load_teacher(model)
        layers = choose_layers(teacher.config, chosen.layers)
        encoded = vocabulary.encode_file(copy, tokens)
        encoded.seek(0)
        of_tokens = hashlib.file_digest(cast(io.BufferedIOBase, encoded), "sha256").hexdigest()
        digests = {"teacher": _digest(teacher), "text": source.digest, "tokens": of_tokens}
        corpus = Corpus(
            encoded,
            chosen.seq_len,
            max_held_out=chosen.held_out,
            dtype=vocabulary.dtype,
            start_token=vocabulary.start_token,
        )
        student = build_student(teacher, chosen.to, layers, chosen.seed)
        backends = describe_backends(student, ranks.device, dtype)
        stored = asdict(chosen) | digests
        stored |= {"layers": ",".join(map(str, layers)), "steps": sum(plan.steps for plan in plans)}
        checkpoints = Checkpoints(out, student.config, stored, ranks)
        start = _starting_point(checkpoints, plans)
        if start is None or not holds_tokenizer(out):
            vocabulary.save(out)  # now, so that an exported checkpoint has it too

        report = Report(ranks)
        report.text(source, corpus, "your text")
        report.conversion(str(model), student, len(layers), chosen.to, plans, corpus)
        report.machine(backends, dtype=dtype)
        report.output(out, resume, start)
        pair = Pair(freeze(teacher, dtype).to(ranks.device), student.to(ranks.device), layers)
        perplexities = _run_stages(pair, corpus, plans, checkpoints, start, report)
    student.requires_grad_().save(out)
    report.say("saved", str(out))
    return Conversion(student, perplexities)


def _run_stages(
    pair: Pair,
    corpus: Corpus,
    plans: Sequence[loop.Plan],
    checkpoints: Checkpoints,
    start: Checkpoint | None,
    report: Report,
) -> dict[str, float]:
    """Steps are numbered through all the stages. Return the perplexities, those from before `start` too."""
    ranks, results = checkpoints.ranks, dict(start.results if start else {})

    def score(name: str, model: HybridLM, plan: loop.Plan | None = None, speed: float | None = None) -> None:
        if name not in results:
            loss = loop.held_out_loss(model, corpus, plans[0].batch_size, ranks, plans[0].dtype)
            results[name] = math.exp(min(loss, 700))
        tokens = plan.steps * plan.batch_size * corpus.seq_len if plan else None
        report.perplexity(name, results, tokens, speed)

    def run_stage(plan: loop.Plan) -> None:
        done = max(start.step - plan.earlier_steps, 0) if start else 0
        if done >= plan.steps:
            return score(plan.name, pair.student, plan)
        optimizer = pair.begin(plan)
        if start and done:
            start.restore(pair.student, optimizer)

        def checkpoint(step: int, loss: float) -> None:
            checkpoints.save(plan.earlier_steps + step, pair.student, optimizer, results)
            report.say("checkpoint", f"step {plan.earlier_steps + step:,}, {plan.name} loss {loss:.4f}")

        objective = pair.objective(plan.name)
        speed = loop.train(
            pair.student,
            optimizer,
            corpus,
            plan,
            ranks,
            done=done,
            checkpoint=checkpoint,
            objective=objective,
        )
        score(plan.name, pair.student, plan, speed)
        checkpoints.save(plan.earlier_steps + plan.steps, pair.student, optimizer, results)

    if start:
        start.restore(pair.student)
    score("teacher", pair.teacher)
    score("copied", pair.student)
    for plan in plans:
        if plan.steps:
            run_stage(plan)
    return results


def _check_out(out: Path, text: Sequence[Path], resume: bool) -> None:
    """A conversion never replaces a model but its own: that might be its teacher."""
    storage.check_destination(out)
    if out.resolve() in [path.resolve() for path in text]:
        raise ValueError(f"{out} cannot hold both the text and the model; choose another folder")
    found = Checkpoint.latest(out)
    if found and "teacher" not in found.settings:
        raise FileExistsError(f"{out} holds a run of `seqmix train`; choose another folder")
    if found and not resume:
        raise FileExistsError(
            f"{out} holds a conversion, at step {found.step:,}; add --resume to go on with it, "
            "or choose another folder"
        )
    if not found and storage.holds_model(out):
        raise FileExistsError(f"{out} holds a model already; choose another folder")
    is_saved = found and found.is_final and storage.holds_model(out)
    if found and is_saved and _digest(HybridLM.load(out)) != _digest(found.to_model()):
        raise FileExistsError(
            f"the model in {out} is not the one that its conversion ended with, and would be replaced; "
            f"move its {storage.CONFIG} and weights elsewhere first"
        )


def _starting_point(checkpoints: Checkpoints, plans: Sequence[loop.Plan]) -> Checkpoint | None:
    """The steps and the rate of a stage that has not begun may differ from the stored ones."""
    found = Checkpoint.latest(checkpoints.out)
    ahead = [plan.name for plan in plans if found and plan.earlier_steps >= found.step]
    free = {"steps", *(f"{stage}_{name}" for stage in ahead for name in ("steps", "lr"))}
    settled = {name: value for name, value in checkpoints.settings.items() if name not in free}
    return replace(checkpoints, settings=settled).starting_point(resume=True)


def _load_teacher(source: _Path) -> tuple[HybridLM, Vocabulary]:
    folder = Path(source)
    if storage.holds_model(folder):
        teacher = HybridLM.load(folder)
        return teacher, saved_vocabulary(folder, teacher.config.vocab_size)
    teacher = load_llama(source)
    return teacher, Tokenizer(source, teacher.config.vocab_size)


def _digest(model: HybridLM) -> str:
    digest = hashlib.sha256(repr(model.config.to_dict()).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
