"""The cached calls that reach every decode kernel, for calls.py."""

import torch

from seqmix.ops.attn.arguments import AttentionOptions
from seqmix.ops.attn.kernels.decode.passes import TritonDecoder
from seqmix.ops.attn.kv_cache import LocalPartial, PathKVCache
from seqmix.ops.attn.state import cached_attention, cached_path_attention
from seqmix.ops.conv.state import cached_convolutions
from seqmix.ops.linear.state import cached_delta_rule, cached_linear_attention
from seqmix.ops.rope.api import rotate
from seqmix.ops.state import DecodeMetadata, NamedStates
from seqmix.testing import accuracy


def exercise(dtype, size, full=True):
    """One step of each op, and PaTH's attention for a longer call. ``full`` adds gates and rollback."""
    states = NamedStates()
    decode = DecodeMetadata(torch.zeros(1, 2, dtype=torch.int32), 1, None, 4 * full, 256, states)
    options = {"length": 1, "key_size": size, "gated": full, "dtype": dtype}
    softmax = {"sinks": torch.zeros(1), "softcap": 30.0} if full else {}
    for op, function in accuracy.LINEAR_OPS.items():
        x = accuracy.make_inputs(op, **options)
        cached = cached_delta_rule if function == "delta_rule" else cached_linear_attention
        cached(decode, **x, normalize_qk=True, backend="triton")
    weight = torch.zeros(size, 1, 4, dtype=dtype)
    operand = x["q"], weight, weight[:, 0, 0] if full else None
    cached_convolutions(decode, [operand] * 3, unit_length=full, backend="triton")
    for changes in ({}, {"value_size": min(2 * size, 256), "gated": False}):  # fox, and tape
        x = accuracy.make_inputs("attention", **options | changes)
        cached_attention(decode, **x, **softmax, backend="triton")
    turn = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(size // 2).double(), 1.0, "triton"
    for stream in (None, x["q"].float()):
        rotate(x["q"].requires_grad_(), *turn, stream).sum().backward()
    x = accuracy.make_inputs("path_attention", **options)
    cached_path_attention(decode, **x, **softmax, backend="triton")
    vectors, scalars = torch.zeros(1, 64, 1, size), torch.zeros(1, 64, 1)
    local = LocalPartial(vectors, scalars, vectors, scalars if full else None)
    cache = PathKVCache(**states.tensors["path_attention0"])
    TritonDecoder(decode.seqlens, cache, AttentionOptions(1.0, None, False), 1).attend(local)
