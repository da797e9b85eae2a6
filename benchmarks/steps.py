"""Training steps of whole models, and short calls of the ops, with the kernels' and the host's time apart.

A model has 24 layers of width 1024 with 8 heads, and a vocabulary of 32,000. It takes 4 x 4096 tokens under
bf16 autocast, with fused AdamW. A call is forward plus backward on 1 x 2048 tokens, with 16 heads of 128.
"""

import sys
from collections.abc import Callable, Sequence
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
from benchmarks.report import FOLDER, machine_line, markdown_table

VOCABULARY, BATCH, LENGTH = 32_000, 4, 4096
MODELS = ("rope", "path", "path_fox", "gated_deltanet*3,rope")
CALLS = {
    "cuDNN attention": ("path-d128-8x4096", "sdpa"),
    "path_attention": ("path-d128-8x4096", "seqmix"),
    "delta_rule": ("gdn-d128-8x4096", "seqmix"),
}
CUDA = torch.device("cuda")


def _figures(call: Callable[[], object], host_ms: Callable[[], float]) -> Record:
    for _ in range(3):
        call()
    cost = {**timing.cost(call, CUDA), "host_ms": host_ms()}
    kernels = timing.profile(call, CUDA)
    totals = {key: sum(kernel[key] for kernel in kernels) for key in ("ms", "launches")}
    return {**cost, "kernel_ms": totals["ms"], "launches": totals["launches"]}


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


def training_step(layer_types: str) -> Record:
    """The host's time is taken on one row of 1024 tokens, where it never waits for the GPU."""
    step, ids = _trainer(layer_types, 24), torch.randint(VOCABULARY, (BATCH, LENGTH + 1), device=CUDA)
    first_loss = step(ids)
    figures = _figures(partial(step, ids), partial(timing.host_ms, partial(step, ids[:1, :1025]), repeats=1))
    if not step(ids) < first_loss:
        raise ArithmeticError("the loss on a repeated batch did not fall")
    return figures


def _problem(name: str) -> Problem:
    return Problem.draw(replace(select([CALLS[name][0]])[0], batch=1, length=2048), CUDA)


def short_call(name: str) -> Record:
    problem, side = _problem(name), SIDES[CALLS[name][1]]
    if wrong := Check(problem).judge(side)["over_limit"]:
        raise ArithmeticError(f"over the limit: {', '.join(wrong)}")
    call = problem.passes(side)["forward_backward"]
    return _figures(call, partial(timing.host_ms, call))


def _reach_kernels(name: str) -> None:
    if name in CALLS:
        _problem(name).passes(SIDES[CALLS[name][1]])["forward_backward"]()
    else:
        _trainer(name, 4)(torch.zeros(1, LENGTH + 1, dtype=torch.int64, device=CUDA))


def page(run: Record) -> str:
    """A table of the models and one of the calls. Ratios are to the first row of each."""
    blocks = [machine_line(run)]
    for title, names in ("training step", MODELS), ("short call", CALLS):
        parts = {name: run["parts"][name] for name in names if "ms" in run["parts"].get(name, {})}
        lines = [[title, "ms", "ratio", "kernels ms", "host ms", "launches", "GiB"]]
        for name, part in parts.items():
            ratio = part["ms"] / next(iter(parts.values()))["ms"]
            figures = part["ms"], ratio, part["kernel_ms"], part["host_ms"]
            cells = [f"{x:.2f}" if x < 10 else f"{x:.0f}" for x in figures]
            lines.append(
                [f"`{name}`", *cells, f"{part['launches']:.0f}", f"{part['peak_bytes'] / 2**30:.1f}"]
            )
        blocks += [markdown_table(lines)] if parts else []
    return "\n\n".join(blocks) + "\n"


def main(argv: Sequence[str] | None = None) -> int:
    chosen, run, destination = start("steps", __doc__, [*CALLS, *MODELS], argv)
    warmup.warm([warmup.Job(name, partial(_reach_kernels, name)) for name in chosen], 8, timeout=300)
    for name in chosen:  # Each has its own process: torch's profiler stays attached to CUDA once it has run.
        part = partial(short_call if name in CALLS else training_step, name)
        run_parts({name: part}, run, destination, timeout=300)
    (FOLDER / "steps.md").write_text(page(run))
    return exit_status(run)


if __name__ == "__main__":
    sys.exit(main())
