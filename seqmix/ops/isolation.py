"""Keeping a packed row's documents apart where the torch backend puts them in one matrix product.

A weight of 0 stops any finite number, but not a NaN or an overflow. So a document that holds one is computed
as zeros, and is given NaN for its output and its gradients afterwards.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from seqmix.ops import varlen
from seqmix.ops.backends import working_dtype


def isolated(function: Callable[..., Tensor], tensors: Mapping[str, Tensor], cu_seqlens: Tensor) -> Tensor:
    """``function(**tensors)``, which may ignore other documents by giving them a weight of 0.

    The tensors and the result are ``[1, T, ...]``. Padding's output and gradients are 0, whatever it holds.
    """
    seq_idx = varlen.seq_idx(tensors["q"].shape[1], cu_seqlens).long()
    real = seq_idx < cu_seqlens.shape[0] - 1
    tensors = {name: _where(real, x) for name, x in tensors.items()}
    # A gate may be -inf.
    marks = sum(_nan_if_unusable(x.clamp(min=-1) if name == "g" else x) for name, x in tensors.items())
    assert isinstance(marks, Tensor)
    marks = marks.new_zeros(cu_seqlens.shape[0]).index_add(0, seq_idx, marks).index_select(0, seq_idx)
    is_usable = marks == 0
    out = function(**{name: _where(is_usable, x) for name, x in tensors.items()})
    return _where(real, _Mark.apply(out, marks) if out.requires_grad else _Mark.forward(out, marks))


def _where(tokens: Tensor, x: Tensor) -> Tensor:
    return torch.where(tokens.view(-1, *[1] * (x.ndim - 2)), x, 0)


def _nan_if_unusable(x: Tensor) -> Tensor:
    """0 or NaN for each token. A NaN in its gradient spreads to all of that token's."""
    x = x.to(working_dtype(x.dtype))
    norms = torch.linalg.vector_norm(x.detach(), dim=-1) if x.ndim == 4 else x.detach()
    limit = varlen.MAX_PACKED_NORM if x.dtype == torch.float32 else torch.inf
    return 0 * x[0].flatten(1).sum(-1) + torch.where((norms[0] < limit).all(-1), 0.0, torch.nan)


class _Mark(torch.autograd.Function):
    """``out + marks``. An unusable gradient goes to the marks, as NaN, instead of into the products."""

    generate_vmap_rule = True

    @staticmethod
    def forward(out: Tensor, marks: Tensor) -> Tensor:
        return out + marks.to(out.dtype)[:, None, None]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        d_marks = (ctx.saved_tensors[0] + _nan_if_unusable(d_out)).detach()
        return _where(d_marks == 0, d_out), d_marks
