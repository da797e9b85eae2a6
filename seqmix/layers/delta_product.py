"""DeltaProduct (arXiv 2502.10297): several delta steps for each token, each with its own k, v and beta.

The steps are interleaved into one longer sequence. The decay precedes the first, and q follows the last.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from seqmix.layers.context import MixContext
from seqmix.layers.delta import DeltaNet
from seqmix.layers.options import positive_int
from seqmix.layers.registry import register
from seqmix.ops.checks import check_flag


@register("delta_product")
class DeltaProduct(DeltaNet):
    """DeltaNet whose state takes a product of Householder steps at each token.

    Args:
        num_steps: Delta steps for each token. The rows of `k_proj`, `v_proj` and `b_proj` go by head, then
            by step.
        forget_gate: Add the decay and the output gate of `GatedDeltaNet`.
        options: Those of `DeltaNet`. State tracking needs `allow_neg_eigval=True`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        num_steps: int = 2,
        forget_gate: bool = False,
        **options: Any,
    ) -> None:
        self.num_steps = positive_int("num_steps", num_steps)
        super().__init__(hidden_size, num_heads, **options)
        check_flag("forget_gate", forget_gate)
        if forget_gate:
            self._add_gates()

    def mix(self, heads: dict[str, Tensor], context: MixContext) -> Tensor:
        steps = self.num_steps
        q, k, v = self._convolved(heads, context)
        k, v, beta = (
            x.unflatten(2, (-1, steps)).transpose(2, 3).flatten(1, 2) for x in (k, v, heads["beta"])
        )
        q = F.pad(q[:, :, None], (0, 0, 0, 0, steps - 1, 0)).flatten(1, 2)
        g = F.pad(heads["g"][:, :, None], (0, 0, 0, steps - 1)).flatten(1, 2) if "g" in heads else None

        def run(context: MixContext) -> Tensor:
            return context.delta_rule(q, k, v, beta=beta, g=g, normalize_qk=True, backend=self.backend)

        return context._stretched(steps, run)[:, steps - 1 :: steps]
