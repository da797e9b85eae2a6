"""Training steps of whole models, and short calls of the ops, with the kernels' and the host's time apart.

A model has 24 layers of width 1024 with 8 heads, and a vocabulary of 32,000. It takes 4 x 4096 tokens under
bf16 autocast, with fused AdamW. A call is forward plus backward on 1 x 2048 tokens, with 16 heads of 128.
"""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch

import seqmix
from benchmarks.harness import timing, warmup
from benchmarks.harness.parts import exit_status, run_parts, start
from benchmarks.harness.results import Record
from benchmarks.kernels.check import Check
from benchmarks.kernels.problem import Problem
from benchmarks.kernels.rows import select
from benchmarks.kernels.sides import SIDES
from benchmarks.report import FOLDER, machine_line, markdown_table, ratio_in_turns

VOCABULARY, BATCH, LENGTH = 32_000, 4, 4096
MODELS = ("rope", "path", "path_fox", "gated_deltanet*3,rope")
CALLS = {
    "cuDNN attention": ("path-d128-8x4096", "sdpa"),
    "path_attention": ("path-d128-8x4096", "seqmix"),
    "delta_rule": ("gdn-d128-8x4096", "seqmix"),
}
TURNS = 5
CUDA = torch.device("cuda")

Call = Callable[[], object]


def in_turns(calls: Mapping[str, tuple[Call, Call]], host_repeats: int) -> Record:
    """Each name's figures, from its timed call and its call for the host's time.

    The calls take turns, since a host's speed drifts within seconds. The profiler comes last: it stays
    attached, and slows every later launch.
    """
    figures: Record = {name: {"ms": [], "host_ms": []} for name in calls}
    for name in list(calls) * TURNS:
        (call, short), own = calls[name], figures[name]
        for _ in range(3):  # until its plan is recorded, and its launches are encoded
            short()
        own["host_ms"].append(timing.host_ms(short, host_repeats))
        cost = timing.cost(call, CUDA)
        own["ms"].append(cost["ms"])
        own["peak_bytes"] = cost["peak_bytes"]
    for name, (call, _) in calls.items():
        kernels = timing.profile(call, CUDA)
        figures[name]["kernel_ms"] = sum(kernel["ms"] for kernel in kernels)
        figures[name]["launches"] = sum(kernel["launches"] for kernel in kernels)
    return {"rows": figures}


def _trainer(layer_types: str, num_layers: int) -> Callable[[torch.Tensor], torch.Tensor]:
    torch.manual_seed(0)
    config = seqmix.HybridConfig(
        vocab_size=VOCABULARY, hidden_size=1024, num_heads=8, num_layers=num_layers, layer_types=layer_types
    )
    with CUDA:
        model = seqmix.HybridLM(config)
    optimizer = torch.optim.AdamW(seqmix.param_groups(model, 0.1), lr=1e-4, fused=True)

    def step(ids: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            logits = model(ids[:, :-1])
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def training_steps() -> Record:
    """The host's time is taken on one row of 1024 tokens, where it never waits for the GPU."""
    ids = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device=CUDA)
    steps = {name: _trainer(name, 24) for name in MODELS}
    for name, step in steps.items():
        first, *_, last = (step(ids) for _ in range(5))
        if not last < first:
            raise ArithmeticError(f"{name}'s loss on a repeated batch did not fall")
    calls = {name: (partial(step, ids), partial(step, ids[:1, :1025])) for name, step in steps.items()}
    return in_turns(calls, host_repeats=1)


def _problem(name: str) -> Problem:
    return Problem.draw(replace(select([CALLS[name][0]])[0], batch=1, length=2048), CUDA)


def short_calls() -> Record:
    calls = {}
    for name, (_, side) in CALLS.items():
        problem = _problem(name)
        if wrong := Check(problem).judge(SIDES[side])["over_limit"]:
            raise ArithmeticError(f"{name} is over the limit: {', '.join(wrong)}")
        call = problem.passes(SIDES[side])["forward_backward"]
        calls[name] = call, call
    return in_turns(calls, host_repeats=10)


PARTS = {"training step": training_steps, "short call": short_calls}
ROWS = {"training step": MODELS, "short call": tuple(CALLS)}


def _reach_kernels(name: str) -> None:
    if name in CALLS:
        _problem(name).passes(SIDES[CALLS[name][1]])["forward_backward"]()
    else:
        step = _trainer(name, 4)
        for shape in (BATCH, LENGTH + 1), (1, 1025):
            step(torch.zeros(shape, dtype=torch.int64, device=CUDA))


def page(run: Record) -> str:
    """A table for each part. Ratios are to its first row's time in the same turn."""
    blocks = [machine_line(run)]
    for title, part in run["parts"].items():
        rows = part.get("rows", {})
        lines = [[title, "ms", "ratio", "kernels ms", "host ms", "launches", "GiB"]]
        for name, row in rows.items():
            times = statistics.median(row["ms"]), row["kernel_ms"], statistics.median(row["host_ms"])
            wall, *shares = (f"{x:.2f}" if x < 10 else f"{x:.0f}" for x in times)
            ratio = ratio_in_turns(row["ms"], next(iter(rows.values()))["ms"])
            counts = f"{row['launches']:.0f}", f"{row['peak_bytes'] / 2**30:.1f}"
            lines.append([f"`{name}`", wall, ratio, *shares, *counts])
        blocks += [markdown_table(lines)] if rows else []
    return "\n\n".join(blocks) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    chosen, run, destination = start("steps", __doc__, PARTS, argv)
    jobs = [warmup.Job(name, partial(_reach_kernels, name)) for part in chosen for name in ROWS[part]]
    warmup.warm(jobs, 4, timeout=300)
    for name in chosen:  # Each needs a process that has not been profiled.
        run_parts({name: PARTS[name]}, run, destination, timeout=300)
    (FOLDER / "steps.md").write_text(page(run))
    return exit_status(run)


if __name__ == "__main__":
    sys.exit(main())
