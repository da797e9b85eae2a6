"""How far each kernel of the delta rule is from the card's ceilings."""

from benchmarks.harness.results import Record

ROW = "gdn-d128-8x4096"
CHUNK, SEGMENT = 64, 16


def work(d: int) -> dict[str, tuple[int, int]]:
    """16-bit numbers moved, and multiply-adds, for each token and head of an unsplit, ungrouped sequence."""
    state = d * d // CHUNK
    checkpoint = 2 * state // SEGMENT
    return {
        "delta_fwd_chunk": (2 * d + 2 * CHUNK, 2 * CHUNK * d + 10 * CHUNK**2),
        "delta_fwd_scan": (5 * d + 2 * CHUNK + checkpoint, 3 * d * d + 2 * CHUNK * d),
        "delta_bwd_scan": (4 * d + 2 * CHUNK + state, 3 * d * d + 2 * CHUNK * d),
        "delta_bwd_segment": (7 * d + state + checkpoint, 4 * d * d + 6 * CHUNK * d),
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
