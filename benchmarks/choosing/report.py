"""The study's table and plot."""

import math
from collections.abc import Mapping
from pathlib import Path

from benchmarks.choosing import study
from benchmarks.choosing.costs import Costs
from benchmarks.decode.table import problems
from benchmarks.harness.results import Record
from benchmarks.papers.ledger import Ledger
from benchmarks.papers.report import finished
from benchmarks.report import machine_line, markdown_table

_COSTS = {"training step, ms": ("ms", 1, ".1f"), "cache, MiB": ("state_bytes", 2**20, ".2f")}


class Report:
    """`figures[column][layer]` holds every seed's figure, or none while a seed is missing."""

    def __init__(self, size: study.Size, ledgers: Mapping[str, Ledger], costs: Costs) -> None:
        self.size, self.ledgers, self.costs = size, ledgers, costs
        self.layers = [variant.layer for variant in ledgers["text"].experiment.variants]
        self.figures: dict[str, dict[str, list[float]]] = {}
        self.forms: dict[str, str] = {}
        for column in study.columns(size):
            ledger, self.forms[column.title] = ledgers[column.task], column.form
            self.figures[column.title] = {
                layer: [column.figure(ledger.runs[run.name]["tests"]) for run in runs]
                for layer, runs in finished(ledger.experiment, ledger.runs).items()
            }
        self.timed = {layer: part for layer, part in costs.parts.items() if part["status"] == "ok"}
        for title, (key, unit, self.forms[title]) in _COSTS.items():
            self.figures[title] = {layer: [part[key] / unit] for layer, part in self.timed.items()}

    @property
    def is_whole(self) -> bool:
        return all(layer in column for column in self.figures.values() for layer in self.layers)

    def page(self) -> str:
        def cell(title: str, layer: str) -> str:
            seeds, form = self.figures[title].get(layer, []), self.forms[title]
            return " / ".join("diverged" if math.isnan(x) else format(x, form) for x in seeds) or "-"

        rows = [[f"`{layer}`", *(cell(title, layer) for title in self.figures)] for layer in self.layers]
        trained = [record for ledger in self.ledgers.values() for record in ledger.runs.values()]
        blocks = [
            markdown_table([["layers", *self.figures], *rows]),
            "" if self.is_whole else "**Not finished:** a dash is a figure that is still missing.",
            "\n".join(f"- `{note.replace('`', '')}`" for note in problems(self.costs.run)),
            self._method(trained),
            " ".join(sorted({machine_line(record) for record in (*trained, *self.timed.values())})),
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def plot(self, path: Path) -> None:
        """A panel for each column, a row for each model and a dot for each seed."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(13, 1.2 + 0.24 * len(self.layers)), layout="constrained")
        panels = figure.subplots(1, len(self.figures), sharey=True)
        for axes, (title, column) in zip(panels, self.figures.items(), strict=True):
            for row, layer in enumerate(self.layers):
                seeds, color = column.get(layer, []), "C1" if layer in study.HYBRIDS else "C0"
                axes.plot(seeds, [row] * len(seeds), "o", color=color, alpha=0.7)
            axes.set(title=title, xlabel=f"{'higher' if title.endswith('%') else 'lower'} is better")
            axes.grid(alpha=0.3)
        panels[0].set_yticks(range(len(self.layers)), self.layers)
        panels[0].set_ylim(len(self.layers) - 0.5, -0.5)
        figure.savefig(path, dpi=130)

    def _method(self, trained: list[Record]) -> str:
        size, shape = self.size, self.costs.shape
        text, recall, state = (self.ledgers[task].experiment for task in ("text", "recall", "state"))
        pairs = recall.variants[0].training
        budgets = [f"{x.batch_size} rows a step at the rate {x.rates[0]}" for x in (text, recall, state)]
        return (
            f"The seeds' figures stand side by side. Each model has {study.DEPTH} blocks of width "
            f"{size.width} with {study.HEADS} heads and its types' default options. The width of its MLPs "
            f"gives it the size of `rope`{_counts(trained)}. It trains anew for each task, for "
            f"{text.steps:,} steps and with no search for a rate, so a low score may only mean slow learning."
            f"\n\n- **Text:** bits a byte of torch's Python sources, trained at length {size.length}, with "
            f"{budgets[0]}. Both figures are over the {size.length} positions that end at the one named, on "
            "the same held-out bytes."
            f"\n- **Recall:** the latest value of one of {pairs.keys} keys, in {pairs.length} tokens, with "
            f"{budgets[1]}."
            f"\n- **State tracking:** the running products of {study.WORD} generators of A5, with "
            f"{budgets[2]}."
            f"\n- **Costs** are those of larger models, with {shape.heads} heads of {shape.head_dim} in bf16"
            f"{_counts(list(self.timed.values()))}. A step is the median forward and backward pass over "
            f"{shape.batch} x {shape.length} tokens, with learnt gates too weak for pruning. The cache is "
            f"that of the mean layer, for one row of {shape.length} tokens."
        )


def _counts(records: list[Record]) -> str:
    millions = [record["parameters"] / 1e6 for record in records]
    return f" ({min(millions):.3g}M to {max(millions):.3g}M parameters)" if millions else ""
