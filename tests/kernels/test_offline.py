"""Every shipped launch setting compiles for each supported card, and fits its shared memory."""

import pytest
import torch

from seqmix.ops.attn.kernels.configs import attention_formats, path_configs
from seqmix.ops.backends import HEAD_LIMITS
from seqmix.ops.delta.kernels.configs import delta_configs
from seqmix.ops.delta.kernels.split import part_count
from seqmix.ops.kernels import configs
from tests.kernels.offline import ROOM, compile_in_a_process

LAST_KERNEL = {"path_attention": "path_bwd_dg", "attention": "path_bwd_dg", "delta_rule": "delta_bwd_gather"}


def choices(gpu, op, formats, dtype):
    if op != "delta_rule":
        return path_configs(gpu, formats)
    # Only the narrower keys take the split, which has a kernel of its own.
    return delta_configs(gpu, formats, dtype), part_count(gpu, formats, 1024, 1, 2)


def widest_calls(capability, op, dtype):
    """The head sizes that no others with the same settings exceed."""
    sizes = [size for size in (64, 128, 256) if size <= HEAD_LIMITS[op]]
    gpu = configs.Gpu(capability, 132)
    formats_for = configs.formats_for if op == "delta_rule" else attention_formats
    formats = {(k, v): formats_for(gpu, dtype, k, v) for k in sizes for v in sizes}
    chosen = {pair: choices(gpu, op, x, dtype) for pair, x in formats.items()}
    return [
        (k, v)
        for (k, v), config in chosen.items()
        if not any(
            other == config and a >= k and b >= v and (a, b) != (k, v) for (a, b), other in chosen.items()
        )
    ]


CALLS = [
    (capability, op, str(dtype).removeprefix("torch."), *sizes)
    for capability in ROOM
    for op in LAST_KERNEL
    for dtype in (torch.bfloat16, torch.float16, torch.float32)
    for sizes in widest_calls(capability, op, dtype)
]


@pytest.mark.offline
@pytest.mark.parametrize("call", CALLS, ids=lambda call: "-".join(map(str, call)))
def test_each_setting_fits_its_card(call):
    capability, op, *_ = call
    kernels = compile_in_a_process("tests.kernels.offline", *call)
    assert kernels[-1]["kernel"] == LAST_KERNEL[op]
    assert [kernel for kernel in kernels if kernel["shared"] > ROOM[capability] * 1024] == []
