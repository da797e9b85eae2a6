"""The figures of a run as cells of text, for the terminal and for the docs."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from statistics import geometric_mean

from benchmarks.harness.results import Record

OURS = "seqmix"
PASSES = {"forward": "Forward", "forward_backward": "Forward and backward"}
FLOPS_PER_FORWARD_FLOP = {"forward": 1.0, "forward_backward": 3.5}
"""The convention for attention: the backward's five products count 2.5 times the forward's two."""
LISTED_SHARE = 0.005
"""A kernel with a smaller share of a profile gets no line of its own."""

Figure = Callable[[Record], float | None]


@dataclass(frozen=True)
class Column:
    title: str
    figure: Figure
    is_ratio: bool = False

    def cell(self, row: Record) -> str:
        return self.format(self.figure(row))

    def mean(self, rows: Sequence[Record]) -> str:
        """The geometric mean of a ratio over the rows that have it."""
        if not self.is_ratio:
            return ""
        figures = [figure for figure in map(self.figure, rows) if figure is not None]
        return self.format(geometric_mean(figures) if figures else None)

    def format(self, figure: float | None) -> str:
        if figure is None:
            return "-"
        return f"{figure:.{2 if figure < 10 else 1 if figure < 100 else 0}f}"


def milliseconds(row: Record, side: str, phase: str) -> float | None:
    return row["sides"].get(side, {}).get(phase, {}).get("ms")


def time_columns(sides: Sequence[str], phase: str) -> list[Column]:
    """Each side's time, then the ratios: a peer's time over ours, and ours over SDPA's, the floor."""

    def ratio(above: str, below: str) -> Column:
        def figure(row: Record) -> float | None:
            times = milliseconds(row, above, phase), milliseconds(row, below, phase)
            return times[0] / times[1] if times[0] and times[1] else None

        return Column(f"{above}/{below}", figure, is_ratio=True)

    columns = [Column(f"{side} ms", partial(milliseconds, side=side, phase=phase)) for side in sides]
    if OURS in sides:
        others = [side for side in sides if side != OURS]
        columns += [ratio(OURS, side) if side.startswith("sdpa") else ratio(side, OURS) for side in others]
    return columns


def memory_column(side: str, phase: str) -> Column:
    def gibibytes(row: Record) -> float | None:
        peak = row["sides"].get(side, {}).get(phase, {}).get("peak_bytes")
        return None if peak is None else peak / 2**30

    return Column(f"{side} GiB", gibibytes)


def rate_column(side: str, phase: str) -> Column:
    def teraflops(row: Record) -> float | None:
        flops, ms = row["attention_flops"], milliseconds(row, side, phase)
        return FLOPS_PER_FORWARD_FLOP[phase] * flops / ms / 1e9 if flops and ms else None

    return Column(f"{side} TFLOP/s", teraflops)


def cells(rows: Sequence[Record], columns: Sequence[Column]) -> list[list[str]]:
    """A header, a line per row and a line of means. Columns with no figure at all are left out."""
    columns = [column for column in columns if any(column.figure(row) is not None for row in rows)]
    lines = [["row", *(column.title for column in columns)]]
    lines += [[row["name"], *(column.cell(row) for column in columns)] for row in rows]
    if len(rows) > 1 and any(column.is_ratio for column in columns):
        lines.append(["geometric mean", *(column.mean(rows) for column in columns)])
    return lines


def by_table(run: Record) -> dict[str, list[Record]]:
    tables: dict[str, list[Record]] = {}
    for row in run["rows"]:
        tables.setdefault(row["table"], []).append(row)
    return tables


def problems(rows: Sequence[Record]) -> list[str]:
    """A line for each side that failed on a row or passed an error limit."""
    lines = []
    for row in rows:
        for side, result in row["sides"].items():
            if result["status"] == "failed":
                lines.append(f"{row['name']}: {side} failed: {result['reason']}")
            elif result.get("over_limit"):
                errors = ", ".join(
                    f"{name} {_error(result['errors'][name])}" for name in result["over_limit"]
                )
                verdict = "is wrong and was not timed" if result["status"] == "wrong" else "is inaccurate"
                lines.append(f"{row['name']}: {side} {verdict} (errors: {errors})")
    return lines


def profiles(rows: Sequence[Record]) -> list[str]:
    """The kernels of each profiled side. The result file also names those that are summed up here."""
    lines = []
    for row in rows:
        for side, result in row["sides"].items():
            if (kernels := result.get("profile")) is None:
                continue
            total = sum(kernel["ms"] for kernel in kernels)
            listed = [kernel for kernel in kernels if kernel["ms"] >= LISTED_SHARE * total]
            if rest := kernels[len(listed) :]:
                sums = {key: sum(kernel[key] for kernel in rest) for key in ("ms", "launches")}
                listed.append({"kernel": f"{len(rest)} others", **sums})
            lines += ["", f"{row['name']}, {side}: {total:.3f} ms in kernels, forward and backward"]
            lines += [
                f"{kernel['ms']:8.3f} ms {kernel['launches']:4.0f} x {_short_name(kernel['kernel'])}"
                for kernel in listed
            ]
    return lines


def _short_name(kernel: str) -> str:
    return re.sub(r"void |at::native::|\(anonymous namespace\)::", "", kernel)[:72]


def summary(run: Record) -> str:
    """The run as aligned plain text, with the two passes side by side."""
    lines = profiles(run["rows"])
    for title, rows in by_table(run).items():
        forward, both = (cells(rows, time_columns(run["sides"], phase)) for phase in PASSES)
        memory = cells(rows, [memory_column(side, "forward_backward") for side in run["sides"]])
        lines += ["", f"{title}: forward | forward and backward | its peak memory"]
        parts = _aligned(forward), _aligned(both, names=False), _aligned(memory, names=False)
        lines += [" | ".join(line).rstrip(" |") for line in zip_longest(*parts, fillvalue="")]
    return "\n".join([*lines, "", *problems(run["rows"])])


def _aligned(lines: list[list[str]], names: bool = True) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    padded = [[name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for name, *rest in lines]
    return ["  ".join(line if names else line[1:]) for line in padded]


def _error(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.1e}"
