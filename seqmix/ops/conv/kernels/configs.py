"""Launch configs of the convolution."""

from seqmix.ops.kernels.configs import Gpu, LaunchConfig, PersistentConfig

# These tiles count channels: 8 a thread for 16-byte accesses, or 4 beside the unit length's float32.
# A convolution's loop tile is the tokens that it unrolls, and each of its stages fetches one tile ahead.
CONVOLUTION = PersistentConfig(LaunchConfig(1, 3, 256, 4), resident=12)
CONVOLUTION_BACKWARD = PersistentConfig(LaunchConfig(1, 3, 256, 4), resident=8)
UNIT_CONVOLUTION = PersistentConfig(LaunchConfig(1, 3, 128, 4), resident=16)
UNIT_CONVOLUTION_BACKWARD = PersistentConfig(LaunchConfig(1, 3, 128, 4), resident=12)
SUMS = LaunchConfig(4, 1, 64, 64)  # channels, and spans at a time
DECODE = LaunchConfig(1, tile=128)


def fitted(gpu: Gpu, config: LaunchConfig, channels: int) -> LaunchConfig:
    """A very wide head leaves no room to fetch ahead, at up to 8 bytes a channel for x and ``d_out``."""
    ahead = (config.stages - 1) * config.loop_tile * channels * 8
    return config if ahead < gpu.shared_memory else config._replace(stages=1)
