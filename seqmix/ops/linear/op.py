"""Linear attention on the torch backend, as one op where a compiled graph must serve every length."""

from typing import Any

from torch import Tensor

from seqmix.ops.any_length import for_any_length
from seqmix.ops.backends import working_dtype
from seqmix.ops.linear import chunked
from seqmix.ops.linear.arguments import LinearInputs, LinearOptions, sequence_count


def new_outputs(inputs: Any, options: LinearOptions) -> tuple[Tensor, Tensor]:
    k, v = inputs.k, inputs.v
    shape = (
        (sequence_count(inputs), v.shape[2], k.shape[3], v.shape[3]) if options.output_final_state else (0,)
    )
    return v.new_empty(v.shape), v.new_empty(shape, dtype=working_dtype(v.dtype))


def _on_torch(inputs: LinearInputs, options: LinearOptions) -> tuple[Tensor, Tensor]:
    out, state = chunked.linear_attention(inputs, options)
    return out, state if options.output_final_state else out.new_empty(0, dtype=working_dtype(out.dtype))


torch_linear_attention = for_any_length("seqmix::linear_attention_torch", _on_torch, new_outputs)
