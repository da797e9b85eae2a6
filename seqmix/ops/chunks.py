"""What both families do to a chunk of tokens. With rows as tokens:

    T = (I + strict_lower(diag(beta) W W'))^-1 diag(beta)        so that  H_last ... H_first = I - W' T W
    gates[i, j] = g_{j+1} + ... + g_i

Chunked tensors are ``[chunks, batch, heads, tokens, dim]``.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# On a CPU, with heads of 32 or 64, chunks of 32 take about three quarters of the time of chunks of 64.
CHUNK = 32

# Stands in for a log weight of -inf. Its exponential is exactly 0, but it can be multiplied by 0, taken from
# itself, and summed over 10^8 tokens in float32.
NEVER = -1e30


def exp_(x: Tensor) -> Tensor:
    """``x.exp_()``, which on a CPU takes 10 to 30 times longer wherever it underflows. ``exp2`` does not."""
    return x.mul_(math.log2(math.e)).exp2_()


def to_chunks(x: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Cut ``[B, T, H, D]`` into at least one chunk. Zeros fill the last: such tokens change nothing."""
    batch, length, heads, dim = x.shape
    chunks = max((length + size - 1) // size, 1)
    if chunks * size != length:
        x = F.pad(x, (0, 0, 0, 0, 0, chunks * size - length))
    return x.reshape(batch, chunks, size, heads, dim).permute(1, 0, 3, 2, 4).contiguous().to(dtype)


def from_chunks(x: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """The first ``length`` tokens as contiguous ``[B, T, H, D]``."""
    return x.to(dtype).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, :length].contiguous()


def ut_transform(w: Tensor, beta: Tensor) -> Tensor:
    """``T``, ``[..., C, C]``, from ``w [..., C, K]`` and ``beta [..., C, 1]``.

    Substitution stays accurate on identical directions, where a power series does not.
    """
    # The solver reads only the strict lower triangle.
    return torch.linalg.solve_triangular(
        (beta * w) @ w.mT, torch.diag_embed(beta.squeeze(-1)), upper=False, unitriangular=True
    )


def gate_sums(g: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sums of ``g [..., C, 1]``: between tokens, from the chunk's start, and up to its end.

    They are ``gates [..., C, C]`` (0 above the diagonal), ``g_first + ... + g_i`` and
    ``g_{j+1} + ... + g_last``, the last two ``[..., C, 1]``. Each adds up only the gates that it spans: as a
    difference of running sums, one huge gate would wipe out the digits of all that follow.
    """
    size = g.shape[-2]
    lower = torch.ones(size, size, dtype=g.dtype, device=g.device).tril()
    row = g.clamp(min=NEVER).mT
    return (row * lower) @ lower.tril(-1), (row @ lower.mT).mT, (row @ lower.tril(-1)).mT
