"""PaTH attention: softmax attention with data-dependent reflections in place of position encoding.

logit[i, j] = scale * k_j' H_{j+1} ... H_i q_i + (g_{j+1} + ... + g_i),    H_t = I - beta_t w_t w_t'
"""

from typing import Any

from torch import Tensor

from seqmix.ops.attn import op, reference, sdpa
from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions, checked
from seqmix.ops.backends import resolve_backend_for
from seqmix.ops.checks import Shapes
from seqmix.ops.varlen import Varlen

_BACKENDS: dict[str, Any] = {
    "reference": reference.attention,
    "torch": op.torch_attention,
    "triton": op.attention,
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
    cu_seqlens: Tensor | Varlen | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    prune: bool | None = None,
    recompute: bool | None = None,
    backend: str = "auto",
) -> Any:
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
        sinks: One more logit for each head, ``[HQ]``, which takes weight and has no value.
        softcap: ``c`` turns each scaled product ``z`` into ``c * tanh(z / c)``, before the gate is added.
        return_lse: Also return the natural log of each softmax's denominator, any sink included.
        prune: Let the kernels skip keys that the gate has provably emptied, which together hold under
            ``e^-10`` of a query's weight. On by default for 16-bit input only.
        recompute: Whether the kernels' backward carries the queries and keys again, to save the memory of
            keeping them. The results are the same. By default it does on rows of over 16,384 tokens.
        backend: ``"triton"`` (head sizes up to 256, no float64), ``"torch"``, ``"reference"``, or ``"auto"``
            for the fastest that applies.

    Returns:
        The output, ``[B, T, HQ, V]``, in the dtype of ``v``. With ``return_lse``, that and the lse,
        ``[B, T, HQ]`` in float32 at least, which is differentiable and is 0 for padding.
    """
    inputs = AttentionInputs(q, k, v, w, beta, g)
    inputs, options = checked(
        "path_attention",
        Shapes(),
        inputs,
        sinks=sinks,
        softcap=softcap,
        return_lse=return_lse,
        recompute=recompute,
        scale=scale,
        window=window,
        cu_seqlens=cu_seqlens,
        prune=prune,
    )
    return results(*dispatch("path_attention", inputs, options, backend), options)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    cu_seqlens: Tensor | Varlen | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    prune: bool | None = None,
    backend: str = "auto",
) -> Any:
    """Causal softmax attention, or FoX when ``g`` is given: `path_attention` without the reflections.

    The arguments and the result are those of `path_attention`.

    With no option but ``scale`` and ``sinks``, ``backend="auto"`` calls the fused kernels of torch's
    ``scaled_dot_product_attention`` if they apply. Their backward may not repeat bit for bit, so they are
    left out under ``torch.use_deterministic_algorithms(True)``.
    """
    inputs = AttentionInputs(q, k, v, g=g)
    inputs, options = checked(
        "attention",
        Shapes(),
        inputs,
        sinks=sinks,
        softcap=softcap,
        return_lse=return_lse,
        scale=scale,
        window=window,
        cu_seqlens=cu_seqlens,
        prune=prune,
    )
    return results(*dispatch("attention", inputs, options, backend), options)


def dispatch(
    name: str, inputs: AttentionInputs, options: AttentionOptions, backend: str
) -> tuple[Tensor, Tensor | None]:
    """Run the op ``name`` on checked arguments: its output, and its lse if that is asked for."""
    if backend == "auto" and inputs.w is None and sdpa.applies(inputs, options):
        return sdpa.attention(inputs, options), None
    return _BACKENDS[resolve_backend_for(backend, name, inputs.k, inputs.v)](inputs, options)


def results(out: Tensor, lse: Tensor | None, options: AttentionOptions) -> Any:
    return (out, lse) if options.return_lse else out
