"""Several of a layer's modules as one operation, where that is exactly what calling each would do."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as hooks

from seqmix.layers.context import MixContext
from seqmix.layers.modules import ShortConvolution
from seqmix.layers.precision import autocast_dtype
from seqmix.ops.state import MAX_DECODE_TOKENS
from seqmix.ops.tracing import is_transformed

# As they are before anyone patches the class.
_LINEAR, _CONVOLUTION = nn.Linear.forward, ShortConvolution.forward

# The kernels read a slice in place, and cuBLAS is at its fastest, if the stride is a multiple of this.
_ALIGNMENT = 16
# A GPU copies this many elements in about the time that the host takes to start a few matmuls.
_CHEAP_COPY = 2**25
# A matmul for fewer channels than this does little but stream its other operand.
_NARROW = 128


def project(x: Tensor, modules: Sequence[nn.Module], context: MixContext) -> list[Tensor]:
    """Return `[module(x) for module in modules]`, in a layer's `project_in`.

    With enough tokens, the plain `nn.Linear` modules without a bias share one matmul. Their results are
    slices of one tensor. So a slice that is saved for the backward keeps the others in memory too.
    """
    x = context.autocast(x)
    weights = _joinable(x, modules) if _may_join(x, context) else {}
    if len(weights) < 2 or not _pays(x, sum([weight.shape[0] for weight in weights.values()])):
        return [module(x) for module in modules]
    joined = dict(zip(weights, _JointProjection.apply(x, *weights.values()), strict=True))
    return [joined[index] if index in joined else module(x) for index, module in enumerate(modules)]


def convolve(
    xs: Sequence[Tensor], modules: Sequence[nn.Module], context: MixContext, **options: bool
) -> list[Tensor]:
    """Return each `ShortConvolution`'s result on its own `x`, with these `options`, from one launch.

    If one of them has a hook or a `forward` of its own, they are all simply called.
    """
    pairs: list[tuple[Tensor, Any]] = list(zip(xs, modules, strict=True))
    if all(_is_plain(module, ShortConvolution, _CONVOLUTION) for module in modules):
        return context.short_convolutions([(x, conv.weight, conv.bias) for x, conv in pairs], **options)
    return [conv(x, context, **options) for x, conv in pairs]


def _is_plain(module: nn.Module, kind: type[nn.Module], forward: Callable[..., Tensor]) -> bool:
    """Whether calling `module` runs `forward` and nothing else."""
    if type(module) is not kind or kind.forward is not forward or "forward" in module.__dict__:
        return False
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def _may_join(x: Tensor, context: MixContext) -> bool:
    """Compilers and transforms get the modules themselves, and so does a decode step."""
    if (
        torch.compiler.is_compiling()
        or x.ndim != 3
        or x.shape[1] <= MAX_DECODE_TOKENS
        or type(x) is not Tensor
    ):
        return False
    # Under context parallelism the convolution saves copies, and the gates' slices would keep the originals.
    if context._by_states is not None:
        return False
    return not (is_transformed() or forward_ad._current_level >= 0 or torch._C._is_tracing())


def _joinable(x: Tensor, modules: Sequence[Any]) -> dict[int, Tensor]:
    """The weights that can be stacked, by their modules' places. Those of tensor subclasses cannot."""
    weights: dict[int, Tensor] = {}
    for index, module in enumerate(modules):
        if _is_plain(module, nn.Linear, _LINEAR) and module.bias is None:
            weight = module.weight
            is_dense = type(weight) in (nn.Parameter, Tensor) and weight.layout == torch.strided
            if is_dense and weight.dtype in (x.dtype, torch.float32) and autocast_dtype(weight) == x.dtype:
                weights[index] = weight
    return weights


def _pays(x: Tensor, rows: int) -> bool:
    """Whether copying `rows` of weights costs less than the passes over `x` and the launches it saves."""
    batch, length, size = x.shape
    return 4 * batch * length >= rows or (x.is_cuda and rows * size <= _CHEAP_COPY)


class _JointProjection(torch.autograd.Function):
    """Autograd would save the stacked weights, a copy that FSDP could not shard. This stacks them again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        ctx.set_materialize_grads(False)
        y = F.linear(x, _joined(weights, 0).to(x.dtype))
        # The slices do not overlap, so each may be changed in place as if it were no view.
        return y.unsafe_split_with_sizes(_sizes(weights, y.shape[2]), 2)[:-1]

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), (needs_dx, *needs_dw) = ctx.saved_tensors, ctx.needs_input_grad
        dx, dws = None, dict[int, Tensor]()
        for group in _groups(dys, weights, needs_dw):
            dy, own = _joined([dys[i] for i in group], 2).flatten(0, 1), [weights[i] for i in group]
            if needs_dx:
                weight = _joined(own, 0).to(x.dtype)
                dx = (dy @ weight).to(x.dtype) if dx is None else dx.addmm_(dy, weight)
            if needs_dw[group[0]]:
                dw = (dy.T @ x.flatten(0, 1)).to(own[0].dtype)
                dws.update(zip(group, dw.unsafe_split_with_sizes(_sizes(own, dw.shape[0])), strict=False))
        return None if dx is None else dx.view(x.shape), *map(dws.get, range(len(weights)))


def _groups(dys: Sequence[Tensor | None], weights: list[Tensor], needs_dw: list[bool]) -> list[list[int]]:
    """Which gradients share the backward's matmuls. Where copying all of them is dear, only the narrow do."""
    given = {index: dy for index, dy in enumerate(dys) if dy is not None}
    is_cheap = sum([dy.numel() for dy in given.values()]) <= 2 * _CHEAP_COPY
    groups: dict[tuple[Any, ...], list[int]] = {}
    for index, dy in given.items():
        alone = None if is_cheap or dy.shape[2] < _NARROW else index
        groups.setdefault((alone, needs_dw[index], weights[index].dtype), []).append(index)
    return list(groups.values())


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Several tensors end to end along `dim`, filled up with zeros. One stays as it is."""
    if len(tensors) == 1:
        return tensors[0]
    shape = list(tensors[0].shape)
    shape[dim] = -sum([x.shape[dim] for x in tensors]) % _ALIGNMENT
    return torch.cat([*tensors, tensors[0].new_zeros(shape)] if shape[dim] else list(tensors), dim)


def _sizes(weights: Sequence[Tensor], total: int) -> list[int]:
    """The rows of each weight, and then of the filling."""
    sizes = [weight.shape[0] for weight in weights]
    return [*sizes, total - sum(sizes)]
