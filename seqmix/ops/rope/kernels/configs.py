"""Launch configs of the rotation."""

import torch

from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import ALL_REGISTERS, LaunchConfig


def rotation(device: torch.device) -> LaunchConfig:
    """Its tile counts pairs of channels."""
    return LaunchConfig(4, 3, 1024, registers=None if configs.gpu_of(device).is_hopper else ALL_REGISTERS)
