"""Compile the decode kernels for a card that is not here, and print what each needs of it as JSON lines.

python -m tests.cache.offline 90 bfloat16 128
"""

import json
import sys

import torch

from seqmix.ops import backends
from seqmix.ops.attn.arguments import AttentionOptions
from seqmix.ops.attn.kernels.decode.passes import TritonDecoder
from seqmix.ops.attn.kv_cache import LocalPartial, PathKVCache
from seqmix.ops.attn.state import cached_attention, cached_path_attention
from seqmix.ops.conv.state import cached_convolution
from seqmix.ops.delta.state import cached_delta_rule
from seqmix.ops.rope.api import rotate
from seqmix.ops.state import DecodeMetadata, NamedStates
from seqmix.testing import accuracy
from tests.kernels.offline import compiling_for, resources


def exercise(dtype, size, full=True):
    """One step of each op, and PaTH's attention for a longer call. ``full`` adds gates and rollback."""
    states = NamedStates()
    decode = DecodeMetadata(torch.zeros(1, 2, dtype=torch.int32), 1, None, 4 * full, 256, states)
    options = {"length": 1, "key_size": size, "gated": full, "dtype": dtype}
    x = accuracy.make_inputs("delta_rule", **options)
    cached_delta_rule(decode, **x, normalize_qk=True, backend="triton")
    cached_convolution(
        decode, x["q"], torch.zeros(size, 1, 4, dtype=dtype), unit_length=full, backend="triton"
    )
    for changes in ({}, {"value_size": 2 * size, "gated": False}):  # fox, and tape
        x = accuracy.make_inputs("attention", **options | changes)
        cached_attention(decode, **x, backend="triton")
    turn = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(size // 2).double(), 1.0, "triton"
    for stream in (None, x["q"].float()):
        rotate(x["q"].requires_grad_(), *turn, stream).sum().backward()
    if size <= backends.HEAD_LIMITS["path_attention"]:
        cached_path_attention(decode, **accuracy.make_inputs("path_attention", **options), backend="triton")
        vectors, scalars = torch.zeros(1, 64, 1, size), torch.zeros(1, 64, 1)
        local = LocalPartial(vectors, scalars, vectors, scalars if full else None)
        TritonDecoder(
            decode.seqlens,
            PathKVCache(**states.tensors["path_attention0"]),
            AttentionOptions(1.0, None, False),
            1,
        ).attend(local)


def main(capability, dtype, size):
    with compiling_for(int(capability)) as compiled:
        exercise(getattr(torch, dtype), int(size))
    for binary in compiled.values():
        print(json.dumps(resources(binary)))


if __name__ == "__main__":
    main(*sys.argv[1:])
