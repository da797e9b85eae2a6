"""What no grid shows: the card's own ceilings, a cold start, and very long sequences.

Exits with 1 if a part fails. All problems are gated, in bf16, with 16 heads of 128.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from unittest import mock

import torch

from benchmarks.harness import timing
from benchmarks.harness.parts import exit_status, run_parts, start
from benchmarks.harness.results import Record
from seqmix.testing import accuracy
from seqmix.testing.accuracy import Tensors

CHECKED_TOKENS = 1024


def ceilings(device: torch.device, size: int = 8192) -> Record:
    """A large copy, counting bytes read and written, and a large matrix product."""
    source = torch.randn(8 * size * size, dtype=torch.bfloat16, device=device)
    matrix, target = source[: size * size].view(size, size), torch.empty_like(source)
    rates = {}
    for name, amount, call in (
        ("bytes_per_second", 2 * source.nbytes, partial(target.copy_, source)),
        ("flops_per_second", 2 * size**3, partial(torch.mm, matrix, matrix)),
    ):
        call()
        rates[name] = 1e3 * amount / timing.cost(call, device)["ms"]
    return rates


def cold_start(op: str, device: torch.device, length: int = 1024) -> Record:
    """The first forward and backward of a process whose Triton cache is empty."""
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        inputs = _inputs(op, length, device)
        begun = time.perf_counter()
        if not _all_finite(_both_passes(op, inputs)):
            raise ArithmeticError("a result is not finite")
        return {"seconds": time.perf_counter() - begun}


def long_sequence(op: str, length: int, device: torch.device) -> Record:
    """One row of ``length`` tokens. All results must be finite, and its first outputs the recurrence's."""
    inputs = _inputs(op, length, device)
    found = _both_passes(op, inputs)
    opening = {name: x[:, :CHECKED_TOKENS].double() for name, x in inputs.items()}
    exact = accuracy.call(op, opening, backend="torch")["out"]
    error = accuracy.relative_error(found["out"][:, :CHECKED_TOKENS], exact)
    if not (_all_finite(found) and error <= accuracy.budget(op, "out", "random", torch.bfloat16)):
        raise ArithmeticError(f"the results are wrong: the first outputs are off by {error:.2g}")
    upstream = {"out": found["out"]}
    del found
    return {"error": error, **timing.cost(partial(_both_passes, op, inputs, upstream), device)}


def _inputs(op: str, length: int, device: torch.device) -> Tensors:
    return accuracy.make_inputs(
        op, length=length, heads=16, key_size=128, gated=True, dtype=torch.bfloat16, device=device
    )


def _both_passes(op: str, inputs: Tensors, upstream: Tensors | None = None) -> Tensors:
    options = {"output_final_state": False} if op == "delta_rule" else {"prune": False}
    return accuracy.differentiate(partial(accuracy.call, op, **options), inputs, upstream)[0]


def _all_finite(tensors: Tensors) -> bool:
    return all(x.isfinite().all() for x in tensors.values())


PARTS: dict[str, Callable[[torch.device], Record]] = {
    **{f"cold-{op}": partial(cold_start, op) for op in accuracy.OPS},
    "ceilings": ceilings,
    **{f"long-delta_rule-{n}": partial(long_sequence, "delta_rule", n) for n in (32768, 131072, 327680)},
    "long-path_attention-262144": partial(long_sequence, "path_attention", 262144),
}


def main(argv: Sequence[str] | None = None) -> int:
    chosen, run, destination = start("limits", __doc__, PARTS, argv)
    device = torch.device("cuda")
    # A cold start needs a process that has compiled nothing. The other parts share one.
    cold = [[name] for name in chosen if name.startswith("cold-")]
    for names in filter(None, [*cold, chosen[len(cold) :]]):
        run_parts({name: partial(PARTS[name], device) for name in names}, run, destination, timeout=300)
    return exit_status(run)


if __name__ == "__main__":
    sys.exit(main())
