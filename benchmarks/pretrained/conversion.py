"""Convert a pretrained RoPE model to PaTH, and score both by position, within its context and beyond."""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path

from benchmarks.harness.flags import positive
from benchmarks.harness.results import Record
from benchmarks.pretrained import command, scoring
from benchmarks.pretrained.command import Setup
from benchmarks.report import markdown_table
from seqmix.cli.console import Console
from seqmix.training import saved
from seqmix.training.conversion import convert
from seqmix.training.conversion.settings import TARGETS, Settings, choose_settings


def recipes(args: argparse.Namespace, setup: Setup) -> list[Settings]:
    """One for each length and seed. All take as many steps of as many tokens."""
    for seq_len in args.seq_len:
        if args.step_tokens % seq_len:
            raise ValueError(f"--seq-len {seq_len} must divide --step-tokens, {args.step_tokens}")
    names = ("to", "match_steps", "distil_steps", "match_lr", "distil_lr")
    shared = {name: getattr(args, name) for name in names} | {"held_out": 4 * args.step_tokens}
    return [
        choose_settings(
            setup.device, shared | {"seq_len": n, "batch_size": args.step_tokens // n, "seed": seed}
        )
        for n, seed in product(args.seq_len, args.seeds)
    ]


def measure(args: argparse.Namespace, setup: Setup) -> Iterator[Record]:
    chosen = recipes(args, setup)
    losses = scoring.span_losses(setup.model.to(setup.device), setup.windows, setup.ends)
    setup.model.cpu()
    yield {"name": "teacher", "losses": losses}
    for recipe in chosen:
        row = {"name": recipe.to, "settings": asdict(recipe)}
        with tempfile.TemporaryDirectory() as folder:
            text, out = Path(folder, "text"), Path(folder, "student")
            text.write_bytes(setup.text)
            try:
                row["perplexities"] = convert(
                    args.model, text, out, device=setup.device, report=Console(), **asdict(recipe)
                ).perplexities
                row["losses"] = scoring.span_losses(
                    saved.load(out).to(setup.device), setup.windows, setup.ends
                )
            except FloatingPointError as error:
                row["error"] = str(error)
        yield row


def table(run: Record) -> str:
    teacher, *students = run["rows"]
    theirs, flags = scoring.perplexities(teacher["losses"]), run["flags"]
    lines = [["", "distilled at", "seed", *scoring.span_names(run["ends"])]]
    lines.append(["teacher", "", "", *(f"{x:,.2f}" for x in theirs)])
    for row in students:
        cells = ["diverged"] * len(theirs)
        if "losses" in row:
            pairs = zip(scoring.perplexities(row["losses"]), theirs, strict=True)
            cells = [f"{ours:,.2f} ({ours / x - 1:+.1%})" for ours, x in pairs]
        lines.append([f"`{row['name']}`", *(str(row["settings"][x]) for x in ("seq_len", "seed")), *cells])
    return (
        f"{command.caption(run)} In brackets is the change from the teacher, whose RoPE is not rescaled. "
        f"A student has {flags['match_steps']:,} steps to match and {flags['distil_steps']:,} to distil, "
        f"of {flags['step_tokens']:,} tokens each.\n\n{markdown_table(lines)}"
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
    for stage, steps in (("match", 200), ("distil", 400)):
        add(f"--{stage}-steps", type=int, default=steps, help="default: %(default)s")
        add(f"--{stage}-lr", type=float, help="default: that of seqmix convert")
    command.main("pretrained_conversion", parser, measure, table, argv)


if __name__ == "__main__":
    main()
