"""Convert a pretrained RoPE model to PaTH, and score both by position, within its context and beyond."""

import argparse
import zlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path

from benchmarks.harness.flags import positive
from benchmarks.harness.results import Record
from benchmarks.pretrained import command, scoring
from benchmarks.pretrained.command import Row, Setup
from benchmarks.report import markdown_table
from seqmix import HybridLM
from seqmix.cli.console import Console
from seqmix.training import saved
from seqmix.training.conversion import convert
from seqmix.training.conversion.settings import STAGES, TARGETS, Settings, choose_settings

_CHECKPOINT_EVERY = 400
_RECIPE = ("to", *(f"{stage}_{name}" for stage in STAGES for name in ("steps", "lr")))


def recipes(args: argparse.Namespace, setup: Setup) -> list[Settings]:
    """One for each length and seed. All take as many steps of as many tokens."""
    for seq_len in args.seq_len:
        if args.step_tokens % seq_len:
            raise ValueError(f"--seq-len {seq_len} must divide --step-tokens, {args.step_tokens}")
    shared = {name: getattr(args, name) for name in _RECIPE} | {"held_out": 4 * args.step_tokens}
    return [
        choose_settings(
            setup.device, shared | {"seq_len": n, "batch_size": args.step_tokens // n, "seed": seed}
        )
        for n, seed in product(args.seq_len, args.seeds)
    ]


def stages(recipe: Settings) -> dict[str, Settings]:
    """For each stage that has steps, the recipe that ends with it."""
    found, usual = {}, Settings()
    for stage in reversed(STAGES):
        if recipe.steps(stage):
            found[stage] = recipe
        recipe = replace(recipe, **{f"{stage}_steps": 0, f"{stage}_lr": getattr(usual, f"{stage}_lr")})
    return dict(reversed(found.items()))


def rows(args: argparse.Namespace, setup: Setup) -> list[Row]:
    """A student is scored after each stage, and the next one goes on from its checkpoint."""

    def teacher() -> Record:
        losses = scoring.span_losses(setup.model.to(setup.device), setup.windows, setup.ends)
        setup.model.cpu()
        return {"losses": losses}

    def student(recipe: Settings, folder: Path) -> Record:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "text").write_bytes(setup.text)
        how = {"device": setup.device, "checkpoint_every": _CHECKPOINT_EVERY, "report": Console()}
        result = convert(
            args.model, folder / "text", folder / "student", resume=True, **how, **asdict(recipe)
        )
        model = result.model if isinstance(result.model, HybridLM) else saved.load(folder / "student")
        losses = scoring.span_losses(model.to(setup.device), setup.windows, setup.ends)
        return {"perplexities": result.perplexities, "losses": losses}

    found: list[Row] = [({"name": "teacher"}, teacher)]
    for recipe in recipes(args, setup):
        if not (steps := stages(recipe)):
            raise ValueError("a student needs steps; give --match-steps or --distil-steps")
        # Recipes that start alike share a folder, so a stage can be added to a finished one.
        start = zlib.crc32(repr((args.model, next(iter(steps.values())))).encode() + setup.text)
        for stage, settings in steps.items():
            key = {"name": recipe.to, "stage": stage, "settings": asdict(settings)}
            found.append((key, partial(student, settings, args.checkpoints / f"{start:08x}")))
    return found


def table(run: Record) -> str:
    spans = scoring.span_names(run["ends"])
    teacher = next((row for row in run["rows"] if row["name"] == "teacher"), {})
    theirs = scoring.perplexities(teacher.get("losses", []))
    lines = [["", "length", "seed", "steps", *spans]]
    for row in sorted(run["rows"], key=lambda row: row is not teacher):
        ours = scoring.perplexities(row.get("losses", []))
        cells = [f"{x:,.2f}" for x in ours] or [command.no_figures(row)] * len(spans)
        if row is teacher:
            lines.append(["teacher", "", "", "", *cells])
            continue
        if ours and theirs:
            cells = [f"{cell} ({x / y - 1:+.1%})" for cell, x, y in zip(cells, ours, theirs, strict=True)]
        recipe = Settings(**row["settings"])
        steps = ", ".join(f"{plan.name} {plan.steps:,}" for plan in recipe.plans(1) if plan.steps)
        lines.append([f"`{row['name']}`", str(recipe.seq_len), str(recipe.seed), steps, *cells])
    trains = any(row.get("stage") == "train" for row in run["rows"])
    return (
        f"{command.caption(run)} In brackets is the change from the teacher, whose RoPE is not rescaled. "
        f"A step has {run['flags']['step_tokens']:,} tokens."
        f"{' In `train` a student learns from the text itself, which the teacher does not.' * trains}"
        f"\n\n{markdown_table(lines)}"
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = command.new_parser("conversion", __doc__)
    add = parser.add_argument
    add("--to", choices=TARGETS, default="path")
    add(
        "--seq-len",
        type=positive(int),
        nargs="+",
        default=[4096],
        help="a conversion for each (default: 4096)",
    )
    add("--seeds", type=int, nargs="+", default=[0], help="a conversion for each (default: 0)")
    add("--step-tokens", type=positive(int), default=8192, help="at every --seq-len (default: %(default)s)")
    for stage, steps, lr in (("match", 400, 1e-3), ("distil", 800, 3e-4), ("train", 0, 1e-4)):
        add(f"--{stage}-steps", type=int, default=steps, help="default: %(default)s")
        add(f"--{stage}-lr", type=float, default=lr, help="default: %(default)s")
    add("--checkpoints", type=Path, default=Path("runs/pretrained"), help="default: %(default)s")
    command.main("pretrained_conversion", parser, rows, table, argv, ("seq_len", "seeds", *_RECIPE))


if __name__ == "__main__":
    main()
