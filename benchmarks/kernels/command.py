"""The command line of a benchmark suite."""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.harness import results
from benchmarks.kernels import table
from benchmarks.kernels.rows import select
from benchmarks.kernels.run import KERNELS, Settings, Suite, by_folder, compile_rows, succeeded, time_rows


def build_parser(suite: Suite) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m benchmarks.{suite.name}",
        description=f"Check, then time, {suite.subject} beside their peers. Exits with 1 if a seqmix result "
        "is wrong or missing. A peer's failure is only recorded.",
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="names or glob patterns (default: all)")
    add("--list", action="store_true", help="print the chosen rows and stop")
    sides_help = f"any of {','.join(suite.sides)} (default: %(default)s); fla@FOLDER uses the Triton there"
    add("--sides", default=",".join(suite.default_sides), help=sides_help)
    add("--profile", action="store_true", help="also record the time of each kernel that seqmix launches")
    add("--out", type=Path, help="the JSON file to write (default: a new one in benchmarks/results)")
    warm = parser.add_mutually_exclusive_group()
    warm.add_argument("--warm-only", action="store_true", help="compile in parallel and time nothing")
    warm.add_argument("--no-warm", action="store_true", help="leave compiling to the timed process")
    add(
        "--processes",
        type=int,
        default=min(suite.warm_up_processes, os.cpu_count() or 1),
        help="for compiling",
    )
    add("--timeout", type=float, default=Settings.timeout, help="seconds for the warm-up, or a side on a row")
    add("--tune-ms", type=float, default=Settings.tune_ms, help="for each of a peer's autotuning candidates")
    add("--max-tokens", type=int, help="shorten each row to this many tokens, for a quick trial")
    add("--device", default=Settings.device, choices=("cuda", "cpu"), help="cpu suits seqmix-torch only")
    return parser


def main(argv: Sequence[str] | None = None, suite: Suite = KERNELS) -> int:
    parser = build_parser(suite)
    args = parser.parse_args(argv)
    sides = list(dict.fromkeys(args.sides.split(",")))
    if unknown := [side for side in sides if side.partition("@")[0] not in suite.sides]:
        parser.error(f"unknown side {unknown[0]!r}; choose from {', '.join(suite.sides)}")
    if missing := [folder for folder in by_folder(sides) if folder and not Path(folder, "triton").is_dir()]:
        parser.error(f"no Triton in {missing[0]}; use pip install --no-deps --target {missing[0]} triton")
    try:
        rows = select(args.rows, suite.rows)
    except ValueError as error:
        parser.error(str(error))
    if args.max_tokens:
        rows = [row.shortened(args.max_tokens) for row in rows]

    if args.list:
        for row in rows:
            print(f"{row.name:36} {row.table:14} {row.heads} heads, {row.key_heads} key heads")
        return 0
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device; to try the command without one, add --device cpu --sides seqmix-torch")

    if args.max_tokens and args.device == "cuda":
        # Its tuning keys leave out the length, so winners found on short rows would slow it in later runs.
        os.environ["FLA_CACHE_RESULTS"] = "0"
    settings = Settings(args.device, args.tune_ms, args.timeout, args.profile)
    if args.device == "cuda" and not args.no_warm:
        start = time.monotonic()
        kernels = compile_rows(rows, sides, settings, args.processes, suite)
        print(f"warm-up: {kernels} Triton kernels in {time.monotonic() - start:.0f} s", flush=True)
    if args.warm_only:
        return 0

    header = results.environment(torch.device(args.device))
    path = args.out or results.default_path(suite.name, header)
    run = time_rows(rows, sides, settings, header, path, suite)
    print(table.summary(run))
    print(f"{run['card']}; raw figures in {path}")
    return 0 if succeeded(run) else 1
