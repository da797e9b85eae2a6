"""Launch configs of the decode kernels."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import ALL_REGISTERS, LARGE_MEMORY, Gpu, LaunchConfig


class DecodeConfigs(NamedTuple):
    rows: LaunchConfig  # for kernels whose program handles one head's vectors
    tail: LaunchConfig  # its step is the tokens that it fetches at once
    attend: LaunchConfig  # for the queries of a step
    attend_many: LaunchConfig  # and of a longer call
    combine: LaunchConfig  # its step is the shares that it merges at once
    gates: LaunchConfig  # its step is the gates that it sums at once
    fold: LaunchConfig
    carry: LaunchConfig
    attend_programs: int  # the keys are split until there are this many, which should all fit at once
    carry_programs: int


def decode_configs(like: Tensor, width: int = 128) -> DecodeConfigs:
    return _table(configs.gpu_of(like.device), like.dtype, width > 128)


@functools.cache
def _table(gpu: Gpu, dtype: torch.dtype, is_wide: bool) -> DecodeConfigs:
    """The steps of ``attend`` and ``carry`` must divide ``FOLD``, and that of ``tail`` ``RUN``."""
    is_large = gpu.shared_memory >= LARGE_MEMORY
    half = DecodeConfigs(
        rows=LaunchConfig(1),
        tail=LaunchConfig(1, loop_tile=4),
        attend=LaunchConfig(4, 3, 16, 64),
        attend_many=LaunchConfig(4, 3, 64, 64) if is_large else LaunchConfig(8, 2, 64, 32),
        combine=LaunchConfig(1, loop_tile=8),
        gates=LaunchConfig(8, loop_tile=2048),
        fold=LaunchConfig(8, registers=None if gpu.is_hopper else ALL_REGISTERS),
        carry=LaunchConfig(8, 4 if is_large else 3, loop_tile=32),
        attend_programs=(3 if is_large else 2) * gpu.multiprocessors,
        carry_programs=gpu.multiprocessors,
    )
    if is_wide:
        half = half._replace(tail=LaunchConfig(1, loop_tile=2), carry=LaunchConfig(8, loop_tile=64))
    if dtype != torch.float32:
        attend = LaunchConfig(4, 3 if is_large else 2, 16, 32)
        return half._replace(attend=attend, attend_many=attend) if is_wide else half
    attend = LaunchConfig(8, 2, 16, 16) if is_wide else LaunchConfig(4, 2, 16, 32)
    carry = half.carry if is_wide else LaunchConfig(8, 2, loop_tile=16)
    if is_wide and gpu.capability // 10 == 10:  # A longer step overflows its tensor memory on Triton 3.6.
        carry = carry._replace(loop_tile=32)
    return half._replace(attend=attend, attend_many=attend, carry=carry)
