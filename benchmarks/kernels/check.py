"""Judge a side's output and gradients on the very tensors that get timed.

Batch rows and key heads are independent, so a sample of them is compared over the whole length with the
torch backend in float64: the last row, which has the largest offsets, and the first and last key heads,
which have the weakest and strongest decay. The rest need only be finite.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.harness.results import Record
from benchmarks.kernels.problem import DTYPE, FAMILY, Problem
from benchmarks.kernels.rows import Row
from benchmarks.kernels.sides import Seqmix, Side
from seqmix.testing import accuracy
from seqmix.testing.accuracy import Tensors

BUDGET_LENGTH = 2048
MARGIN = 1.5
"""The tests hold results to the budgets. This check is there to keep wrong ones from being timed."""


def limit(row: Row, name: str) -> float:
    """The largest error accepted in result `name`."""
    budget = accuracy.budget(row.op, name, FAMILY[row.op], DTYPE, halve_beta=row.op in accuracy.LINEAR_OPS)
    if row.op in accuracy.LINEAR_OPS:
        return MARGIN * budget
    # Each reflection between a key and its query adds its own rounding, and none is ever damped.
    reach = row.window or max(row.documents or (row.length,))
    return MARGIN * budget * math.sqrt(max(1, reach / BUDGET_LENGTH))


def verdict(errors: dict[str, float], limit_of: Callable[[str], float]) -> Record:
    """The error of each result (None if it is not finite), and the names of those over their limit."""
    return {
        "errors": {name: error if math.isfinite(error) else None for name, error in errors.items()},
        "over_limit": [name for name, error in errors.items() if error > limit_of(name)],
    }


class Check:
    """Judges any number of sides on one problem, computing each exact result once."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._upstream = {"out": self._sample(problem.out_grad)}
        self._exact_results: dict[bool, Tensors] = {}

    def judge(self, side: Side) -> Record:
        problem, row = self._problem, self._problem.row
        exact = self._exact(side.plain_attention)

        def errors_of(results: Tensors) -> dict[str, float]:
            samples = {name: self._sample(x) for name, x in results.items()}
            errors = accuracy.errors(samples, exact, self._upstream)
            return {name: errors[name] if x.isfinite().all() else math.inf for name, x in results.items()}

        def forward(leaves: Tensors) -> Tensors:
            return {"out": side.forward(row, side.convert(row, leaves), problem.cu_seqlens)}

        taken = {name: problem.inputs[name] for name in side.convert(row, problem.inputs)}
        errors = errors_of(accuracy.differentiate(forward, taken, {"out": problem.out_grad})[0])
        # Inference may run other kernels than training does.
        with torch.no_grad():
            errors["out"] = max(errors["out"], errors_of(forward(taken))["out"])
        return verdict(errors, partial(limit, row))

    def _exact(self, plain_attention: bool) -> Tensors:
        if plain_attention not in self._exact_results:
            problem = self._problem
            inputs = {name: self._sample(x).double() for name, x in problem.inputs.items()}
            if plain_attention:
                inputs["beta"] = torch.zeros_like(inputs["beta"])
            row = replace(problem.row, prune=False)
            self._exact_results[plain_attention] = accuracy.differentiate(
                lambda leaves: {"out": Seqmix("torch").forward(row, leaves, problem.cu_seqlens)},
                inputs,
                self._upstream,
            )[0]
        return self._exact_results[plain_attention]

    def _sample(self, x: Tensor) -> Tensor:
        key_heads = self._problem.row.key_heads
        groups = x[-1:].unflatten(2, (key_heads, -1))
        return groups[:, :, :: max(1, key_heads - 1)].flatten(2, 3).contiguous()
