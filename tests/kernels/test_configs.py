"""The configs for the GPUs with the least shared memory, whose chunks are shorter than an H100's."""

import pytest
import torch
from triton.compiler.compiler import max_shared_mem

from seqmix.ops.kernels import configs
from tests.kernels.compiler import GPUS
from tests.ops.cases import ATTENTION, DELTA, HALF, PATH, cases, interpreted_only_if, packing

SHORTENED = [
    *cases(PATH, "triton", torch.float32, [(128, 128)], bounded=True),
    *cases(PATH, "triton", HALF, [(256, 256)], bounded=True),
    *cases(DELTA, "triton", torch.float32, [(256, 64), (64, 256)], bounded=True),
    *cases((ATTENTION, DELTA), "triton", HALF, [(64, 256)], bounded=True),
]


@pytest.mark.parametrize("case", interpreted_only_if(lambda case: False, SHORTENED))
def test_shorter_chunks_give_the_recurrence(case, monkeypatch, nan_buffers):
    monkeypatch.setattr(configs, "gpu_of", lambda device: GPUS[89])
    length = 100 if case.op == PATH else 50  # PaTH's tree joins products from its third level on
    case.check(case.inputs(length, groups=2 if case.op == DELTA else 1), **packing(case, 0, 5, length - 3))


@pytest.mark.gpu
def test_triton_allows_the_same_shared_memory():
    assert configs.gpu_of(torch.device("cuda", 0)).shared_memory == max_shared_mem(0)
