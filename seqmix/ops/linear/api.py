"""Linear attention and the delta rule: a matrix-valued state that decays, forgets and is written to.

S <- D S + k (v - (D S)' erase)',    o = scale * S' q,    D = diag(exp(g))

The delta rule is the case of ``erase = beta k`` and values of ``beta v``.
"""

from torch import Tensor

from seqmix.ops.backends import resolve_backend_for
from seqmix.ops.checks import Shapes
from seqmix.ops.linear import op, reference
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, checked, op_name, required_beta
from seqmix.ops.varlen import Varlen

_BACKENDS = {
    "reference": reference.linear_attention,
    "torch": op.torch_linear_attention,
    "triton": op.linear_attention,
}


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    beta: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | Varlen | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """The delta rule of DeltaNet; with ``g``, of Gated DeltaNet or KDA.

    Each value head keeps a ``[K, V]`` state::

        S_t = (I - beta_t k_t k_t') diag(exp(g_t)) S_{t-1} + beta_t k_t v_t'
        o_t = scale * S_t' q_t

    ``q``, ``k`` and ``v`` share a dtype. ``beta`` and ``g`` may have any floating dtype, and are best kept in
    float32. Every floating input gets a gradient.

    Args:
        q: Queries, ``[B, T, H, K]``.
        k: Keys, ``[B, T, H, K]``, usually of unit length.
        v: Values, ``[B, T, HV, V]``. ``H`` must divide ``HV``; key heads repeat as in ``repeat_interleave``.
        beta: Write strengths, ``[B, T, HV]``, with ``0 <= beta |k|^2 <= 2`` (not checked).
        g: Log decays, ``[B, T, HV]`` or, one for each key channel, ``[B, T, HV, K]``. They are at most 0
            (not checked). ``-inf`` clears the state, or that channel of it.
        scale: Factor on the output. ``K ** -0.5`` by default.
        initial_state: ``[sequences, HV, K, V]``, zeros by default. There is one sequence for each row, or
            for each document of a packed row. States are float32, or float64 for float64 input; one of
            another floating dtype is converted.
        output_final_state: Whether to return the state after each sequence's last token.
        normalize_qk: First replace each query and key ``x`` by ``x * rsqrt(sum x^2 + 1e-6)``.
        cu_seqlens: Boundaries of documents packed into one row (``B = 1``), int32 or int64,
            ``[sequences + 1]``, sorted and starting at 0. An empty document passes its state through. Tokens
            after the last boundary are padding: whatever they hold, their output and gradients are 0.
        backend: ``"triton"`` (head sizes up to 256, no float64), ``"torch"``, ``"reference"``, or ``"auto"``
            for the fastest that applies.

    Returns:
        The output, ``[B, T, HV, V]`` in the dtype of ``v``, and the final state, which is None unless
        ``output_final_state`` is set.
    """
    inputs, options = checked(
        Shapes(),
        LinearInputs(q, k, v, required_beta(beta), g, initial_state=initial_state),
        scale=scale,
        normalize_qk=normalize_qk,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )
    out, state = dispatch(inputs, options, backend)
    return out, state if output_final_state else None


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    g: Tensor | None = None,
    erase: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    normalize_qk: bool = False,
    cu_seqlens: Tensor | Varlen | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor | None]:
    """Linear attention with a decay and an erase term, as in GLA, Mamba2 and Gated DeltaNet 2.

    Each value head keeps a ``[K, V]`` state. With ``D = diag(exp(g_t))`` over the key channels::

        S_t = D S_{t-1} + k_t (v_t - (D S_{t-1})' erase_t)'
        o_t = scale * S_t' q_t

    `delta_rule` is the case of ``erase = beta k`` and values of ``beta v``. ``q``, ``k`` and ``v`` share a
    dtype. ``g`` and ``erase`` may have any floating dtype, and ``g`` is best kept in float32. Every floating
    input gets a gradient.

    Args:
        q: Queries, ``[B, T, H, K]``.
        k: Keys, ``[B, T, H, K]``.
        v: Values, ``[B, T, HV, V]``. ``H`` must divide ``HV``; key heads repeat as in ``repeat_interleave``.
        g: Log decays, ``[B, T, HV]`` or ``[B, T, HV, K]``, at most 0 (not checked). ``-inf`` clears the
            state, or one key channel of it.
        erase: ``[B, T, HV, K]``. What the state holds along it is taken from the value. The steps
            ``I - k erase'`` must not make the state grow (not checked).
        scale: Factor on the output. ``K ** -0.5`` by default.
        initial_state: As for `delta_rule`.
        output_final_state: Whether to return the state after each sequence's last token.
        normalize_qk: First replace each query and key ``x`` by ``x * rsqrt(sum x^2 + 1e-6)``. ``erase``
            stays as it is.
        cu_seqlens: As for `delta_rule`.
        backend: As for `delta_rule`.

    Returns:
        The output, ``[B, T, HV, V]`` in the dtype of ``v``, and the final state, which is None unless
        ``output_final_state`` is set.
    """
    inputs, options = checked(
        Shapes(),
        LinearInputs(q, k, v, g=g, erase=erase, initial_state=initial_state),
        scale=scale,
        normalize_qk=normalize_qk,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
    )
    out, state = dispatch(inputs, options, backend)
    return out, state if output_final_state else None


def dispatch(inputs: LinearInputs, options: LinearOptions, backend: str) -> tuple[Tensor, Tensor]:
    """The output and the final state, from checked arguments. A state not asked for may be empty."""
    return _BACKENDS[resolve_backend_for(backend, op_name(inputs), inputs.k, inputs.v)](inputs, options)
