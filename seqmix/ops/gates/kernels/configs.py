"""Launch configs of the gates."""

from seqmix.ops.kernels.configs import LaunchConfig, PersistentConfig

# These tiles count elements: 8 a thread, for 16-byte loads of 16-bit input.
GATES = LaunchConfig(4, 1, 1024)
GATES_BACKWARD = PersistentConfig(LaunchConfig(4, 3, 1024), resident=4)
SUMS = LaunchConfig(4, 1, 2048)

# The most channels in a tile. The rest of its elements go to further tokens.
MAX_COLUMNS = 256
