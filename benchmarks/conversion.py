"""Train a small byte-level RoPE model, convert it to PaTH, and score both beyond the training length."""

import argparse
import io
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.harness import results
from benchmarks.harness.results import Record
from benchmarks.pretrained.scoring import set_aside, token_losses
from seqmix import HybridLM, cli
from seqmix.cli.console import Console
from seqmix.training.conversion import convert
from seqmix.training.corpus import MAX_HELD_OUT
from seqmix.training.devices import pick_device
from seqmix.training.sizes import CPU_SIZES, GPU_SIZES, Sizes
from seqmix.training.text import read_standard_library, read_text
from seqmix.training.vocabulary import Bytes

REACH = 8  # the long windows, in training lengths
BINS = 32


@dataclass(frozen=True)
class Size:
    teacher: Sizes
    match_steps: int
    distil_steps: int
    long_windows: int


SIZES = {
    "gpu": Size(replace(GPU_SIZES, steps=1200), match_steps=500, distil_steps=1200, long_windows=96),
    "cpu": Size(replace(CPU_SIZES, steps=1000), match_steps=200, distil_steps=400, long_windows=96),
    "tiny": Size(Sizes(16, 1, 1, 8, 4, 20, 1e-2), match_steps=3, distil_steps=3, long_windows=2),
}


def loss_by_position(model: HybridLM, windows: Tensor) -> list[float]:
    """The mean loss in each of `BINS` equal runs of positions, in nats a byte."""
    return token_losses(model, windows).view(len(windows), BINS, -1).mean((0, 2)).tolist()


def measure(size: Size, to: str, text: bytes, device: torch.device, folder: Path) -> Record:
    sizes, started = size.teacher, time.perf_counter()
    windows, rest = set_aside(text, Bytes(), size.long_windows, REACH * sizes.seq_len + 1)
    (folder / "text").write_bytes(rest)
    flags = asdict(sizes) | {"layers": "rope", "device": device}
    flags |= {"text": folder / "text", "out": folder / "rope"}
    if status := cli.main(["train", *(f"--{name.replace('_', '-')}={x}" for name, x in flags.items())]):
        raise SystemExit(status)
    converted = convert(
        folder / "rope",
        folder / "text",
        folder / to,
        to=to,
        report=Console(),
        device=device,
        seq_len=sizes.seq_len,  # with `held_out`, this gives the windows that the teacher never saw
        held_out=MAX_HELD_OUT,
        batch_size=sizes.batch_size,
        match_steps=size.match_steps,
        distil_steps=size.distil_steps,
        match_lr=sizes.lr,  # the defaults suit larger models
        distil_lr=sizes.lr / 4,
    )
    models = {"rope": HybridLM.load(folder / "rope", device=device), to: converted.model}
    return {
        "size": asdict(size),
        "text_bytes": len(text),
        "perplexities": converted.perplexities,
        "bin_width": REACH * sizes.seq_len // BINS,
        "loss_by_position": {name: loss_by_position(m, windows) for name, m in models.items()},
        "seconds": round(time.perf_counter() - started, 1),
    }


def plot(run: Record, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, losses in run["loss_by_position"].items():
        axes.plot([(index + 0.5) * run["bin_width"] for index in range(len(losses))], losses, label=name)
    axes.axvline(run["size"]["teacher"]["seq_len"], color="grey", linestyle=":", label="training length")
    axes.set(xlabel="position", ylabel="loss, nats a byte", xlim=0, title=run["card"])
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.conversion", description=__doc__)
    parser.add_argument("--size", choices=SIZES, help="default: gpu on a CUDA GPU, else cpu")
    parser.add_argument("--to", choices=("path", "path_fox"), default="path")
    parser.add_argument("--text", type=Path, nargs="+", help="default: this Python's standard library")
    parser.add_argument("--device", help="default: cuda if there is one, else cpu")
    parser.add_argument("--out", type=Path, help="a .json file; the plot goes beside it (default: a new one)")
    args = parser.parse_args(argv)
    device = pick_device(args.device)
    size, text = SIZES[args.size or ("gpu" if device.type == "cuda" else "cpu")], io.BytesIO()
    if args.text:
        read_text(args.text, text)
    else:
        read_standard_library(text)

    run = results.environment(device) | {"suite": "conversion"}
    with tempfile.TemporaryDirectory() as folder:
        run |= measure(size, args.to, text.getvalue(), device, Path(folder))
    path = args.out or results.default_path("conversion", run)
    results.save(run, path)
    plot(run, path.with_suffix(".png"))
    excess = run["perplexities"]["distil"] / run["perplexities"]["teacher"] - 1
    print(f"perplexity is {excess:+.2%} from the teacher's; wrote {path} and its plot")


if __name__ == "__main__":
    main()
