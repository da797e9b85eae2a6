"""What the two commands share: their flags, the model and text that those name, and the result file."""

import argparse
import io
import sys
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness import results
from benchmarks.harness.flags import positive
from benchmarks.harness.results import Record
from benchmarks.harness.worker import describe
from benchmarks.pretrained import scoring
from benchmarks.report import machine_line
from seqmix.integrations import pretrained
from seqmix.integrations.families import FAMILIES
from seqmix.models import storage
from seqmix.training.conversion.student import load_teacher
from seqmix.training.devices import pick_device
from seqmix.training.saved import Model
from seqmix.training.text import read_standard_library, read_text
from seqmix.training.vocabulary import Vocabulary

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"

Row = tuple[Record, Callable[[], Record]]
"""What tells a row of a result file from the others, and the call that measures its figures."""


@dataclass(frozen=True)
class Setup:
    """A model on the CPU, the `text` to train on, and `windows` to score, whose spans have these `ends`."""

    model: Model
    vocabulary: Vocabulary
    device: torch.device
    context: int
    ends: list[int]
    windows: list[Tensor]
    text: bytes


def new_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.pretrained.{name}", description=description)
    add = parser.add_argument
    add("model", nargs="?", default=DEFAULT_MODEL, help="a name or folder (default: %(default)s)")
    add("--text", type=Path, nargs="+", help="default: this Python's standard library")
    add("--context", type=positive(int), help="the model's own (default: its max_position_embeddings)")
    add("--length", type=positive(int), help="tokens in a scored window (default: twice the context)")
    scored = parser.add_mutually_exclusive_group().add_argument
    scored("--windows", type=positive(int), default=16, help="to cut out of the text and score (default: 16)")
    scored("--score-on", type=Path, nargs="+", help="files outside the text: score each from its start")
    add("--device", help="default: cuda if there is one, else cpu")
    add(
        "--out",
        type=Path,
        help="a .json file to make or go on with (default: a new one in benchmarks/results)",
    )
    add("--table", type=Path, help="print the table of this result file, and measure nothing")
    return parser


def prepare(args: argparse.Namespace, device: torch.device) -> tuple[Setup, Record]:
    """Also return what the result file says of it."""
    copy = io.BytesIO()
    source = read_text(args.text, copy) if args.text else read_standard_library(copy)
    if not args.context and storage.holds_model(Path(args.model)):
        raise ValueError(f"{args.model} does not say what length it was trained on; give --context")
    context = args.context or pretrained.read_config(args.model, FAMILIES).max_position_embeddings
    length, text, files = args.length or 2 * context, copy.getvalue(), None
    model, vocabulary = load_teacher(args.model)
    ends = scoring.span_ends(context, length)
    if args.score_on:
        starts = scoring.file_starts(args.score_on, vocabulary, ends, trained_on=text)
        windows, files = list(starts.values()), list(starts)
    else:
        cut, text = scoring.set_aside(text, vocabulary, args.windows, length + 1)
        windows = list(cut)
    facts = {"context": context, "ends": ends, "scored_files": files}
    facts["windows"] = [sum(len(window) > end for window in windows) for end in ends]
    facts |= {"text": {"bytes": source.size, "files": source.num_files, "digest": source.digest}}
    return Setup(model, vocabulary, device, context, ends, windows, text), facts


def caption(run: Record) -> str:
    most, least = run["windows"][0], run["windows"][-1]
    windows = f"{most} held-out windows{f', of which {least} reach the last span' * (least < most)}"
    return (
        f"{machine_line(run)} The model is {run['flags']['model']}, with a context of {run['context']:,}. "
        f"Perplexity is by position, over {windows}."
        f"{'' if run['finished'] else ' **The run did not finish, so rows are missing.**'}"
    )


def no_figures(row: Record) -> str:
    return "diverged" if row["error"].startswith(FloatingPointError.__name__) else "failed"


def main(
    suite: str,
    parser: argparse.ArgumentParser,
    rows: Callable[[argparse.Namespace, Setup], list[Row]],
    table: Callable[[Record], str],
    argv: Sequence[str] | None,
    row_flags: Collection[str],
) -> None:
    """The file is saved after each row. Given again as `--out`, it gains the rows that it lacks.

    `row_flags` only choose among rows, so they may differ then. Exits with 1 if a row failed.
    """
    args, started = parser.parse_args(argv), time.perf_counter()
    try:
        if args.table:
            return print(table(_load(args.table, suite)))
        device = pick_device(args.device)
        setup, facts = prepare(args, device)
        wanted, left_out = rows(args, setup), ("out", "table", "checkpoints", *row_flags)
        facts["flags"] = {name: _plain(x) for name, x in vars(args).items() if name not in left_out}
        run = results.environment(device) | {"suite": suite, **facts, "finished": False, "rows": []}
        path = args.out or results.default_path(suite, run)
        if path.exists():
            stored = _load(path, suite)
            if any(stored[key] != run[key] for key in (*facts, "card")):
                raise ValueError(f"{path} was made with another set-up; give another --out")
            run["rows"] = [row for row in stored["rows"] if not _has_failed(row)]
        for key, measure in wanted:
            if not any(key.items() <= row.items() for row in run["rows"]):
                run["rows"].append(key | _attempt(measure))
                results.save(run, path)
                seconds = time.perf_counter() - started
                print(f"row {len(run['rows'])}, {key['name']}, is saved after {seconds:.0f} s", flush=True)
        run["finished"] = not any(map(_has_failed, run["rows"]))
        results.save(run, path)
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"{parser.prog}: error: {' '.join(str(error).splitlines())}")
    print(f"{table(run)}\n\nwrote {path}")
    if not run["finished"]:
        sys.exit(f"{parser.prog}: error: a row failed; to try it again, repeat the command with --out {path}")


def _load(path: Path, suite: str) -> Record:
    if not isinstance(run := results.load(path), dict) or run.get("suite") != suite:
        raise ValueError(f"{path} is not a result of this command")
    return run


def _attempt(measure: Callable[[], Record]) -> Record:
    """One row's fault, such as a lack of memory, must not cost the others."""
    started = time.perf_counter()
    try:
        figures = measure()
    except Exception as error:
        traceback.print_exc(limit=-4)
        figures = {"error": describe(error)}
    return figures | {"seconds": round(time.perf_counter() - started, 1)}


def _has_failed(row: Record) -> bool:
    """Divergence is a result, and is kept."""
    return "error" in row and no_figures(row) == "failed"


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
