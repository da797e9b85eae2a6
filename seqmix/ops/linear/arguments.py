"""Linear attention's tensors and options, which every backend takes. `linear_attention` describes them."""

from typing import NamedTuple

from torch import Tensor

from seqmix.ops import checks
from seqmix.ops.backends import working_dtype
from seqmix.ops.varlen import Varlen


class LinearInputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    beta: Tensor | None = None  # the delta rule's: it stands for ``erase = beta k`` and values of ``beta v``
    g: Tensor | None = None
    erase: Tensor | None = None
    initial_state: Tensor | None = None
    cu_seqlens: Tensor | None = None


class LinearOptions(NamedTuple):
    scale: float
    normalize_qk: bool
    output_final_state: bool
    allow_tf32: bool = True  # whether float32 kernels follow torch's matmul precision


def sequence_count(inputs: LinearInputs) -> int:
    """One for each row, or for each document of a packed row."""
    return inputs.v.shape[0] if inputs.cu_seqlens is None else inputs.cu_seqlens.shape[0] - 1


def op_name(inputs: LinearInputs) -> str:
    """The public function that was called."""
    return "linear_attention" if inputs.beta is None else "delta_rule"


def gates_channels(inputs: LinearInputs) -> bool:
    """Whether each key channel has a gate of its own."""
    return inputs.g is not None and inputs.g.ndim == 4


def required_beta(beta: Tensor) -> Tensor:
    """Without it the delta rule would pass for linear attention."""
    if beta is None:
        raise TypeError("beta must be a tensor, got NoneType")
    return beta


def checked(
    shapes: checks.Shapes,
    inputs: LinearInputs,
    *,
    scale: float | None = None,
    normalize_qk: bool = False,
    output_final_state: bool = False,
    cu_seqlens: Tensor | Varlen | None = None,
) -> tuple[LinearInputs, LinearOptions]:
    """Check a call, and fill in the defaults."""
    q, k, v, g = inputs.q, inputs.k, inputs.v, inputs.g
    shapes.check("q", q, "B T H K")
    shapes.check("k", k, "B T H K")
    shapes.check("v", v, "B T HV V")
    if inputs.beta is not None:
        shapes.check("beta", inputs.beta, "B T HV")
    if g is not None:
        shapes.check("g", g, "B T HV K" if isinstance(g, Tensor) and g.ndim > 3 else "B T HV")
    if inputs.erase is not None:
        shapes.check("erase", inputs.erase, "B T HV K")
    checks.check_qkv(q, k, v)
    checks.check_grouping("v", shapes["HV"], shapes["H"])
    checks.check_flag("normalize_qk", normalize_qk)
    checks.check_flag("output_final_state", output_final_state)
    options = LinearOptions(checks.checked_scale(scale, shapes["K"]), normalize_qk, output_final_state)
    inputs = inputs._replace(cu_seqlens=checks.checked_boundaries(cu_seqlens, shapes))
    if inputs.initial_state is not None:
        shapes["sequences"] = sequence_count(inputs)
        shapes.check("initial_state", inputs.initial_state, "sequences HV K V")
        inputs = inputs._replace(initial_state=inputs.initial_state.to(working_dtype(q.dtype)))
    return inputs, options
