"""One graph for every length, on the torch backend.

That backend loops over chunks in Python, so tracing into it ties a graph to one length. Where the length or
the number of documents is a symbol, the graph gets one op instead, whose backward runs the forward again.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from seqmix.ops.custom_op import Op, present
from seqmix.ops.tracing import is_static

Result = TypeVar("Result", Tensor, tuple[Tensor, Tensor])


def for_any_length(
    name: str, function: Callable[..., Result], fake: Callable[..., Result]
) -> Callable[..., Result]:
    """``function(inputs, options)``, which becomes the op ``name`` when needed. ``fake`` gives its shapes."""
    inputs_type, options_type = (x.annotation for x in inspect.signature(function).parameters.values())

    forward: Op[Result]
    backward: Op[list[Tensor]]

    def run_backward(inputs: Any, options: Any, d_outputs: list[Tensor]) -> list[Tensor]:
        result, pull = torch.func.vjp(lambda x: function(inputs._replace(**x), options), present(inputs))[:2]
        (gradients,) = pull(d_outputs[0] if isinstance(result, Tensor) else tuple(d_outputs))
        return [dx.clone(memory_format=torch.contiguous_format) for dx in gradients.values()]

    def differentiate(ctx: Any, *d_outputs: Tensor) -> dict[str, Tensor]:
        inputs = inputs_type(*ctx.saved_tensors)
        return dict(zip(present(inputs), backward(inputs, ctx.options, list(d_outputs)), strict=True))

    def run(inputs: Any, options: Any) -> Result:
        is_fixed = is_static(inputs.q.shape[1]) and (
            inputs.cu_seqlens is None or is_static(inputs.cu_seqlens.shape[0])
        )
        return (function if is_fixed else forward)(inputs, options)

    run_backward.__annotations__ |= {"inputs": inputs_type, "options": options_type}
    forward, backward = (
        Op(name, function, launches=False),
        Op(f"{name}_backward", run_backward, launches=False),
    )
    forward.register_fake(fake)
    backward.register_fake(lambda inputs, *_: [x.new_empty(x.shape) for x in present(inputs).values()])
    forward.register_autograd(
        differentiate, setup_context=lambda ctx, inputs, _: ctx.save_for_backward(*inputs)
    )
    return run
