"""Check, then time, training and decoding with every type in the same model, and the baselines' ratios.

Exits with 1 if a figure is missing, as it is when a seqmix result is wrong.
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

import seqmix
from benchmarks import report
from benchmarks.decode.driving import measure
from benchmarks.harness import results, warmup
from benchmarks.harness.parts import choose, run_parts
from benchmarks.zoo import models, ratios, table
from benchmarks.zoo.shape import TRIAL, Shape

# Each holds a small model's activations on the card.
WARM_UP_PROCESSES = 8


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.zoo", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="names or glob patterns (default: all)")
    add("--list", action="store_true", help="print the chosen parts and stop")
    add("--out", type=Path, help="the JSON file to write (default: a new one in benchmarks/results)")
    add(
        "--table", type=Path, help="the Markdown file (default: docs/generated/zoo.md, after a whole GPU run)"
    )
    add("--from", dest="source", type=Path, metavar="JSON", help="measure nothing: make this run's table")
    add("--no-warm", action="store_true", help="leave compiling to the timed process")
    add(
        "--timeout", type=float, default=240, help="seconds for the warm-up, or a part (default: %(default)s)"
    )
    add("--trial", action="store_true", help="try the command on the CPU, at tiny sizes")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    parts, warm_ups = {}, {}
    for name in seqmix.layer_types():
        parts |= {f"train-{name}": partial(models.training, name)}
        parts |= {f"decode-{name}": partial(models.decoding, name)}
        warm_ups |= dict.fromkeys([f"train-{name}", f"decode-{name}"], partial(models.reach_kernels, name))
    for name in ratios.RATIOS:
        parts[name], warm_ups[name] = partial(ratios.compare, name), partial(ratios.reach_kernels, name)
    try:
        chosen = choose(parts, args.parts)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        print("\n".join(chosen))
        return 0

    if args.source:
        try:
            run = results.load(args.source)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {args.source}: {error}")
        if not isinstance(run, dict) or run.get("suite") != "zoo":
            parser.error(f"{args.source} is not a run of this benchmark")
    else:
        if not args.trial and not torch.cuda.is_available():
            parser.error("no CUDA device; to try the command without one, add --trial")
        shape = TRIAL if args.trial else Shape()
        if not args.trial and not args.no_warm:
            start, calls = time.monotonic(), {warm_ups[name]: name for name in chosen}
            jobs = [warmup.Job(name, partial(call, shape)) for call, name in calls.items()]
            kernels = warmup.warm(jobs, min(WARM_UP_PROCESSES, os.cpu_count() or 1), args.timeout)
            print(f"warm-up: {kernels} Triton kernels in {time.monotonic() - start:.0f} s", flush=True)
        run = results.environment(torch.device(shape.device))
        run |= {"suite": "zoo", "shape": asdict(shape), "parts": {}}
        path = args.out or results.default_path("zoo", run)
        run_parts({name: partial(measure, parts[name], shape) for name in chosen}, run, path, args.timeout)
        print(f"raw figures in {path}")

    page = table.page(run)
    print(page)
    # A trial or a few chosen parts must not replace the manual's table.
    is_whole = run["shape"]["device"] == "cuda" and run["parts"].keys() >= parts.keys()
    if destination := args.table or (report.FOLDER / "zoo.md" if is_whole else None):
        destination.parent.mkdir(parents=True, exist_ok=True)
        destination.write_text(page)
        print(f"table in {destination}")
    return 0 if all(part["status"] == "ok" for part in run["parts"].values()) else 1


if __name__ == "__main__":
    sys.exit(main())
