"""Check, then time, cached decoding beside SDPA and flash-linear-attention.

Exits with 1 if a seqmix result is wrong or missing. A peer's failure is only recorded.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch

from benchmarks.decode import accuracy, delta, path, table
from benchmarks.decode.driving import Shape, measure
from benchmarks.harness import results
from benchmarks.harness.parts import choose, run_parts
from benchmarks.harness.results import Record

Part = Callable[[Shape], Record]

TRIAL = Shape("cpu", batch=1, delta_batch=2, heads=2, head_dim=16, contexts=(128,), steps=8, drift_steps=8)


def parts_of(shape: Shape) -> dict[str, Part]:
    """The peer comes last, since it takes longest to start."""
    parts: dict[str, Part] = {}
    for n in shape.contexts:
        for name, part in (("path-step", path.step), ("sdpa", path.sdpa), ("path-layer", path.whole_layer)):
            parts[f"{name}-{n}"] = partial(part, n)
    parts |= {
        "delta-step": partial(delta.step, "delta_rule"),
        "kda-step": partial(delta.step, "kda"),
        "copy": delta.copy,
    }
    parts |= {
        f"drift-{op}-{family}": partial(accuracy.measure, op, family)
        for op in ("path_attention", "delta_rule")
        for family in accuracy.FAMILIES
    }
    parts["fla-delta-step"] = delta.fla_step
    return parts | {f"fla-layer-{n}": partial(path.fla_layer, n) for n in shape.contexts}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decode", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="names or glob patterns (default: all)")
    add("--list", action="store_true", help="print the chosen parts and stop")
    add("--out", type=Path, help="the JSON file to write (default: a new one in benchmarks/results)")
    add("--timeout", type=float, default=240, help="seconds for one part (default: %(default)s)")
    add("--trial", action="store_true", help="try the command on the CPU, at tiny sizes")
    args = parser.parse_args(argv)

    shape = TRIAL if args.trial else Shape()
    parts = parts_of(shape)
    try:
        chosen = choose(parts, args.parts)
    except ValueError as error:
        parser.error(str(error))
    if args.list:
        print("\n".join(chosen))
        return 0
    if not args.trial and not torch.cuda.is_available():
        parser.error("no CUDA device; to try the command without one, add --trial")

    run = results.environment(torch.device(shape.device)) | {
        "suite": "decode",
        "shape": asdict(shape),
        "parts": {},
    }
    destination = args.out or results.default_path("decode", run)
    run_parts({name: partial(measure, parts[name], shape) for name in chosen}, run, destination, args.timeout)

    lines = table.cells(run)
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    print(*table.problems(run), f"{run['card']}; raw figures in {destination}", sep="\n")
    ours = (part for name, part in run["parts"].items() if not name.startswith(("fla-", "sdpa-")))
    return 0 if all(part["status"] == "ok" for part in ours) else 1


if __name__ == "__main__":
    sys.exit(main())
