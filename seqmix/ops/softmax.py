"""Plain softmax attention, with an optional forget gate.

logit[i, j] = scale * k_j' q_i + (g_{j+1} + ... + g_i)
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops import checks, fused, portable, reference
from seqmix.ops.backends import no_autocast, resolve_backend

_IMPLEMENTATIONS: dict[str, Callable[..., Tensor]] = {
    "reference": reference.attention,
    "torch": portable.attention,
    "triton": fused.attention,
}


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    cu_seqlens: Tensor | None = None,
    prune: bool | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal softmax attention, or FoX when ``g`` is given: `path_attention` without the reflections.

    The arguments and the result are those of `path_attention`, but the kernels cover head sizes up to 256.

    With no gate, window or packing, ``backend="auto"`` calls torch's ``scaled_dot_product_attention`` if that
    has a fused kernel for the input. Its backward may not repeat bit for bit, so it is left out under
    ``torch.use_deterministic_algorithms(True)``.
    """
    shapes = checks.Shapes()
    scale, window = checks.checked_softmax(shapes, q, k, v, g, scale, window)
    cu_seqlens, prune = checks.checked_boundaries(cu_seqlens, shapes), checks.checked_prune(prune, q)

    is_dense = g is None and cu_seqlens is None and (window is None or window >= shapes["T"])
    if backend == "auto" and is_dense and scale > 0 and _sdpa_is_fused(q, k, v):
        return _by_sdpa(q, k, v, scale)
    backend = resolve_backend(backend, "attention", q.device, q.dtype, max(shapes["K"], shapes["V"]))
    return _IMPLEMENTATIONS[backend](q, k, v, g, scale, window, cu_seqlens, prune)


def _by_sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Flash attention takes values as wide as the keys, so wider ones go through it in halves."""
    sdpa = partial(F.scaled_dot_product_attention, is_causal=True, scale=scale)
    if q.shape[2] != k.shape[2]:  # A branch, since SDPA refuses the compiler's symbolic truth values.
        sdpa = partial(sdpa, enable_gqa=True)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    parts = [v] if v.shape[-1] == k.shape[-1] else v.chunk(2, -1)
    with no_autocast(q.device):
        outs = [sdpa(q, k, part).transpose(1, 2) for part in parts]
    return outs[0].contiguous() if len(outs) == 1 else torch.cat(outs, -1).contiguous()


def _sdpa_is_fused(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether flash attention applies. Elsewhere SDPA may build the whole matrix of logits."""
    size = q.shape[-1]
    # Up to 128 channels the kernels take wide values without spilling, and need only one pass.
    widths = (size, 2 * size) if size > 64 else (size,)
    if torch.are_deterministic_algorithms_enabled() or q.numel() == 0 or v.shape[-1] not in widths:
        return False
    if any(x.stride(-1) != 1 for x in (q, k, v)):
        return False
    if not q.is_cuda:
        return q.is_cpu
    is_aligned = size % 8 == 0 and all(
        x.is_contiguous() and (torch.compiler.is_compiling() or x.storage_offset() % 8 == 0)
        for x in (q, k, v)
    )
    fits = size <= 256 and max(len(q), q.shape[2]) < 2**16
    return (
        q.dtype.itemsize == 2
        and is_aligned
        and fits
        and torch.cuda.get_device_properties(q.device).major >= 8
    )
