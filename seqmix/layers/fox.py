"""The Forgetting Transformer's attention (arXiv 2503.02130).

logit[i, j] = scale * k_j' q_i + (g_{j+1} + ... + g_i)
"""

from typing import Any

from torch import Tensor, nn

from seqmix.layers.context import MixContext
from seqmix.layers.precision import narrow
from seqmix.layers.registry import register
from seqmix.layers.softmax import ForgetProjection, SoftmaxMixer, log_forget
from seqmix.ops.checks import check_flag


@register("fox")
class FoXAttention(SoftmaxMixer):
    """Softmax attention with a forget gate per query head, `g = logsigmoid(f_proj(x))`.

    Args:
        output_gate: Multiply the attention's output by `sigmoid(g_proj(x))`.
        options: Those of `NoPEAttention`.
    """

    def __init__(
        self, hidden_size: int, num_heads: int, *, output_gate: bool = False, **options: Any
    ) -> None:
        super().__init__(hidden_size, num_heads, **options)
        check_flag("output_gate", output_gate)
        factory, size = self._factory(), self.o_proj.in_features
        self.f_proj = ForgetProjection(hidden_size, num_heads, **factory)
        self.g_proj = nn.Linear(hidden_size, size, bias=False, **factory) if output_gate else None

    def project_in(self, x: Tensor, context: MixContext) -> dict[str, Tensor]:
        x = narrow(x)
        return super().project_in(x, context) | {"g": log_forget(self.f_proj(x))}

    def project_out(self, mixed: Tensor, x: Tensor, context: MixContext) -> Tensor:
        if self.g_proj is not None:
            mixed = mixed * self.g_proj(x).sigmoid().view_as(mixed)
        return super().project_out(mixed, x, context)
