"""A conversion from end to end: check all that can fail, run the stages that are left, and save."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from seqmix.distributed.ranks import Ranks, is_launched, joined, own_device
from seqmix.layers.options import positive_int
from seqmix.models import HybridLM
from seqmix.training import loop
from seqmix.training.checkpoints import Checkpoint
from seqmix.training.conversion.settings import DTYPES, choose_settings
from seqmix.training.conversion.stages import Pair
from seqmix.training.conversion.student import build_student, choose_layers, load_teacher
from seqmix.training.corpus import Corpus
from seqmix.training.devices import check_memory, describe_backends, pick_device
from seqmix.training.folder import RunFolder, claim
from seqmix.training.report import Report, Silence
from seqmix.training.saved import Model
from seqmix.training.text import DEFAULT_FIELD, read_text, scratch_file
from seqmix.training.vocabulary import tokenized

_Path = str | os.PathLike[str]

# Stored digests of teachers cover these options in this order.
_ROPE_OPTIONS = (
    *("type", "rope_base", "rope_fraction", "rope_scaling"),
    *("num_kv_heads", "window", "qk_norm", "norm_eps", "head_dim", "backend", "num_heads"),
)


@dataclass(frozen=True)
class Conversion:
    """What `convert` returns.

    Attributes:
        model: The converted model, in float32 on the device that it was trained on: a `HybridLM`, or a
            swapped transformers model. Under a launcher it is sharded, so load `out` instead.
        perplexities: On the held-out text, of the `"teacher"`, of the student as `"copied"`, and after each
            of `"match"`, `"distil"` and `"train"` that had steps.
    """

    model: Any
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
    overwrite: bool = False,
    report: Report | None = None,
    **settings: Any,
) -> Conversion:
    """Convert a model's `rope` layers to PaTH. This is `seqmix convert`.

    Under `torchrun` every process must call it, and FSDP2 shards the teacher and the student.

    Args:
        model: A seqmix model's folder, or the name or folder of a model whose family `swap_mixers` knows.
        text: Files and folders to train on.
        out: The folder for the model, its tokenizer and the checkpoints.
        text_field: The field that holds the text in JSON and parquet records.
        device: The default is a CUDA GPU if there is one, else the CPU.
        checkpoint_every: Steps between checkpoints. Each stage also ends with one.
        resume: Go on from the checkpoint in `out`, if there is one.
        overwrite: Replace a model or a run that `out` holds.
        report: Where the progress goes. The default logs it to the `seqmix` logger, at level INFO.
        settings: The command's other flags, with underscores: `to`, `layers` (a list of indices), `seq_len`,
            `batch_size`, `held_out`, `match_steps`, `distil_steps`, `train_steps`, `match_lr`, `distil_lr`,
            `train_lr`, `dtype` and `seed`.
    """
    target = own_device(pick_device(None if device is None else str(device)))
    processes = int(os.environ["WORLD_SIZE"]) if is_launched() else 1
    chosen, out = choose_settings(target, settings, processes), Path(out)
    plans, dtype = chosen.plans(positive_int("checkpoint_every", checkpoint_every)), DTYPES[chosen.dtype]
    paths = [Path(path) for path in ([text] if isinstance(text, str | os.PathLike) else text)]
    if out.resolve() in [path.resolve() for path in paths if path.is_dir()]:
        raise ValueError(f"{out} cannot hold both the text and the model; choose another folder")

    with ExitStack() as stack:
        ranks = stack.enter_context(joined(target, None)) if processes > 1 else Ranks(target)
        report = (report or Report()) if ranks.is_leader else Silence()
        folder = stack.enter_context(claim(out, ranks, command="convert", resume=resume, overwrite=overwrite))
        copy, tokens = (stack.enter_context(scratch_file()) for _ in range(2))
        source = read_text(paths, copy, text_field, [out])
        teacher, vocabulary = load_teacher(model)
        layers = choose_layers(teacher, chosen.layers)
        corpus = tokenized(copy, tokens, vocabulary, chosen.seq_len, max_held_out=chosen.held_out)
        # A converted layer saves at least its input, q and its output for the backward pass.
        saved = 3 * dtype.itemsize * teacher.config.hidden_size * len(layers) // ranks.size
        check_memory(
            ranks.device, chosen.batch_size * chosen.seq_len * saved, flags="--batch-size or --seq-len"
        )
        student = build_student(teacher, chosen.to, layers, chosen.seed)
        backends = describe_backends(student, ranks.device, dtype)
        stored = asdict(chosen) | {"text": source.digest, "tokens": corpus.digest()}
        stored |= {"layers": ",".join(map(str, layers)), "steps": sum(plan.steps for plan in plans)}
        if folder.start:
            _check_same_run(folder.start, stored, plans, teacher, student, layers)
        stored["teacher"] = _teacher_digest(teacher, student.config.to_dict(), layers)
        if not ranks.agree(stored):
            raise ValueError("the ranks have different flags, text or models; give every machine the same")
        folder.save_vocabulary(vocabulary)

        report.text(source, corpus, "your text")
        parameters = sum(parameter.numel() for parameter in student.parameters())
        converted = f"{len(layers)} of {student.config.num_layers} layers to {chosen.to}"
        report.say("model", f"{model}, {converted}, {parameters:,} parameters")
        steps = ", ".join(f"{plan.steps:,} to {plan.name}" for plan in plans)
        report.say("plan", f"steps of {chosen.batch_size} x {corpus.seq_len} {corpus.unit}: {steps}")
        report.machine(ranks, dtype, backends, shard=ranks.is_grouped)
        report.output(folder, resume)
        pair = Pair.placed(teacher, student, layers, ranks, dtype)
        with folder.naming_what_is_kept("rate for that stage"):
            perplexities = _run_stages(pair, corpus, plans, folder, stored, report)
        folder.save_model(student.config, ranks.whole_weights(student.requires_grad_()))
    report.say("saved", str(out))
    return Conversion(student if isinstance(student, HybridLM) else student.pretrained, perplexities)


def _run_stages(
    pair: Pair,
    corpus: Corpus,
    plans: Sequence[loop.Plan],
    folder: RunFolder,
    settings: Mapping[str, Any],
    report: Report,
) -> dict[str, float]:
    """Steps are numbered through all the stages. Return the perplexities, those from before a resume too."""
    ranks, start = folder.ranks, folder.start
    results = dict(start.results if start else {})

    def score(name: str, model: Model, plan: loop.Plan | None = None, speed: float | None = None) -> None:
        if name not in results:
            loss = loop.held_out_loss(model, corpus, plans[0].batch_size, ranks, plans[0].dtype)
            results[name] = loop.perplexity(loss)
        line = f"held-out perplexity {results[name]:,.3f}"
        if name != "teacher":
            line += f", {results[name] / results['teacher']:,.3f} times the teacher's"
        if plan:
            line += f", after {plan.steps * plan.batch_size * corpus.seq_len:,} tokens"
        report.say(name, f"{line} at {speed:,.0f} a second" if speed else line)

    def run_stage(plan: loop.Plan) -> None:
        done = max(start.step - plan.earlier_steps, 0) if start else 0
        if done >= plan.steps:
            return score(plan.name, pair.student, plan)
        student, optimizer = pair.student, pair.begin(plan)
        if start and done:
            start.restore(student, optimizer)

        def save(step: int) -> None:
            step += plan.earlier_steps
            folder.save_checkpoint(
                step, student, optimizer, config=student.config, settings=settings, results=results
            )

        def checkpoint(step: int, loss: float) -> None:
            save(step)
            report.say("checkpoint", f"step {plan.earlier_steps + step:,}, {plan.name} loss {loss:.4f}")

        with report.progress(plan, done) as progress:
            speed = loop.train(
                student,
                optimizer,
                corpus,
                plan,
                ranks,
                done=done,
                checkpoint=checkpoint,
                progress=progress,
                objective=pair.objective(plan.name),
            )
        score(plan.name, student, plan, speed)
        save(plan.steps)

    if start:
        start.restore(pair.student)
    score("teacher", pair.teacher)
    score("copied", pair.student)
    for plan in plans:
        if plan.steps:
            run_stage(plan)
    return results


def _check_same_run(
    start: Checkpoint,
    settings: Mapping[str, Any],
    plans: Sequence[loop.Plan],
    teacher: Model,
    student: Model,
    layers: Sequence[int],
) -> None:
    """The steps and the rate of a stage that has not begun may differ from the stored ones."""
    ahead = [plan.name for plan in plans if plan.earlier_steps >= start.step]
    free = {"steps", *(f"{stage}_{name}" for stage in ahead for name in ("steps", "lr"))}
    start.check_same_run({name: value for name, value in settings.items() if name not in free})
    is_alike = start.config == student.config
    start.check_same_run({"teacher": is_alike and _teacher_digest(teacher, start.stored_config, layers)})


def _teacher_digest(teacher: Model, student_config: Mapping[str, Any], layers: Sequence[int]) -> str:
    """Of its config and weights.

    The config is spelt as the student's was when it was stored, so that a new key does not change the digest.
    """
    specs = list(student_config["mixer_types"])
    for index in layers:
        spec = teacher.config.mixer_types[index]
        specs[index] = {name: spec[name] for name in _ROPE_OPTIONS if name in spec}
    digest = hashlib.sha256(repr({**student_config, "mixer_types": specs}).encode())
    for tensor in teacher.state_dict().values():
        digest.update(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
