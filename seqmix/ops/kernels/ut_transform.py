"""The UT transform, which turns a chunk's reflections ``H_t = I - beta_t w_t w_t'`` into their WY form.

    N = strict_lower(diag(beta) W W')        X = (I + N)^-1

PaTH and the delta rule both use it as ``Z = X R``. With ``F = X' dZ`` the gradients are

    dR = F        dN = -strict_lower(F Z')
"""

import triton
import triton.language as tl

from seqmix.ops.kernels.tiles import Tile, downcast, identity, power_of_two, strict_lower


@triton.jit
def direction_size(square: Tile, beta: Tile) -> tl.tuple:
    """The power of two that ``w`` is divided by so that ``N`` and ``X`` fit float16, and its reciprocal.

    It is 1 at unit length. A short ``w`` is lengthened only as far as a large ``beta`` allows.
    """
    return power_of_two(tl.sqrt(2 * tl.maximum(square, 1 / tl.maximum(beta, 1.0))))


@triton.jit
def ut_transform(gram: Tile, beta: Tile, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> Tile:
    """``X`` from ``gram = W W'``, by block substitution that doubles the block at each step.

    If ``X`` inverts the diagonal blocks of size ``s``, the corner of each block of size ``2 s`` is that of
    ``-X N X``. A power series in ``N`` would be shorter, but it explodes on repeated keys.
    """
    index = tl.arange(0, gram.shape[0])
    minus_n = strict_lower(-beta[:, None] * gram)
    inverse = tl.where(
        (index[:, None] ^ 1) == index[None, :], minus_n, tl.where(identity(gram.shape[0]), 1.0, 0.0)
    )
    minus_n = downcast(minus_n, DTYPE)
    for bit in tl.static_range(1, 6):
        if (1 << bit) < gram.shape[0]:
            corner = ((index >> bit) ^ 1)[:, None] == (index >> bit)[None, :]
            half = tl.where(corner, tl.dot(downcast(inverse, DTYPE), minus_n, None, PRECISION), 0.0)
            inverse = tl.dot(downcast(half, DTYPE), downcast(inverse, DTYPE), inverse, PRECISION)
    return downcast(inverse, DTYPE)


@triton.jit
def ut_transform_bwd(pairs: Tile, gram: Tile, beta: Tile, DTYPE: tl.constexpr) -> tl.tuple:
    """From ``pairs = F Z'``: the symmetric ``M`` with ``dW = M W``, and a tile whose rows sum to ``dbeta``.

    Transposing after rounding takes half the registers.
    """
    d_n = strict_lower(-pairs)
    d_gram = downcast(beta[:, None] * d_n, DTYPE)
    return d_gram + tl.trans(d_gram), d_n * gram
