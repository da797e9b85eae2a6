"""The delta rule's tensors and options, which every backend takes. `delta_rule` describes them."""

from typing import NamedTuple

from torch import Tensor

from seqmix.ops import checks
from seqmix.ops.backends import working_dtype
from seqmix.ops.varlen import Varlen


class DeltaInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor
    g: Tensor | None = None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None


class DeltaOptions(NamedTuple):
    scale: float
    normalize_qk: bool
    output_final_state: bool
    allow_tf32: bool = True  # whether float32 kernels follow torch's matmul precision


def sequence_count(inputs: DeltaInputs) -> int:
    """One for each row, or for each document of a packed row."""
    return inputs.v.shape[0] if inputs.cu_seqlens is None else inputs.cu_seqlens.shape[0] - 1


def checked(
    shapes: checks.Shapes,
    inputs: DeltaInputs,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    output_final_state: bool = False,
    cu_seqlens: Tensor | Varlen | None = None,
) -> tuple[DeltaInputs, DeltaOptions]:
    """Check a call, and fill in the defaults."""
    q, k, v = inputs.q, inputs.k, inputs.v
    shapes.check("q", q, "B T H K")
    shapes.check("k", k, "B T H K")
    shapes.check("v", v, "B T HV V")
    shapes.check("beta", inputs.beta, "B T HV")
    if inputs.g is not None:
        shapes.check("g", inputs.g, "B T HV")
    checks.check_qkv(q, k, v)
    checks.check_grouping("v", shapes["HV"], shapes["H"])
    checks.check_flag("normalize_qk", normalize_qk)
    checks.check_flag("output_final_state", output_final_state)
    options = DeltaOptions(checks.checked_scale(scale, shapes["K"]), normalize_qk, output_final_state)
    inputs = inputs._replace(cu_seqlens=checks.checked_boundaries(cu_seqlens, shapes))
    if inputs.initial_state is not None:
        shapes["sequences"] = sequence_count(inputs)
        shapes.check("initial_state", inputs.initial_state, "sequences HV K V")
        inputs = inputs._replace(initial_state=inputs.initial_state.to(working_dtype(q.dtype)))
    return inputs, options
