"""Peak memory and time of a training step at a large vocabulary, with and without the full logits.

The model has float32 weights and runs under bf16 autocast. Its two layers are RoPE attention, which has
little to compile. Exits with 1 if the two ways disagree.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import results, timing
from benchmarks.harness.results import Record
from seqmix import HybridConfig, HybridLM
from seqmix.testing.accuracy import relative_error

# Each way is a few roundings to bf16 from the exact gradients.
LIMIT = 4 * torch.finfo(torch.bfloat16).eps

Way = Callable[[HybridLM, Tensor, Tensor], Tensor]


def full_logits(model: HybridLM, ids: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(ids).flatten(0, 1).float(), targets.flatten())


def fused(model: HybridLM, ids: Tensor, targets: Tensor) -> Tensor:
    return model(ids, targets=targets).mean()


def step(way: Way, model: HybridLM, ids: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    """The loss, then every parameter's gradient."""
    with torch.autocast(ids.device.type, torch.bfloat16):
        loss = way(model, ids, targets)
    return loss.detach(), *torch.autograd.grad(loss, list(model.parameters()))


def measure(vocab: int, hidden_size: int, batch: int, length: int, device: torch.device) -> Record:
    torch.manual_seed(0)
    sizes = {"vocab_size": vocab, "hidden_size": hidden_size, "num_heads": max(1, hidden_size // 128)}
    with device:
        model = HybridLM(HybridConfig(**sizes, num_layers=2, layer_types="rope"))
        ids, targets = torch.randint(vocab, (2, batch, length))
    steps = {way.__name__: partial(step, way, model, ids, targets) for way in (full_logits, fused)}
    errors = list(map(relative_error, steps["fused"](), steps["full_logits"]()))
    return {
        "ways": {name: timing.cost(call, device) for name, call in steps.items()},
        "loss_error": errors[0],
        "gradient_error": torch.tensor(errors[1:]).max().item(),
        "has_linear_cross_entropy": hasattr(F, "linear_cross_entropy"),  # or else chunks are recomputed
    }


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loss", description=__doc__)
    shape = {"vocab": 150_000, "hidden_size": 1024, "batch": 8, "length": 2048}
    for name, default in shape.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
    parser.add_argument("--device", type=torch.device, default="cuda", help="on a CPU, only time is measured")
    parser.add_argument("--out", type=Path, help="the JSON file to write (default: a new one in results)")
    args = parser.parse_args(argv)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("no CUDA device")

    shape = {name: getattr(args, name) for name in shape}
    run = results.environment(args.device) | {"suite": "loss", "shape": shape}
    run |= measure(**shape, device=args.device)
    results.save(run, args.out or results.default_path("loss", run))
    for name, cost in run["ways"].items():
        peak = (
            "" if cost["peak_bytes"] is None else f", {cost['peak_bytes'] / 2**30:.2f} GiB above the weights"
        )
        print(f"{name}: {cost['ms']:.1f} ms{peak}")
    print(f"the losses differ by {run['loss_error']:.1e}, gradients by at most {run['gradient_error']:.1e}")
    return 0 if run["loss_error"] <= LIMIT and run["gradient_error"] <= LIMIT else 1


if __name__ == "__main__":
    sys.exit(main())
