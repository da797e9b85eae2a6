"""Linear attention: a matrix-valued state that decays, forgets along one vector and writes under another.

S <- D S + k (v - (D S)' erase)',    o = scale * S' q,    D = diag(exp(g))
"""

from torch import Tensor

from seqmix.ops.backends import check_backend
from seqmix.ops.checks import Shapes
from seqmix.ops.linear import op, reference
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, checked
from seqmix.ops.varlen import Varlen

_BACKENDS = {"reference": reference.linear_attention, "torch": op.torch_linear_attention}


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
    check_backend(backend)
    if backend == "triton":
        raise ValueError("backend='triton' runs only the delta rule with one gate for a head. Use 'torch'.")
    return _BACKENDS["torch" if backend == "auto" else backend](inputs, options)
