"""The largest error that each result may have."""

import sys
from collections.abc import Mapping

import torch

from seqmix.testing.accuracy.calls import LAYER_OPS, LINEAR_OPS
from seqmix.testing.accuracy.distance import GATE_FLOOR

# The budget of a result that need only be finite.
FINITE = sys.float_info.max


def budget(op: str, name: str, family: str, dtype: torch.dtype, *, halve_beta: bool = False) -> float:
    """The largest error allowed in result ``name``, for q, k and v of ``dtype``.

    The 16-bit budgets are set for bfloat16 at 2048 tokens and head sizes 64 and 128. The float32 ones need
    torch's matmul precision at ``"highest"``.
    """
    if dtype == torch.float64:
        usual, on_repeat = 1e-9, 1e-9
    elif dtype == torch.float32:
        usual, on_repeat = 1e-4, 2e-3
    elif op in LAYER_OPS:
        usual = on_repeat = torch.finfo(dtype).eps
    elif op in LINEAR_OPS:
        usual, on_repeat = (1e-2, 3e-2) if halve_beta else (4e-2, FINITE)
        if name not in ("out", "state"):
            usual, on_repeat = 3 * usual, min(3 * on_repeat, FINITE)
        if name == "dg" and halve_beta:
            # One key with beta = 1 erases all that a gate acts on, so the exact gradient is nearly 0 under
            # any decay. bfloat16 cannot resolve the floor there; the error is held against the usual size.
            on_repeat /= GATE_FLOOR
    elif name in ("out", "lse"):
        usual, on_repeat = 5e-3, 1e-2
    elif name in ("dq", "dk", "dv"):
        usual, on_repeat = 1.2e-2, 3e-2
    elif name in ("dg", "dsinks"):
        usual, on_repeat = 5e-2, 5e-2
    else:
        usual, on_repeat = 5e-2, FINITE
    return on_repeat if family == "repeat" and op != "attention" else usual


def over_budget(
    measured: Mapping[str, float], op: str, family: str, dtype: torch.dtype, *, halve_beta: bool = False
) -> dict[str, tuple[float, float]]:
    """``(error, budget)`` for each result that misses its budget; empty if all is well."""
    allowed = {name: budget(op, name, family, dtype, halve_beta=halve_beta) for name in measured}
    return {name: (error, allowed[name]) for name, error in measured.items() if not error <= allowed[name]}
