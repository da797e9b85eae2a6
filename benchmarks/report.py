"""Turn a result file of one of the benchmarks into Markdown tables and a plot for the docs."""

import argparse
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.decode import table as decode_table
from benchmarks.harness import results
from benchmarks.harness.results import Record
from benchmarks.kernels import roofline, table
from benchmarks.kernels.rows import DELTA_GRID, PATH_FOX_GRID, PATH_GRID

FOLDER = Path(__file__).parents[1] / "docs" / "generated"


def markdown(run: Record, rows: Sequence[Record]) -> str:
    """One table per pass, then anything that went wrong."""
    sides = run["sides"]
    blocks = []
    for phase, title in table.PASSES.items():
        columns = table.time_columns(sides, phase)
        columns.append(table.rate_column(table.OURS, phase))
        if phase == "forward_backward":
            columns += [table.memory_column(side, phase) for side in sides]
        blocks += [f"**{title}**", markdown_table(table.cells(rows, columns))]
    if problems := table.problems(rows):
        blocks.append("\n".join(f"- `{problem.replace('`', '')}`" for problem in problems))
    return "\n\n".join(blocks) + "\n"


def decoding(run: Record) -> str:
    """The page for a run of `benchmarks.decode`."""
    shape = run["shape"]
    sizes = (
        f"{machine_line(run)} Times are means, in bf16, with {shape['heads']} heads of {shape['head_dim']}, "
        f"at batch {shape['batch']} for PaTH and {shape['delta_batch']} for the delta rule. "
        "Steps are CUDA graphs."
    )
    problems = "\n".join(f"- `{problem.replace('`', '')}`" for problem in decode_table.problems(run))
    return "\n\n".join(filter(None, [sizes, markdown_table(decode_table.cells(run)), problems])) + "\n"


def machine_line(run: Record) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    return f"Measured on one {run['card']} on {run['date'][:10]} with {versions}."


def setting(run: Record) -> str:
    rates = " TFLOP/s counts only the products of plain attention over the visible keys."
    used = Counter(
        (side, result["triton"])
        for row in run["rows"]
        for side, result in row["sides"].items()
        if "triton" in result
    )
    counts = ", ".join(f"{side} on {version} for {n}" for (side, version), n in sorted(used.items()))
    tritons = f" Triton: {counts} of the rows." if len({version for _, version in used}) > 1 else ""
    return (
        f"{machine_line(run)}{tritons} Times are medians, in bf16. Memory is the peak above the inputs."
        f"{rates if any(row['attention_flops'] for row in run['rows']) else ''}\n"
    )


def plot(run: Record, path: Path) -> bool:
    """Draw time against length for each PaTH grid and head size. Return whether the run has any."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    panels: dict[str, list[Record]] = {}
    for row in sorted(run["rows"], key=lambda row: (row["table"], row["head_dim"], row["length"])):
        if row["table"] in (PATH_GRID, PATH_FOX_GRID):
            panels.setdefault(f"{row['table']}, head size {row['head_dim']}", []).append(row)
    if not panels:
        return False

    figure = Figure(figsize=(0.5 + 3.2 * len(panels), 3.6), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
        for index, side in enumerate(run["sides"]):
            # The rows differ in their number of tokens, so raw times would not lie on one curve.
            points = [
                (row["length"], 1e3 * ms / (row["batch"] * row["length"]))
                for row in rows
                if (ms := table.milliseconds(row, side, "forward_backward"))
            ]
            if points:
                axes.loglog(*zip(*points, strict=True), marker="o", color=f"C{index}", label=side)
        lengths = [row["length"] for row in rows]
        axes.set_xticks(lengths, map(str, lengths))
        axes.set_xticks([], minor=True)
        axes.set(title=title, xlabel="sequence length")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    all_axes[0].yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    all_axes[0].yaxis.set_major_formatter("{x:g}")
    all_axes[0].yaxis.set_minor_formatter("")
    all_axes[0].set_ylabel("forward and backward, µs per token")
    figure.savefig(path, dpi=130)
    return True


def plot_delta(run: Record, path: Path) -> bool:
    """Draw each side's time on each row of the delta rule. Return whether the run has any."""
    from matplotlib.figure import Figure

    rows = table.by_table(run).get(DELTA_GRID)
    if not rows:
        return False
    figure = Figure(figsize=(8, 0.9 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    times = {
        side: [table.milliseconds(row, side, "forward_backward") or 0 for row in rows]
        for side in run["sides"]
    }
    times = {side: figures for side, figures in times.items() if any(figures)}
    for index, (side, figures) in enumerate(times.items()):
        places = [place + 0.8 * ((index + 0.5) / len(times) - 0.5) for place in range(len(rows))]
        axes.barh(places, figures, 0.8 / len(times), label=side)
    axes.set_yticks(range(len(rows)), [row["name"] for row in rows])
    axes.set(xlabel="forward and backward, ms", ylim=(len(rows) - 0.5, -0.5))
    axes.legend()
    figure.savefig(path, dpi=130)
    return True


def write(run: Record, folder: Path, name: str | None = None, limits: Record | None = None) -> list[Path]:
    """Write the report's files, with names that start with ``name`` or the run's suite, and return them."""
    folder.mkdir(parents=True, exist_ok=True)
    name = name or run.get("suite", "kernels")
    if run.get("suite") == "decode":
        (folder / f"{name}.md").write_text(decoding(run))
        return [folder / f"{name}.md"]
    pages = {"setting": setting(run)}
    pages |= {title: markdown(run, rows) for title, rows in table.by_table(run).items()}
    for row in run["rows"]:
        if limits and row["name"] == roofline.ROW and "profile" in row["sides"].get(table.OURS, {}):
            pages["floors"] = markdown_table(roofline.cells(row, limits["parts"]["ceilings"])) + "\n"
    paths = []
    for title, text in pages.items():
        paths.append(folder / f"{name}-{re.sub(r'[^a-z]+', '-', title.lower())}.md")
        paths[-1].write_text(text)
    pictures = {folder / f"{name}-path.png": plot, folder / f"{name}-delta-rule.png": plot_delta}
    return paths + [path for path, draw in pictures.items() if draw(run, path)]


def ratio_in_turns(times: Sequence[float], base: Sequence[float]) -> str:
    """Each turn's time over the base's in that turn: the median, the least and the most."""
    if times is base:
        return "1"
    ratios = [own / other for own, other in zip(times, base, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def markdown_table(lines: list[list[str]]) -> str:
    header, *body = lines
    rule = [":--", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (header, rule, *body))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, help="default: the newest of the kernels")
    parser.add_argument("--out", type=Path, default=FOLDER, help="default: docs/generated")
    parser.add_argument("--name", help="how the files' names start (default: the benchmark's name)")
    parser.add_argument(
        "--limits", type=Path, help="ceilings from benchmarks.limits, for a profiled run's floors"
    )
    args = parser.parse_args(argv)
    source = args.results or results.newest("kernels")
    if source is None or not source.is_file():
        parser.error(f"no results at {source or results.FOLDER}; run python -m benchmarks.kernels first")
    for path in write(results.load(source), args.out, args.name, args.limits and results.load(args.limits)):
        print(path)


if __name__ == "__main__":
    main()
