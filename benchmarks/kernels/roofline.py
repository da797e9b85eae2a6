"""How far each kernel of the delta rule is from the card's ceilings."""

from benchmarks.harness.results import Record

ROW = "gdn-d128-8x4096"
CHUNK = 64


def work(d: int) -> dict[str, tuple[int, int]]:
    """16-bit numbers moved, and multiply-adds, for each token and head of an unsplit, ungrouped sequence."""
    state = d * d // CHUNK
    return {
        "chunk_forward": (2 * d + 2 * CHUNK, 2 * CHUNK * d + 10 * CHUNK**2),
        # Once for the output, and once more in the backward for the states.
        "scan_forward": (7 * d + 3 * CHUNK + state, 5 * d * d + 3 * CHUNK * d),
        "scan_backward": (4 * d + 2 * CHUNK + state, 3 * d * d + 2 * CHUNK * d),
        "chunk_backward": (9 * d + 2 * state, 3 * d * d + 8 * CHUNK * d),
    }


def cells(row: Record, ceilings: Record) -> list[list[str]]:
    """A line for each kernel of a profiled row. Its floor is the larger of the two."""
    times = {kernel["kernel"]: kernel["ms"] for kernel in row["sides"]["seqmix"]["profile"]}
    count = row["batch"] * row["length"] * row["heads"]
    lines = [["kernel", "ms", "bandwidth floor, ms", "matrix floor, ms", "time / floor"]]
    for name, (numbers, products) in work(row["head_dim"]).items():
        memory = 2e3 * count * numbers / ceilings["bytes_per_second"]
        matrix = 2e3 * count * products / ceilings["flops_per_second"]
        figures = times[name], memory, matrix, times[name] / max(memory, matrix)
        lines.append([f"`{name}`", *(f"{figure:.2f}" for figure in figures)])
    return lines
