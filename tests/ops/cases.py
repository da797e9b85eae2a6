"""What the op tests are parametrised over, and the comparison with the float64 recurrence.

A GPU compiles the kernels anew for each op, dtype, pair of head sizes, and presence of a gate and of bounds.
So a ``Case`` fixes exactly those, tests keep to the defaults unless they are about something else, and
``--dist loadgroup`` sends all tests of one Triton case to one worker.
"""

from dataclasses import dataclass
from itertools import product

import pytest
import torch

from seqmix.ops.backends import working_dtype
from seqmix.testing import accuracy

PATH, DELTA, ATTENTION = accuracy.OPS
SOFTMAX, REFLECTING = (PATH, ATTENTION), (PATH, DELTA)
LINEAR = tuple(accuracy.LINEAR_OPS)  # the delta rule, and the forms that test_linear.py is about
BACKENDS = ("reference", "torch", "triton")
BOTH = (False, True)

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The 16-bit dtype of most tests. Triton's interpreter computes bfloat16 wrongly.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16

# Strong decay would hide a leak or a lost key.
WEAK = (0.02, 0.005)


@dataclass(frozen=True)
class Case:
    op: str
    backend: str
    dtype: torch.dtype
    sizes: tuple[int, int]  # K and V
    gated: bool
    bounded: bool  # packed, or windowed

    def __str__(self):
        words = [
            self.op,
            self.backend,
            str(self.dtype).removeprefix("torch."),
            "x".join(map(str, self.sizes)),
        ]
        return "-".join(words + ["gated"] * self.gated + ["bounded"] * self.bounded)

    @property
    def interpreted(self):
        """Whether each 64 tokens of each head take a good part of a second."""
        return self.backend == "triton" and DEVICE.type == "cpu"

    def inputs(self, length, family="subspace", *, states=0, **options):
        """The op's tensors, with ``states`` initial states if it has a state."""
        key_size, value_size = self.sizes
        inputs = accuracy.make_inputs(
            self.op,
            family,
            length=length,
            key_size=key_size,
            value_size=value_size,
            gated=self.gated,
            dtype=self.dtype,
            **{"rates": WEAK, "device": DEVICE, **options},
        )
        if states and self.op in LINEAR:
            shape = (states, inputs["v"].shape[2], key_size, value_size)
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(states))
            inputs["initial_state"] = noise.to(inputs["v"].device, working_dtype(self.dtype))
        return inputs

    def forward(self, inputs, **options):
        return accuracy.call(self.op, inputs, backend=self.backend, **options)

    def run(self, inputs, upstream=None, **options):
        """Results and gradients by name, and the upstream gradients that gave them."""
        return accuracy.differentiate(lambda leaves: self.forward(leaves, **options), inputs, upstream)

    def check(self, inputs, family="subspace", upstream=None, *, halve_beta=False, **options):
        """Assert that every result and gradient is the recurrence's, within budget, and return them."""
        results, upstream = self.run(inputs, upstream, **options)
        assert results["out"].dtype == self.dtype
        exact = accuracy.exact_results(self.op, inputs, upstream, **options)
        self.assert_close(results, exact, upstream, family, halve_beta=halve_beta)
        return results

    def assert_close(self, results, expected, upstream=None, family="subspace", *, halve_beta=False):
        errors = accuracy.errors(results, expected, upstream or {})
        missed = accuracy.over_budget(errors, self.op, family, self.dtype, halve_beta=halve_beta)
        assert not missed, f"(error, budget): {missed}"


def cases(op=None, backend=BACKENDS, dtype=torch.float32, sizes=None, gated=True, bounded=False):
    """Parameters for every combination. Each argument is one value or several; ``sizes`` is a list.

    By default that is every op. But plain attention shares PaTH's reference and most of its kernels, so the
    first is left out, and the slow interpreter runs the second only for a test that names the op.
    """
    left_out = ["reference"] + ["triton"] * (op is None and DEVICE.type == "cpu")
    choices = [
        x if isinstance(x, tuple) else (x,) for x in (op or accuracy.OPS, backend, dtype, gated, bounded)
    ]
    params = []
    for op, backend, dtype, gated, bounded in product(*choices):
        if op == ATTENTION and backend in left_out:
            continue
        for pair in sizes or [(64, 64) if dtype.itemsize == 2 else (32, 64)]:
            case = Case(op, backend, dtype, pair, gated, bounded)
            marks = [pytest.mark.xdist_group(str(case))] if backend == "triton" else []
            params.append(pytest.param(case, id=str(case), marks=marks))
    return params


def interpreted_only_if(is_quick, params):
    """Leave the other interpreted cases to ``-m slow``. A GPU runs them all."""
    slow = pytest.mark.slow
    return [
        param._replace(marks=[*param.marks, slow]) if case.interpreted and not is_quick(case) else param
        for param in params
        for case in param.values
    ]


def each_case(**choices):
    return pytest.mark.parametrize("case", cases(**choices))


def boundaries(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def packing(case, *values):
    """The options that pack a bounded case at these boundaries; none for a dense one."""
    return {"cu_seqlens": boundaries(*values)} if case.bounded else {}


def is_per_token(name):
    return "state" not in name


def tokens(tensors, start, end=None):
    """A stretch of time of each tensor that has a time axis."""
    return {name: x[:, start:end] for name, x in tensors.items() if is_per_token(name)}


def assert_identical(results, expected):
    assert results.keys() == expected.keys()
    assert [name for name, x in results.items() if not torch.equal(x, expected[name])] == []


def assert_zero(tensors):
    assert [name for name, x in tensors.items() if x.count_nonzero() > 0] == []
