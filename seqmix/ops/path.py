"""PaTH attention: softmax attention with data-dependent reflections in place of position encoding.

logit[i, j] = scale * k_j' H_{j+1} ... H_i q_i + (g_{j+1} + ... + g_i),    H_t = I - beta_t w_t w_t'
"""

from collections.abc import Callable

from torch import Tensor

from seqmix.ops import checks, fused, portable, reference
from seqmix.ops.backends import resolve_backend

_IMPLEMENTATIONS: dict[str, Callable[..., Tensor]] = {
    "reference": reference.path_attention,
    "torch": portable.path_attention,
    "triton": fused.path_attention,
}


def path_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    w: Tensor,
    beta: Tensor,
    *,
    g: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    cu_seqlens: Tensor | None = None,
    prune: bool | None = None,
    backend: str = "auto",
) -> Tensor:
    """Causal PaTH attention, or PaTH-FoX when ``g`` is given.

    With ``H_t = I - beta_t w_t w_t'``, query ``i`` takes a softmax over the keys ``j <= i`` of::

        scale * k_j' H_{j+1} ... H_i q_i  +  (g_{j+1} + ... + g_i)

    ``q``, ``k`` and ``v`` share a dtype. ``w``, ``beta`` and ``g`` may have any floating dtype, and are best
    kept in float32. Every floating input gets a gradient.

    Args:
        q: Queries, ``[B, T, HQ, K]``. ``H`` must divide ``HQ``; key heads repeat as in ``repeat_interleave``.
        k: Keys, ``[B, T, H, K]``.
        v: Values, ``[B, T, H, V]``.
        w: Directions of the reflections, ``[B, T, H, K]``, usually of unit length.
        beta: Strengths of the reflections, ``[B, T, H]``, with ``0 <= beta |w|^2 <= 2`` (not checked).
        g: Log decays, ``[B, T, HQ]``, at most 0 (not checked). ``-inf`` forgets all earlier tokens.
        scale: Factor on the dot products, but not on the gate. ``K ** -0.5`` by default.
        window: A token sees itself and the ``window - 1`` before it. Unlimited by default.
        cu_seqlens: Boundaries of documents packed into one row (``B = 1``), int32 or int64,
            ``[sequences + 1]``, sorted and starting at 0. Documents may be empty. Tokens after the last
            boundary are padding: whatever they hold, their output and gradients are 0.
        prune: Let the kernels skip keys that the gate has provably emptied, which together hold under
            ``e^-10`` of a query's weight. On by default for 16-bit input only.
        backend: ``"triton"`` (head sizes up to 128, no float64), ``"torch"``, ``"reference"``, or ``"auto"``
            for the fastest that applies.

    Returns:
        The output, ``[B, T, HQ, V]``, in the dtype of ``v``.
    """
    shapes = checks.Shapes()
    scale, window = checks.checked_softmax(shapes, q, k, v, g, scale, window)
    shapes.check("w", w, "B T H K")
    shapes.check("beta", beta, "B T H")
    cu_seqlens, prune = checks.checked_boundaries(cu_seqlens, shapes), checks.checked_prune(prune, q)

    backend = resolve_backend(backend, "path_attention", q.device, q.dtype, max(shapes["K"], shapes["V"]))
    return _IMPLEMENTATIONS[backend](q, k, v, w, beta, g, scale, window, cu_seqlens, prune)
