"""The short convolution, continued from a ring of its latest inputs."""

from torch import Tensor

from seqmix.ops import convolution
from seqmix.ops.backends import may_fuse
from seqmix.ops.decode import rings
from seqmix.ops.decode.feed import STEP_TOKENS, Feed
from seqmix.ops.decode.memory import ConvolutionMemory


def short_convolution(feed: Feed, x: Tensor, weight: Tensor, unit_length: bool, backend: str) -> Tensor:
    """As the uncached one, for ``x [B, T, H, D]``."""
    gap = weight.shape[-1] - 1
    memory = feed.recall(lambda: ConvolutionMemory(rings.new_ring(x, max(gap + feed.max_rollback, 1))))
    if feed.tokens <= STEP_TOKENS and may_fuse(backend, x):
        from seqmix.ops.kernels.decode.convolution import convolution_step

        return convolution_step(feed.progress, memory, x, weight, unit_length)

    length, most = feed.progress.before[:, 0], 0 if feed.is_first else gap
    joined = rings.rejoin(memory.x, x, length - gap, length, most)
    y = convolution.short_convolution(joined, weight, unit_length=unit_length, backend=backend)
    rings.write(memory.x, x, length, feed.progress.after[:, 0])
    return y[:, most:]
