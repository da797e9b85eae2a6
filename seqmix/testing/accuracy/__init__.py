"""How the ops' accuracy is judged: hard inputs, one error measure, and a budget for each result.

    error = |x - exact| / |exact|    (Frobenius)

where ``exact`` is the float64 recurrence on the same rounded inputs. Results are named ``out``, ``state``,
and ``dq``, ``dbeta``, ``dinitial_state`` and so on for the gradients::

    inputs = make_inputs("path_attention", "vocab", length=2048, dtype=torch.bfloat16, device="cuda")
    assert not over_budget(measure("path_attention", inputs), "path_attention", "vocab", torch.bfloat16)
"""

from seqmix.testing.accuracy.budgets import FINITE, budget, over_budget
from seqmix.testing.accuracy.calls import (
    LAYER_OPS,
    LINEAR_OPS,
    MIXING_OPS,
    OPS,
    Tensors,
    call,
    differentiate,
    exact_results,
)
from seqmix.testing.accuracy.distance import errors, measure, relative_error
from seqmix.testing.accuracy.inputs import CHANNEL_GATED, FAMILIES, make_inputs, make_layer_op_inputs

__all__ = [
    "CHANNEL_GATED",
    "FAMILIES",
    "FINITE",
    "LAYER_OPS",
    "LINEAR_OPS",
    "MIXING_OPS",
    "OPS",
    "Tensors",
    "budget",
    "call",
    "differentiate",
    "errors",
    "exact_results",
    "make_inputs",
    "make_layer_op_inputs",
    "measure",
    "over_budget",
    "relative_error",
]
