"""The comparisons that a run's raw figures make."""

from collections.abc import Iterator

from benchmarks.harness.results import Record

HEADER = ["measurement", "seqmix", "compared with", "its figure", "ratio"]


def cells(run: Record) -> list[list[str]]:
    """The header, then a line for each comparison. A figure that was not measured is a dash."""
    lines = [HEADER]
    for title, ours, other, theirs, form in _comparisons(run):
        if ours is not None:
            ratio = f"{ours / theirs:.2f}" if theirs else "-"
            lines.append([title, form.format(ours), other, form.format(theirs) if theirs else "-", ratio])
    return lines


def problems(run: Record) -> list[str]:
    return [f"{name}: {part['reason']}" for name, part in run["parts"].items() if part["status"] != "ok"]


def _comparisons(run: Record) -> Iterator[tuple[str, float | None, str, float | None, str]]:
    def figure(part: str, name: str, unit: float = 1) -> float | None:
        value = run["parts"].get(part, {}).get(name)
        return None if value is None else value / unit

    def rate(part: str) -> float | None:
        moved, us = figure(part, "bytes_moved"), figure(part, "us")
        return moved / us / 1e3 if moved and us else None

    us, mib, peer = "{:,.1f} µs", "{:,.0f} MiB", "flash-linear-attention"
    for n in run["shape"]["contexts"]:
        step, layer, theirs = f"path-step-{n}", f"path-layer-{n}", figure(f"fla-layer-{n}", "eager_us")
        yield f"PaTH step, {n} tokens", figure(step, "us"), "SDPA", figure(f"sdpa-{n}", "us"), us
        plain = figure(step, "plain_bytes", 2**20)
        yield f"PaTH cache, {n} tokens", figure(step, "cache_bytes", 2**20), "keys and values", plain, mib
        yield f"PaTH layer, eager, {n} tokens", figure(layer, "eager_us"), f"{peer}, eager", theirs, us
        yield f"PaTH layer, graph, {n} tokens", figure(layer, "graph_us"), f"{peer}, eager", theirs, us
    yield "delta step", figure("delta-step", "us"), peer, figure("fla-delta-step", "us"), us
    yield "delta step, bandwidth", rate("delta-step"), "a copy", rate("copy"), "{:,.0f} GB/s"
    yield "KDA step, bandwidth", rate("kda-step"), "a copy", rate("copy"), "{:,.0f} GB/s"
    for part in run["parts"]:
        if part.startswith("drift-"):
            _, op, family = part.split("-")
            title = f"{op} error after {run['shape']['drift_steps']} steps, {family}"
            yield title, figure(part, "steps"), "prefill", figure(part, "prefill"), "{:.1e}"
