"""Launch configs of the rotation."""

from seqmix.ops.kernels.configs import LaunchConfig

ROTATION = LaunchConfig(4, 3, 1024)  # its tile counts pairs of channels
