"""What the two commands share: their flags, the model and text that those name, and the result file."""

import argparse
import io
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness import results
from benchmarks.harness.flags import positive
from benchmarks.harness.results import Record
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


@dataclass(frozen=True)
class Setup:
    """A model on the CPU, the `text` to train on, and `windows` to score, whose spans have these `ends`."""

    model: Model
    vocabulary: Vocabulary
    device: torch.device
    context: int
    ends: list[int]
    windows: Tensor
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
    scored(
        "--score-on", type=Path, nargs="+", help="files outside the text: score the start of each long one"
    )
    add("--device", help="default: cuda if there is one, else cpu")
    add("--out", type=Path, help="a .json file (default: a new one in benchmarks/results)")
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
    if args.score_on:
        windows, files = scoring.file_starts(args.score_on, vocabulary, length + 1, trained_on=text)
    else:
        windows, text = scoring.set_aside(text, vocabulary, args.windows, length + 1)
    ends = scoring.span_ends(context, length)
    facts = {"context": context, "ends": ends, "windows": len(windows), "scored_files": files}
    facts |= {"text": {"bytes": source.size, "files": source.num_files, "digest": source.digest}}
    return Setup(model, vocabulary, device, context, ends, windows, text), facts


def caption(run: Record) -> str:
    return (
        f"{machine_line(run)} The model is {run['flags']['model']}, with a context of {run['context']:,}. "
        f"Perplexity is by position, over {run['windows']} held-out windows."
        f"{'' if run['finished'] else ' **The run did not finish, so rows are missing.**'}"
    )


def main(
    suite: str,
    parser: argparse.ArgumentParser,
    measure: Callable[[argparse.Namespace, Setup], Iterator[Record]],
    table: Callable[[Record], str],
    argv: Sequence[str] | None,
) -> None:
    """The file is saved after each row, so a run that is stopped keeps those that it has finished."""
    args, started = parser.parse_args(argv), time.perf_counter()
    try:
        if args.table:
            if (run := results.load(args.table)).get("suite") != suite:
                raise ValueError(f"{args.table} is not a result of this command")
            return print(table(run))
        device = pick_device(args.device)
        setup, facts = prepare(args, device)
        flags = {name: _plain(x) for name, x in vars(args).items() if name not in ("out", "table")}
        run = results.environment(device) | {"suite": suite, "flags": flags, **facts}
        run |= {"finished": False, "rows": []}
        path = args.out or results.default_path(suite, run)
        for row in measure(args, setup):
            run["rows"].append(row)
            run["seconds"] = round(time.perf_counter() - started, 1)
            results.save(run, path)
            print(f"row {len(run['rows'])}, {row['name']}, is saved after {run['seconds']} s", flush=True)
        run["finished"] = True
        results.save(run, path)
    except (ValueError, OSError, ImportError, FloatingPointError) as error:
        sys.exit(f"{parser.prog}: error: {' '.join(str(error).splitlines())}")
    print(f"{table(run)}\n\nwrote {path}")


def _plain(value: object) -> object:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value
