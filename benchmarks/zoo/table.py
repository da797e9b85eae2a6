"""A run's raw figures as a page of the manual."""

from benchmarks.decode.table import problems
from benchmarks.harness.results import Record
from benchmarks.report import machine_line, markdown_table
from benchmarks.zoo.ratios import RATIOS

TYPES = ["type", "parameters, M", "training, ms", "peak, GiB", "decoding step, µs", "state, MiB"]
PAIRS = ["seqmix", "ms", "compared with", "ms", "ratio of times", "aim: at most"]


def page(run: Record) -> str:
    """A figure that was not measured is a dash."""
    shape, parts = run["shape"], run["parts"]

    def cell(part: str, figure: str, form: str, unit: float = 1) -> str:
        value = parts.get(part, {}).get(figure)
        return "-" if value is None else format(value / unit, form)

    types = dict.fromkeys(name.partition("-")[2] for name in parts if name not in RATIOS)
    rows = [
        [
            f"`{name}`",
            cell(f"train-{name}", "parameters", ".1f", 1e6),
            cell(f"train-{name}", "ms", ".1f"),
            cell(f"train-{name}", "peak_bytes", ".1f", 2**30),
            cell(f"decode-{name}", "us", ",.0f"),
            cell(f"decode-{name}", "state_bytes", ".2f", 2**20),
        ]
        for name in types
    ]
    pairs = [
        [
            ratio.ours,
            cell(name, "ms", ".2f"),
            ratio.theirs,
            cell(name, "their_ms", ".2f"),
            cell(name, "ratio", ".2f"),
            f"{ratio.aim:.2f}",
        ]
        for name, ratio in RATIOS.items()
        if name in parts
    ]
    tokens = f"{shape['batch']} x {shape['length']} tokens"
    blocks = [f"{machine_line(run)} All is in bf16, with {shape['heads']} heads of {shape['head_dim']}."]
    if rows:
        blocks += [
            f"Each model has {shape['layers']} blocks of one type with its default options, MLPs included. "
            f"Training is the median forward and backward pass over {tokens}. A decoding step is the mean "
            f"replay of a CUDA graph, for {shape['decode_batch']} rows that end at {shape['length']} tokens. "
            "The state is one layer's cache for one such row. Learnt forget gates are set too weak for "
            "pruning to skip keys; `alibi` prunes by its fixed slopes.",
            markdown_table([TYPES, *rows]),
        ]
    if pairs:
        blocks += [f"Forward and backward over {tokens}:", markdown_table([PAIRS, *pairs])]
    notes = problems(run)
    notes += [
        f"{name}: the peer is off in {', '.join(p['their_faults'])}"
        for name, p in parts.items()
        if p.get("their_faults")
    ]
    blocks.append("\n".join(f"- `{note.replace('`', '')}`" for note in notes))
    return "\n\n".join(filter(None, blocks)) + "\n"
