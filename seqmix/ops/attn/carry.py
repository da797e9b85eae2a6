"""Carrying vectors through a run of PaTH's reflections, in float32 at least.

The delta rule with keys ``w``, no values and the identity for its state does exactly that:

    S_t = H_t ... H_first        o_t = S_t' x_t = H_first ... H_t x_t

Run forwards it carries queries back to the start of the run. Run backwards it carries keys to the end.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.attn.kv_cache import Crossing
from seqmix.ops.linear.api import dispatch
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions


def carry_back(q: Tensor, w: Tensor, beta: Tensor, scale: float, backend: str) -> Tensor:
    """``scale H_first ... H_i q_i`` for each token."""
    group = q.shape[2] // w.shape[2]
    if group > 1:
        w, beta = w.repeat_interleave(group, dim=2), beta.repeat_interleave(group, dim=2)
    return _reflect(q, w, beta, scale, backend)[0]


def carry_forward(
    k: Tensor, w: Tensor, beta: Tensor, g: Tensor | None, backend: str
) -> tuple[Tensor, Tensor | None, Crossing]:
    """``H_last ... H_{j+1} k_j`` and ``g_{j+1} + ... + g_last`` for each token, and the same for the run."""
    # A key meets the reflections after its own, so they lag it by one token.
    lagged = _reverse(w, 1, 0), _reverse(beta, 1, 0)
    keys, product = _reflect(_reverse(k, 0, 1), *lagged, 1.0, backend)
    if g is None:
        return keys[:, :-1].flip(1), None, Crossing(product, None)
    gates = _reverse(g, 1, 0).cumsum(1)
    return keys[:, :-1].flip(1), gates[:, :-1].flip(1), Crossing(product, gates[:, -1])


def _reverse(x: Tensor, zeros_before: int, zeros_after: int) -> Tensor:
    return F.pad(x.flip(1), (0, 0) * (x.ndim - 2) + (zeros_before, zeros_after))


def _reflect(x: Tensor, w: Tensor, beta: Tensor, scale: float, backend: str) -> tuple[Tensor, Tensor]:
    """Errors made here stay in the cache and add up from call to call, so no product may be in TF32."""
    (batch, _, heads, size), dtype = w.shape, w.dtype
    if backend != "triton" and w.is_cuda and torch.backends.cuda.matmul.fp32_precision == "tf32":
        w = w.double()
    identity = torch.eye(size, dtype=w.dtype, device=w.device).expand(batch, heads, size, size)
    inputs = LinearInputs(x.to(w.dtype), w, torch.zeros_like(w), beta, initial_state=identity)
    options = LinearOptions(scale, normalize_qk=False, output_final_state=True, allow_tf32=False)
    carried, product = dispatch(inputs, options, backend)
    return carried.to(dtype), product.to(dtype)
