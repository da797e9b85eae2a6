"""The delta rule on the Triton kernels, as the custom op ``seqmix::delta_rule``.

The launches are in kernels/passes.py, which is imported on first use, so that seqmix imports without Triton.
"""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.custom_op import custom_op, present
from seqmix.ops.delta.arguments import DeltaInputs
from seqmix.ops.linear import chunked
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions
from seqmix.ops.linear.op import new_outputs


def delta_rule(inputs: LinearInputs, options: LinearOptions) -> tuple[Tensor, Tensor]:
    if inputs.q.numel() == 0:
        return chunked.linear_attention(inputs, options)
    return forward(DeltaInputs(*(getattr(inputs, name) for name in DeltaInputs._fields)), options)[:2]


@custom_op("seqmix::delta_rule")
def forward(
    inputs: DeltaInputs, options: LinearOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output and the final state, followed by what the backward needs."""
    from seqmix.ops.delta.kernels.passes import DeltaCall, new_saved

    saved = new_saved(inputs)
    return *DeltaCall(inputs, options).forward(*saved), *saved


@forward.register_fake
def _(inputs: DeltaInputs, options: LinearOptions) -> Any:
    from seqmix.ops.delta.kernels.passes import new_saved

    return *new_outputs(inputs, options), *new_saved(inputs)


@custom_op("seqmix::delta_rule_backward")
def backward(
    inputs: DeltaInputs, options: LinearOptions, saved: list[Tensor], d_out: Tensor, d_final: Tensor | None
) -> list[Tensor]:
    from seqmix.ops.delta.kernels.passes import DeltaCall

    return DeltaCall(inputs, options).backward(d_out, d_final, *saved)


@backward.register_fake
def _(inputs: DeltaInputs, *unused: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in present(inputs).values()]


def _save(ctx: Any, inputs: DeltaInputs, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_final: Tensor | None, *unused: None
) -> dict[str, Tensor]:
    saved, count = ctx.saved_tensors, len(DeltaInputs._fields)
    inputs = DeltaInputs(*saved[:count])
    d_out = torch.zeros_like(inputs.v) if d_out is None else d_out
    d_final = d_final if ctx.options.output_final_state else None
    gradients = backward(inputs, ctx.options, list(saved[count:]), d_out, d_final)
    return dict(zip(present(inputs), gradients, strict=True))


def _flops(inputs: DeltaInputs, *unused: Any) -> int:
    """Those of the lines at the head of linear/chunked.py, in chunks of 64."""
    key_size, value_size = inputs.k.shape[3], inputs.v.shape[3]
    return 2 * inputs.beta.numel() * (3 * key_size * value_size + 2 * 64 * (key_size + value_size))


forward.register_autograd(_differentiate, setup_context=_save)
forward.register_flops(_flops)
backward.register_flops(_flops, 2)
