"""Dense, ungated plain attention on torch's ``scaled_dot_product_attention``."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.attn import cudnn
from seqmix.ops.attn.arguments import AttentionInputs, AttentionOptions
from seqmix.ops.backends import no_autocast


def attention(inputs: AttentionInputs, options: AttentionOptions) -> Tensor:
    """Flash attention takes values as wide as the keys, so wider ones go through it in halves."""
    if inputs.sinks is not None:
        return cudnn.forward(inputs, options)[0]
    q, k, v = inputs.q, inputs.k, inputs.v
    sdpa = partial(F.scaled_dot_product_attention, is_causal=True, scale=options.scale)
    if q.shape[2] != k.shape[2]:  # A branch, since SDPA refuses the compiler's symbolic truth values.
        sdpa = partial(sdpa, enable_gqa=True)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    parts = [v] if v.shape[-1] == k.shape[-1] else v.chunk(2, -1)
    with no_autocast(q.device):
        outs = [sdpa(q, k, part).transpose(1, 2) for part in parts]
    if len(outs) > 1:
        return torch.cat(outs, -1).contiguous()
    # SDPA saves its output for the backward, and the caller may change ours in place.
    return (
        outs[0].clone(memory_format=torch.contiguous_format)
        if outs[0].requires_grad
        else outs[0].contiguous()
    )


def _is_slice(x: Tensor) -> bool:
    """Whether it has only gaps between tokens, as a slice of a fused projection has."""
    per_row, per_token, per_head, _ = x.stride()
    return (
        per_head == x.shape[3] and per_token > 0 and per_token % 8 == 0 and per_row == x.shape[1] * per_token
    )


def applies(inputs: AttentionInputs, options: AttentionOptions) -> bool:
    """Whether flash attention applies. Elsewhere SDPA may build the whole matrix of logits."""
    q, k, v = inputs.q, inputs.k, inputs.v
    if inputs.g is not None or inputs.cu_seqlens is not None or options.scale <= 0:
        return False
    if options.softcap is not None or options.return_lse:
        return False
    if inputs.sinks is not None and not cudnn.applies(q, v):
        return False
    if options.window is not None and options.window < q.shape[1]:
        return False
    size = q.shape[-1]
    # Up to 128 channels the kernels take wide values without spilling, and need only one pass.
    widths = (size, 2 * size) if size > 64 else (size,)
    if torch.are_deterministic_algorithms_enabled() or q.numel() == 0 or v.shape[-1] not in widths:
        return False
    if any(x.stride(-1) != 1 for x in (q, k, v)):
        return False
    if not q.is_cuda:
        return q.is_cpu
    is_aligned = size % 8 == 0 and all(
        (x.is_contiguous() or _is_slice(x)) and (torch.compiler.is_compiling() or x.storage_offset() % 8 == 0)
        for x in (q, k, v)
    )
    fits = size <= 256 and max(len(q), q.shape[2]) < 2**16
    return (
        q.dtype.itemsize == 2
        and is_aligned
        and fits
        and torch.cuda.get_device_properties(q.device).major >= 8
    )
