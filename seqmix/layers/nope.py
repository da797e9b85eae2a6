"""Attention with no position encoding.

logit[i, j] = scale * k_j' q_i
"""

from seqmix.layers.registry import register
from seqmix.layers.softmax import SoftmaxMixer


@register("nope")
class NoPEAttention(SoftmaxMixer):
    """Softmax attention that learns positions from the causal mask alone.

    Args:
        num_kv_heads: Heads of k and v. It divides `num_heads`, which is the default.
        window: A token sees itself and the `window - 1` before it. None sees everything.
        qk_norm: RMS-normalise each head of q and k.
        norm_eps: Epsilon of the RMS norms.
        options: `head_dim` and `backend`, as for `SequenceMixer`.
    """
