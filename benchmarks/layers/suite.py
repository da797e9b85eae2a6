"""The PaTH and Gated DeltaNet layers beside flash-linear-attention's, holding the same weights."""

import os
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

import seqmix
from benchmarks.harness.results import Record
from benchmarks.kernels.check import verdict
from benchmarks.kernels.problem import DTYPE
from benchmarks.kernels.rows import Row
from benchmarks.kernels.run import Suite
from benchmarks.kernels.sides import Seqmix, Side
from seqmix.layers import SequenceMixer
from seqmix.testing import accuracy
from seqmix.testing.accuracy import Tensors


def limit(name: str) -> float:
    """The largest error accepted in a result of a layer, which rounds to bf16 after each of its steps."""
    # These few numbers are sums over all tokens and may cancel. Their projections' gradients share the terms.
    if name.endswith(("bias", "A_log")):
        return accuracy.FINITE
    return 3e-2 if name == "out" else 1e-1


class LayerRow(Row):
    def attention_flops(self) -> None:
        """No rate is given: much of a layer's time goes to its projections."""


ROWS = (
    LayerRow("path-d128-8x4096", "Whole layers", "path_attention", 8, 4096, 128, 16, 16),
    LayerRow("gdn-d128-8x4096", "Whole layers", "delta_rule", 8, 4096, 128, 16, 16, gate="mixed"),
)


@dataclass(frozen=True)
class LayerProblem:
    """A freshly initialised layer, its input, and its output's gradient."""

    row: Row
    layer: SequenceMixer
    x: Tensor
    out_grad: Tensor

    @classmethod
    def draw(cls, row: Row, device: torch.device) -> "LayerProblem":
        torch.manual_seed(0)
        name, hidden_size = (
            "path" if row.op == "path_attention" else "gated_deltanet",
            row.heads * row.head_dim,
        )
        layer = seqmix.build(name, hidden_size, row.heads, device=device, dtype=DTYPE)
        x, out_grad = (
            torch.randn(row.batch, row.length, hidden_size, device=device, dtype=DTYPE) for _ in range(2)
        )
        return cls(row, layer, x, out_grad)

    def layer_of(self, side: Side) -> nn.Module:
        """The side's own layer, with this problem's weights."""
        if isinstance(side, Seqmix):
            layer = deepcopy(self.layer)
            layer.backend = side.backend
            return layer
        from fla.layers import GatedDeltaNet, PaTHAttention

        # Otherwise it hands the delta rule to FlashQLA, where that is installed.
        os.environ["FLA_FLASH_QLA"] = "0"
        sizes = {"hidden_size": self.layer.hidden_size, "num_heads": self.row.heads}
        if self.row.op == "path_attention":
            peer = PaTHAttention(**sizes)
        else:
            peer = GatedDeltaNet(**sizes, head_dim=self.row.head_dim, expand_v=1)
        peer.to(self.x.device, DTYPE).load_state_dict(self.layer.state_dict())
        return peer

    def passes(self, side: Side) -> dict[str, Callable[[], object]]:
        """The forward pass as inference runs it, and the forward and backward as training does."""
        layer = self.layer_of(side)
        return {
            "forward": lambda: _infer(layer, self.x),
            "forward_backward": lambda: _train(layer, self.x, self.out_grad),
        }


class LayerCheck:
    """Judges every side against one float64 layer, on the last row of the batch.

    The other rows get an output gradient of 0, so that the weights' gradients can be compared too.
    """

    def __init__(self, problem: LayerProblem) -> None:
        self._problem = problem

    def judge(self, side: Side) -> Record:
        problem, layer = self._problem, self._problem.layer_of(side)
        out_grad = torch.zeros_like(problem.out_grad)
        out_grad[-1] = problem.out_grad[-1]

        def error(name: str, x: Tensor) -> float:
            sample = x[-1:] if name in ("out", "dx") else x
            return accuracy.relative_error(sample, self._exact[name]) if x.isfinite().all() else torch.inf

        errors = {name: error(name, x) for name, x in _train(layer, problem.x, out_grad).items()}
        errors["out"] = max(errors["out"], error("out", _infer(layer, problem.x)))
        return verdict(errors, limit)

    @cached_property
    def _exact(self) -> Tensors:
        problem = self._problem
        layer = problem.layer_of(Seqmix("torch")).double()
        return _train(layer, problem.x[-1:].double(), problem.out_grad[-1:].double())


def _output(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x) if isinstance(layer, SequenceMixer) else layer(x)[0]


@torch.no_grad()
def _infer(layer: nn.Module, x: Tensor) -> Tensor:
    return _output(layer, x)


def _train(layer: nn.Module, x: Tensor, out_grad: Tensor) -> Tensors:
    """The output, with the gradients of x and of every parameter."""
    leaves = {"x": x.detach().requires_grad_(), **dict(layer.named_parameters())}
    out = _output(layer, leaves["x"])
    gradients = torch.autograd.grad(out, list(leaves.values()), out_grad)
    return {"out": out.detach(), **{f"d{name}": dx for name, dx in zip(leaves, gradients, strict=True)}}


# The peer's norms compile anew for each number of tokens, so fewer processes warm up on whole rows.
LAYERS = Suite(
    "layers",
    "whole PaTH and Gated DeltaNet layers",
    ROWS,
    sides=("seqmix", "seqmix-torch", "fla"),
    default_sides=("seqmix", "fla"),
    draw=LayerProblem.draw,
    check=LayerCheck,
    warm_up_tokens=8 * 4096,
    warm_up_processes=8,
)
