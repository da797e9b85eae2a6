"""The study's table and plot."""

import math
from collections.abc import Mapping
from pathlib import Path

from benchmarks.choosing import study
from benchmarks.choosing.costs import Costs
from benchmarks.decode.table import problems
from benchmarks.harness.results import Record
from benchmarks.papers.ledger import Ledger
from benchmarks.report import machine_line, markdown_table

_COSTS = {"training step, ms": ("ms", 1, ".1f"), "cache, MiB": ("state_bytes", 2**20, ".2f")}


class Report:
    """`figures[column][layer]` holds the figure of each seed that has finished."""

    def __init__(self, size: study.Size, ledgers: Mapping[str, Ledger], costs: Costs) -> None:
        self.size, self.ledgers, self.costs = size, ledgers, costs
        self.layers = [variant.layer for variant in ledgers["text"].experiment.variants]
        self.figures: dict[str, dict[str, list[float]]] = {}
        self.forms: dict[str, str] = {}
        for column in study.columns(size):
            ledger, self.forms[column.title] = ledgers[column.task], column.form
            self.figures[column.title] = {
                variant.layer: [
                    column.figure(ledger.runs[run.name]["tests"])
                    for run in ledger.experiment.finals(variant, ledger.runs)
                    if run.name in ledger.runs
                ]
                for variant in ledger.experiment.variants
            }
        self.checked = {layer: part for layer in self.layers if (part := costs.figures("check", layer))}
        self.timed = {layer: part for layer in self.checked if (part := costs.figures("time", layer))}
        caches = {layer: part for layer in self.layers if (part := costs.figures("cache", layer))}
        for (title, (key, unit, form)), parts in zip(_COSTS.items(), (self.timed, caches), strict=True):
            self.forms[title] = form
            self.figures[title] = {layer: [part[key] / unit] for layer, part in parts.items()}

    @property
    def is_whole(self) -> bool:
        has_costs = all(layer in self.figures[title] for title in _COSTS for layer in self.layers)
        return has_costs and not any(ledger.missing([]) for ledger in self.ledgers.values())

    def page(self) -> str:
        def cell(title: str, layer: str) -> str:
            seeds, form = self.figures[title].get(layer, []), self.forms[title]
            return " / ".join("diverged" if math.isnan(x) else format(x, form) for x in seeds) or "-"

        rows = [[_quoted(layer), *(cell(title, layer) for title in self.figures)] for layer in self.layers]
        trained = [record for ledger in self.ledgers.values() for record in ledger.runs.values()]
        blocks = [
            markdown_table([["layers", *self.figures], *rows]),
            "" if self.is_whole else "**Not finished:** some figures or seeds are still missing.",
            "\n".join(f"- `{note.replace('`', '')}`" for note in problems(self.costs.run)),
            self._method(trained),
            " ".join(sorted({machine_line(record) for record in (*trained, *self.timed.values())})),
        ]
        return "\n\n".join(filter(None, blocks)) + "\n"

    def plot(self, path: Path) -> None:
        """A panel for each column, a row for each model and a dot for each seed."""
        from matplotlib.figure import Figure
        from matplotlib.ticker import LogLocator

        figure = Figure(figsize=(13, 1.2 + 0.24 * len(self.layers)), layout="constrained")
        panels = figure.subplots(1, len(self.figures), sharey=True)
        for axes, (title, column) in zip(panels, self.figures.items(), strict=True):
            for row, layer in enumerate(self.layers):
                seeds, color = column.get(layer, []), "C1" if layer in study.HYBRIDS else "C0"
                axes.plot(seeds, [row] * len(seeds), "o", color=color, alpha=0.7)
            axes.set(title=title, xlabel=f"{'higher' if title.endswith('%') else 'lower'} is better")
            if title in _COSTS and column:
                axes.set_xscale("log")
                axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
                axes.xaxis.set_major_formatter("{x:g}")
                axes.xaxis.set_minor_formatter("")
            axes.grid(alpha=0.3)
        panels[0].set_yticks(range(len(self.layers)), self.layers)
        panels[0].set_ylim(len(self.layers) - 0.5, -0.5)
        figure.savefig(path, dpi=130)

    def _method(self, trained: list[Record]) -> str:
        size, shape = self.size, self.costs.shape
        text, recall, state = (self.ledgers[task].experiment for task in ("text", "recall", "state"))
        pairs = recall.variants[0].training
        budgets = [
            f"{x.steps:,} steps of {x.batch_size} rows at the rate {x.rates[0]}"
            for x in (text, recall, state)
        ]
        return (
            f"The seeds' figures stand side by side. Each model has {study.DEPTH} blocks of width "
            f"{size.width} with {study.HEADS} heads. The width of its MLPs gives it the size of "
            f"`rope`{_counts(trained)}. It trains anew for each task, briefly and with no search for a rate, "
            "so a low score may only mean slow learning."
            "\n\n- **Options** are the defaults, with three exceptions. The delta-rule types have "
            "`allow_neg_eigval` on every task, in hybrids too, but for the row marked (defaults). "
            "`fire`'s `threshold` is a quarter of the trained length. `randpe`'s `max_positions` is the "
            "task's longest test, so it differs from `rope` only on text; it is tested at consecutive "
            "positions."
            f"\n- **Text:** bits a byte of torch's Python sources, trained at length {size.length} for "
            f"{budgets[0]}. Both figures are over the {size.length} positions that end at the one named, on "
            "the same held-out bytes."
            f"\n- **Recall:** the value that a key had before, in rows of {pairs.length // 2} pairs drawn "
            f"from {pairs.keys} keys, after {budgets[1]}. Training also has rows with fewer keys, and asks "
            "at each value for its key, or the types with no convolution would be slow to start."
            f"\n- **State tracking:** the running products of {study.WORD} generators of A5, over all "
            f"lengths, after {budgets[2]}."
            f"\n- **Costs** are those of larger models with default options, and {shape.heads} heads of "
            f"{shape.head_dim} in bf16{_counts(list(self.checked.values()))}. A step is the median forward "
            f"and backward pass over {shape.batch} x {shape.length} tokens, with learnt gates too weak for "
            f"pruning. The cache is that of the mean layer, for one row of {shape.length} tokens."
        )


def _quoted(layer: str) -> str:
    pattern = study.pattern_of(layer)
    return f"`{pattern}`{layer.removeprefix(pattern)}"


def _counts(records: list[Record]) -> str:
    millions = [record["parameters"] / 1e6 for record in records]
    return f" ({min(millions):.3g}M to {max(millions):.3g}M parameters)" if millions else ""
