"""The delta rule on the Triton kernels, as the custom op ``seqmix::delta_rule``.

The launches are in kernels/passes.py, which is imported on first use, so that seqmix imports without Triton.
"""

from typing import Any

import torch
from torch import Tensor

from seqmix.ops.custom_op import custom_op, present
from seqmix.ops.delta import chunked
from seqmix.ops.delta.arguments import DeltaInputs, DeltaOptions, sequence_count


def delta_rule(inputs: DeltaInputs, options: DeltaOptions) -> tuple[Tensor, Tensor]:
    if inputs.q.numel() == 0:
        return chunked.delta_rule(inputs, options)
    return forward(inputs, options)[:2]


@custom_op("seqmix::delta_rule")
def forward(
    inputs: DeltaInputs, options: DeltaOptions
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output and the final state, followed by what the backward needs."""
    from seqmix.ops.delta.kernels.passes import DeltaCall

    return DeltaCall(inputs, options).forward()


@forward.register_fake
def _(inputs: DeltaInputs, options: DeltaOptions) -> Any:
    from seqmix.ops.delta.kernels.passes import new_saved

    k, v = inputs.k, inputs.v
    shape = sequence_count(inputs), v.shape[2], k.shape[3], v.shape[3]
    state = v.new_empty(shape if options.output_final_state else (0,), dtype=torch.float32)
    return v.new_empty(v.shape), state, *new_saved(k, v, inputs.cu_seqlens)


@custom_op("seqmix::delta_rule_backward")
def backward(
    inputs: DeltaInputs, options: DeltaOptions, saved: list[Tensor], d_out: Tensor, d_final: Tensor | None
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


forward.register_autograd(_differentiate, setup_context=_save)
