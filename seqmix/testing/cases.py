"""The calls that reach every kernel, and their errors against float64.

The kernels compile anew for each op, precision, pair of padded head sizes, and with or without a gate. A
``Case`` fixes those, and then makes one call for each way of laying out the input.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import torch

from seqmix.ops.backends import HEAD_LIMITS
from seqmix.testing import accuracy

OPS = (*accuracy.MIXING_OPS, *accuracy.LAYER_OPS)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "tf32": torch.float32}


class Layout(NamedTuple):
    """One call of a case."""

    name: str
    length: int
    family: str = "subspace"
    batch: int = 1
    groups: int = 1
    packed: bool = False
    window: int | None = None
    halve_beta: bool = False
    normalize_qk: bool = False
    mixed_gates: bool = False
    states: bool = False  # an initial state, and the final one in the loss


# The long ones give PaTH's tree six levels, and make the delta rule split a sequence. Its backward has
# segments of 1024 tokens, and only with many rows does one program scan a whole state.
_LAYER_OP_LAYOUTS = (Layout("dense", 1100, batch=2), Layout("packed", 1100, packed=True))
_SOFTMAX_LAYOUTS = (
    Layout("dense", 300, "random", batch=2),
    Layout("long", 1100, "reflect"),
    Layout("grouped, packed", 1100, groups=2, packed=True),
    Layout("window", 700, window=200),
)
_LINEAR_LAYOUTS = (
    Layout("dense", 300, batch=40),
    Layout("long", 4200, "random", halve_beta=True, normalize_qk=True),
    Layout("long, states", 4200, halve_beta=True, states=True),
    Layout(
        "grouped, packed", 2300, groups=2, packed=True, halve_beta=True, normalize_qk=True, mixed_gates=True
    ),
    Layout("packed, states", 300, packed=True, halve_beta=True, states=True),
)
LAYOUTS = {
    "path_attention": _SOFTMAX_LAYOUTS,
    "attention": _SOFTMAX_LAYOUTS,
    **dict.fromkeys(accuracy.LINEAR_OPS, _LINEAR_LAYOUTS),
    "short_convolution": _LAYER_OP_LAYOUTS,
    "rms_norm": _LAYER_OP_LAYOUTS[:1],
    "rotation": _LAYER_OP_LAYOUTS[:1],
    "delta_gates": _LAYER_OP_LAYOUTS[:1],
}

_EXTRAS = {"short_convolution": "unit length", "rotation": "stream", "delta_gates": "per channel"}

# Few enough that the delta rule would leave most of a GPU idle, which is when it splits.
HEADS = 2

# The torch backend has no splits to reach, and the recurrence is slow.
_CPU_LENGTH, _CPU_BATCH = 300, 2


class Finding(NamedTuple):
    """The error of one result of one call."""

    layout: str
    result: str
    error: float
    budget: float

    @property
    def passed(self) -> bool:
        return self.error <= self.budget


@dataclass(frozen=True)
class Case:
    op: str
    precision: str  # a key of DTYPES
    key_size: int
    value_size: int
    extra: bool  # the gate, or what ``_EXTRAS`` names

    def labels(self) -> list[str]:
        sizes = (
            str(self.key_size) if self.op in accuracy.LAYER_OPS else f"{self.key_size} x {self.value_size}"
        )
        extra = _EXTRAS.get(self.op, "gate")
        return [self.op, self.precision, sizes, extra if self.extra else "-"]

    def run(self, device: torch.device, backend: str) -> list[Finding]:
        with _matmul_precision("tf32" if self.precision == "tf32" else "ieee"):
            return [found for layout in LAYOUTS[self.op] for found in self._measure(layout, device, backend)]

    def _measure(self, layout: Layout, device: torch.device, backend: str) -> Iterator[Finding]:
        if backend == "torch":
            layout = layout._replace(
                length=min(layout.length, _CPU_LENGTH), batch=min(layout.batch, _CPU_BATCH)
            )
        inputs, options = self._inputs(layout, device), self._options(layout, device)
        results, upstream = accuracy.differentiate(
            lambda leaves: accuracy.call(self.op, leaves, backend=backend, **options), inputs
        )
        # The kernels share no code with the torch backend, which a GPU runs far faster than the recurrence.
        judge = "reference" if backend == "torch" else "torch"
        exact = accuracy.exact_results(self.op, inputs, upstream, judge=judge, **options)
        # tf32 rounds its operands as 16-bit formats do.
        dtype = torch.bfloat16 if self.precision == "tf32" else DTYPES[self.precision]
        for name, error in accuracy.errors(results, exact, upstream).items():
            budget = accuracy.budget(self.op, name, layout.family, dtype, halve_beta=layout.halve_beta)
            yield Finding(layout.name, name, error, budget)

    def _inputs(self, layout: Layout, device: torch.device) -> accuracy.Tensors:
        like: dict[str, Any] = {"dtype": DTYPES[self.precision], "device": device}
        if self.op in accuracy.LAYER_OPS:
            shape = layout.batch, layout.length, 5, self.key_size
            gated = self.extra and self.op != "short_convolution"
            # PaTH's convolution has three taps, the delta layers' four.
            return accuracy.make_layer_op_inputs(
                self.op, shape, width=3 if self.extra else 4, gated=gated, **like
            )
        inputs = accuracy.make_inputs(
            self.op,
            layout.family,
            batch=layout.batch,
            length=layout.length,
            heads=HEADS,
            groups=layout.groups,
            key_size=self.key_size,
            value_size=self.value_size,
            gated=self.extra,
            mixed_gates=layout.mixed_gates,
            halve_beta=layout.halve_beta,
            **like,
        )
        if layout.states:
            sequences = len(_boundaries(layout.length)) - 1 if layout.packed else layout.batch
            shape = sequences, inputs["v"].shape[2], self.key_size, self.value_size
            generator = torch.Generator(device).manual_seed(1)
            inputs["initial_state"] = torch.randn(shape, generator=generator, device=device)
        return inputs

    def _options(self, layout: Layout, device: torch.device) -> dict[str, Any]:
        if self.op == "rotation":
            theta = torch.logspace(0, -4, self.key_size // 2, dtype=torch.float64, device=device)
            return {
                "positions": 1000 * torch.arange(layout.length, device=device)[None],
                "frequencies": theta,
                "gain": 1.2,
            }
        by_op: dict[str, dict[str, Any]] = {
            "path_attention": {"window": layout.window},
            "attention": {"window": layout.window},
            "short_convolution": {"unit_length": self.extra},
        }
        options = by_op.get(self.op, {})
        if self.op in accuracy.LINEAR_OPS:
            options = {"normalize_qk": layout.normalize_qk, "output_final_state": layout.states}
        if layout.packed:
            options["cu_seqlens"] = torch.tensor(_boundaries(layout.length), dtype=torch.int32, device=device)
        return options


def select(ops: Sequence[str], precisions: Sequence[str], head_sizes: Sequence[int]) -> list[Case]:
    """Every combination that the kernels cover, with K and V each taken from ``head_sizes``."""
    cases = []
    for op, precision in product(ops, precisions):
        if op in accuracy.MIXING_OPS:
            covered = [size for size in head_sizes if size <= HEAD_LIMITS[accuracy.LINEAR_OPS.get(op, op)]]
            pairs = list(product(covered, covered))
        else:
            # With no matrix product in them, tf32 would only repeat fp32.
            sizes = [size for size in head_sizes if size > 1 or op != "rotation"]
            pairs = [] if precision == "tf32" else [(size, size) for size in sizes]
        # Without a gate, kda is delta_rule and gla is mamba2.
        extras = (True,) if op in ("kda", "gla") else (False, True)
        cases += [Case(op, precision, *pair, extra) for pair in pairs for extra in extras]
    return list(dict.fromkeys(cases))


def _boundaries(length: int) -> list[int]:
    """Documents of 1, 0 and 69 tokens, two longer ones, and padding."""
    return [0, 1, 1, 70, length // 2, length - 9]


@contextlib.contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before
