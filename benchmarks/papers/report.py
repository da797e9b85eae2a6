"""Turn the experiments' result files into a Markdown page and a plot each."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import results
from benchmarks.harness.flags import positive
from benchmarks.harness.results import Record
from benchmarks.papers.experiment import Experiment, Run
from benchmarks.papers.ledger import Ledger, file_name
from benchmarks.papers.tasks import EXPERIMENTS
from benchmarks.report import FOLDER, machine_line, markdown_table
from seqmix.ops.backends import BACKENDS


def page(experiment: Experiment, done: dict[str, Record], picture: str) -> str:
    """What was asked and, for the variants that have finished, what was found."""
    shown, finals = experiment.presentation, finished(experiment, done)
    blocks = [block for block in (shown.task, _method(experiment), shown.paper) if block]
    if not finals:
        return "\n\n".join([*blocks, "**This experiment has not been run.**"]) + "\n"
    blocks.append(markdown_table(_scores(experiment, finals, done)))
    if unfinished := [variant.name for variant in experiment.variants if variant.name not in finals]:
        blocks.append(f"**Not finished:** {'; '.join(map(_quoted, unfinished))}.")
    machines = sorted({machine_line(done[run.name]) for runs in finals.values() for run in runs})
    seeds = "The seeds' figures stand side by side. " if experiment.seeds > 1 else ""
    blocks += [
        seeds + " ".join(machines),
        f"![The test figures as curves](/generated/{picture})",
    ]
    if len(experiment.rates) > 1:
        blocks += [
            "The search's validation losses on the first seed, with the chosen one in bold:",
            markdown_table(_search(experiment, finals, done)),
        ]
    return "\n\n".join(blocks) + "\n"


def plot(experiment: Experiment, done: dict[str, Record], path: Path) -> bool:
    """Draw a panel for each setting and a line for each run. Return whether there are any."""
    from matplotlib.figure import Figure

    runs = [run for runs in finished(experiment, done).values() for run in runs]
    if not runs:
        return False
    settings = list(dict.fromkeys(run.variant.setting for run in runs))
    layers = list(dict.fromkeys(run.variant.layer for run in runs))
    figure = Figure(figsize=(4 + 1.5 * len(settings), 3.6), layout="constrained")
    panels = figure.subplots(1, len(settings), sharey=True, squeeze=False)[0]
    lines = {}
    for run in runs:
        axes, layer = panels[settings.index(run.variant.setting)], run.variant.layer
        points = experiment.presentation.curve(done[run.name]["tests"])
        (lines[layer],) = axes.plot(*zip(*points, strict=True), color=f"C{layers.index(layer)}", alpha=0.8)
    for axes, setting in zip(panels, settings, strict=True):
        axes.set(title=setting, **experiment.presentation.axes)
        axes.grid(alpha=0.3)
        axes.label_outer()
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=3 + len(settings) // 2)
    figure.savefig(path, dpi=130)
    return True


def finished(experiment: Experiment, done: dict[str, Record]) -> dict[str, list[Run]]:
    """The tested runs of each variant that has all its seeds."""
    finals = {variant.name: experiment.finals(variant, done) for variant in experiment.variants}
    return {name: runs for name, runs in finals.items() if runs and all(run.name in done for run in runs)}


def _method(experiment: Experiment) -> str:
    model = experiment.variants[0].model
    depths = sorted({variant.model["num_layers"] for variant in experiment.variants})
    depth = depths[0] if len(depths) == 1 else f"{depths[0]} to {depths[-1]}"
    rates = ", ".join(map(str, experiment.rates))
    search = f"after a search of {experiment.search_steps:,} steps at each of the rates {rates}"
    return (
        f"Our models have depth {depth}, width {model['hidden_size']} and {model['num_heads']} heads. They "
        f"train for {experiment.steps:,} steps of {experiment.batch_size} rows, "
        + (f"{search}." if len(experiment.rates) > 1 else f"at the rate {rates}.")
    )


def _scores(experiment: Experiment, finals: dict[str, list[Run]], done: dict[str, Record]) -> list[list[str]]:
    shown = experiment.presentation
    lines = [["layer", *shown.columns, *(f"paper: {column}" for column in shown.published)]]
    for name, runs in finals.items():
        ours = [" / ".join(cell(done[run.name]["tests"]) for run in runs) for cell in shown.columns.values()]
        lines.append([_quoted(name), *ours, *(figures.get(name, "") for figures in shown.published.values())])
    return lines


def _search(experiment: Experiment, finals: dict[str, list[Run]], done: dict[str, Record]) -> list[list[str]]:
    def cell(run: Run, chosen: Run) -> str:
        loss = done[run.name]["validation_loss"]
        text = "diverged" if loss is None else f"{loss:.4g}"
        return f"**{text}**" if run.rate == chosen.rate else text

    lines = [["layer", "parameters", *(f"rate {rate}" for rate in experiment.rates)]]
    for name, (chosen, *_) in finals.items():
        losses = [cell(run, chosen) for run in experiment.search(chosen.variant)]
        lines.append([_quoted(name), f"{done[chosen.name]['parameters']:,}", *losses])
    return lines


def _quoted(name: str) -> str:
    layer, *setting = name.split(", ")
    return ", ".join([f"`{layer}`", *setting])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.papers.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER, help="default: benchmarks/results")
    parser.add_argument("--out", type=Path, help="default: docs/generated")
    parser.add_argument("--backend", choices=BACKENDS, default="auto", help="as it was run; needs --out")
    parser.add_argument("--budget", type=positive(float), default=1, help="likewise")
    args = parser.parse_args(argv)
    if not args.results.is_dir():
        parser.error(f"{args.results} is not a folder")
    if args.out is None and (args.backend != "auto" or args.budget != 1):
        parser.error("a trial's figures do not belong in the docs; give --out")

    found = []
    for name, experiment in EXPERIMENTS.items():
        paths = [args.results / file_name(name, on, args.backend, args.budget) for on in ("cuda", "cpu")]
        try:
            ledgers = [Ledger(experiment.scaled(args.budget), path) for path in paths]
        except (OSError, ValueError) as error:
            parser.error(str(error))
        # The GPU's figures, unless the CPU has finished more.
        found.append(max(ledgers, key=lambda ledger: len(finished(ledger.experiment, ledger.runs))))
    out = args.out or FOLDER
    out.mkdir(parents=True, exist_ok=True)
    for ledger in found:
        text, picture = (out / f"papers-{ledger.experiment.name}.{kind}" for kind in ("md", "png"))
        text.write_text(page(ledger.experiment, ledger.runs, picture.name), encoding="utf-8")
        print(text)
        if plot(ledger.experiment, ledger.runs, picture):
            print(picture)


if __name__ == "__main__":
    main()
