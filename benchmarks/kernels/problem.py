"""The tensors of a row, and the calls on them that get timed."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.rows import Row
from benchmarks.kernels.sides import Side
from seqmix.testing import accuracy
from seqmix.testing.accuracy import Tensors

DTYPE = torch.bfloat16

# Pure reflections never shrink a key, so a fault between distant tokens shows in PaTH's output.
FAMILY = {"path_attention": "reflect", **dict.fromkeys(accuracy.LINEAR_OPS, "random")}
GATE_RATES = {"mixed": (1e-4, 1.0), "steep": (0.1, 0.1)}


@dataclass(frozen=True)
class Problem:
    row: Row
    inputs: Tensors
    cu_seqlens: Tensor | None
    out_grad: Tensor

    @classmethod
    def draw(cls, row: Row, device: torch.device) -> "Problem":
        inputs = accuracy.make_inputs(
            row.op,
            FAMILY[row.op],
            batch=row.batch,
            length=row.length,
            heads=row.key_heads,
            groups=row.heads // row.key_heads,
            key_size=row.head_dim,
            gated=row.gate is not None,
            rates=GATE_RATES[row.gate or "mixed"],
            halve_beta=row.op in accuracy.LINEAR_OPS,
            dtype=DTYPE,
            device=device,
        )
        if row.op in accuracy.LINEAR_OPS:
            inputs["q"] = F.normalize(inputs["q"].float(), dim=-1).to(DTYPE)
        if row.op in ("delta_rule", "kda"):
            # A side that takes beta in 16 bits must get the same numbers.
            inputs["beta"] = inputs["beta"].to(DTYPE).float()
        cu_seqlens = None
        if row.documents:
            cu_seqlens = torch.tensor([0, *accumulate(row.documents)], dtype=torch.int32, device=device)
        generator = torch.Generator(device).manual_seed(1)
        shape = (row.batch, row.length, row.heads, row.head_dim)
        if row.op == "gated_deltanet2":  # The peer takes the layer's two gates, so their products are timed.
            del inputs["erase"]
            inputs |= {
                name: torch.rand(shape, generator=generator, dtype=DTYPE, device=device) for name in "bw"
            }
        return cls(
            row, inputs, cu_seqlens, torch.randn(shape, generator=generator, dtype=DTYPE, device=device)
        )

    def passes(self, side: Side) -> dict[str, Callable[[], object]]:
        """The forward pass as inference runs it, and the forward and backward as training does."""
        inputs = side.convert(self.row, self.inputs)
        leaves = {name: x.detach().requires_grad_() for name, x in inputs.items()}

        def forward() -> Tensor:
            with torch.no_grad():
                return side.forward(self.row, inputs, self.cu_seqlens)

        def forward_backward() -> tuple[Tensor, ...]:
            out = side.forward(self.row, leaves, self.cu_seqlens)
            return torch.autograd.grad(out, list(leaves.values()), self.out_grad)

        return {"forward": forward, "forward_backward": forward_backward}
