"""Launch configs of the norm."""

from seqmix.ops.kernels.configs import LaunchConfig, PersistentConfig

NORM = LaunchConfig(4, 1, 2048)
NORM_BACKWARD = PersistentConfig(LaunchConfig(4, 3, 2048), resident=4)
