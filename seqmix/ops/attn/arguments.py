"""Attention's tensors and options, which every backend takes. `path_attention` describes them."""

from typing import NamedTuple

from torch import Tensor

from seqmix.ops import checks
from seqmix.ops.tracing import is_static
from seqmix.ops.varlen import Varlen

# Longer rows gain less by keeping PaTH's tree for the backward, and pay more memory for it.
_LONGEST_KEPT = 16384


class AttentionInputs(NamedTuple):
    """Plain attention has no ``w`` and no ``beta``."""

    q: Tensor
    k: Tensor
    v: Tensor
    w: Tensor | None = None
    beta: Tensor | None = None
    g: Tensor | None = None
    cu_seqlens: Tensor | None = None
    sinks: Tensor | None = None


class AttentionOptions(NamedTuple):
    scale: float
    window: int | None
    prune: bool
    recompute: bool = True
    softcap: float | None = None
    return_lse: bool = False


def checked(
    op: str,
    shapes: checks.Shapes,
    inputs: AttentionInputs,
    *,
    scale: float | None = None,
    window: int | None = None,
    cu_seqlens: Tensor | Varlen | None = None,
    prune: bool | None = None,
    recompute: bool | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
) -> tuple[AttentionInputs, AttentionOptions]:
    """Check a call of ``op``, and fill in the defaults."""
    q, k, v = inputs.q, inputs.k, inputs.v
    shapes.check("q", q, "B T HQ K")
    shapes.check("k", k, "B T H K")
    shapes.check("v", v, "B T H V")
    if op == "path_attention":
        shapes.check("w", inputs.w, "B T H K")
        shapes.check("beta", inputs.beta, "B T H")
    if inputs.g is not None:
        shapes.check("g", inputs.g, "B T HQ")
    if sinks is not None:
        shapes.check("sinks", sinks, "HQ")
    checks.check_qkv(q, k, v)
    checks.check_grouping("q", shapes["HQ"], shapes["H"])
    # By default only 16-bit input is pruned, whose rounding hides what pruning drops.
    prune = q.dtype.itemsize == 2 if prune is None else prune
    checks.check_flag("prune", prune)
    if recompute is None:
        recompute = op == "attention" or not is_static(shapes["T"]) or shapes["T"] > _LONGEST_KEPT
    checks.check_flag("recompute", recompute)
    scale, window = checks.checked_scale(scale, shapes["K"]), checks.checked_window(window)
    checks.check_flag("return_lse", return_lse)
    options = AttentionOptions(scale, window, prune, recompute, checks.checked_softcap(softcap), return_lse)
    return inputs._replace(cu_seqlens=checks.checked_boundaries(cu_seqlens, shapes), sinks=sinks), options
