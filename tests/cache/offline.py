"""Compile the decode kernels for a card that is not here, and print what each needs of it as JSON lines.

python -m tests.cache.offline 90 bfloat16 128
"""

import json
import sys
from unittest import mock

import torch

from seqmix import accuracy
from seqmix.ops import backends, decode
from seqmix.ops.decode.memory import Near
from seqmix.ops.kernels.decode.passes import KernelFrozen
from seqmix.ops.rotation import rotate
from tests.kernels.offline import compiling_for, resources


def exercise(dtype, size, full=True):
    """One step of each op, and PaTH's attention for a longer call. ``full`` adds gates and rollback."""
    memories = []
    feed = decode.Feed(torch.zeros(1, 2, dtype=torch.int32), 1, None, 4 * full, 256, memories)
    options = {"length": 1, "key_size": size, "gated": full, "dtype": dtype}
    with mock.patch.object(backends, "_kernel_obstacle", return_value=None):
        x = accuracy.make_inputs("delta_rule", **options)
        decode.delta_rule(feed, x["q"], x["k"], x["v"], x["beta"], x.get("g"), None, True, "triton")
        decode.short_convolution(feed, x["q"], torch.zeros(size, 1, 4, dtype=dtype), full, "triton")
        for changes in ({}, {"value_size": 2 * size, "gated": False}):  # fox, and tape
            x = accuracy.make_inputs("attention", **options | changes)
            decode.attention(feed, x["q"], x["k"], x["v"], x.get("g"), None, None, "triton")
        turn = torch.zeros(1, 1, dtype=torch.int64), torch.zeros(size // 2).double(), 1.0, "triton"
        for stream in (None, x["q"].float()):
            rotate(x["q"].requires_grad_(), *turn, stream).sum().backward()
        if size <= backends.HEAD_LIMITS["path_attention"]:
            x = accuracy.make_inputs("path_attention", **options)
            decode.path_attention(feed, *list(x.values())[:5], x.get("g"), None, None, "triton")
            vectors, scalars = torch.zeros(1, 64, 1, size), torch.zeros(1, 64, 1)
            near = Near(vectors, scalars, vectors, scalars if full else None)
            KernelFrozen(feed.progress, memories[-1], None, 1).attend(near)


def main(capability, dtype, size):
    with compiling_for(int(capability)) as compiled:
        exercise(getattr(torch, dtype), int(size))
    for binary in compiled.values():
        print(json.dumps(resources(binary)))


if __name__ == "__main__":
    main(*sys.argv[1:])
