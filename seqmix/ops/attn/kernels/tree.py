"""Growing the tree from its leaves, and the gradients of its products on the way down.

A node with halves L and R passes to the level above

    Q_R P_L'        K_L P_R        P_L P_R

so that, with ``up`` marking a gradient from above,

    dP_L = dQ_up' Q_R + dP_up P_R'        dP_R = K_L' dK_up + P_L' dP_up

The gradients of the queries and keys come down inside the attention kernels.

With ``first_key``, a chunk goes up only as far as it sees, or is seen, across a midpoint. Its rows above are
never written, in the tree or in its gradients.
"""

import triton
import triton.language as tl
from torch import Tensor

from seqmix.ops.attn.kernels.layout import (
    KEYS,
    QUERIES,
    Plan,
    Tree,
    leaf_row,
    level_row,
    next_level,
    product_at,
)
from seqmix.ops.attn.kernels.products import times
from seqmix.ops.kernels.launch import kernel
from seqmix.ops.kernels.tiles import Pointer, Scalar, Tile, block, cells, load_rows, program, store_rows


@kernel
def path_fwd_join(
    products: Pointer,
    level: Scalar,
    padded: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """``TILE`` rows of the product of one complete node of ``level``."""
    chunks = padded // CHUNK
    piece, head = program((chunks >> (level + 1)) * (K // TILE))
    node, tile = piece // (K // TILE), piece % (K // TILE)
    left = product_at(products, head, 2 * node, level, chunks, K)
    joined = times(tl.load(block(left, tile, TILE, K)), left + K * K, None, False, PRECISION)
    tl.store(block(product_at(products, head, node, level + 1, chunks, K), tile, TILE, K), joined)


@triton.jit
def _first_seen(
    first_key: Pointer, head: Scalar, chunk: Scalar, padded: Scalar, shared: Scalar, CHUNK: tl.constexpr
) -> Scalar:
    """The first chunk of keys that this chunk of queries sees, in any of a run of ``shared`` heads."""
    first = padded
    for member in range(shared):
        place = (head * shared + member) * padded + chunk * CHUNK
        first = tl.minimum(first, tl.load(first_key + place, chunk * CHUNK < padded, padded))
    return first // CHUNK


@triton.jit
def _midpoint(chunk: Scalar, level: Scalar) -> Scalar:
    return ((chunk >> level) | 1) << level


@triton.jit
def _carry(
    vectors: Pointer,
    products: Pointer,
    first_key: Pointer,
    head: Scalar,
    chunk: Scalar,
    padded: Scalar,
    levels: Scalar,
    shared: Scalar,
    SIDE: tl.constexpr,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    chunks = padded // CHUNK
    key_head = head // shared if SIDE == QUERIES else head
    row, needed = leaf_row(head, chunk, padded, levels, SIDE, CHUNK)
    tile = load_rows(vectors, row, 1, needed, K)
    if first_key is not None and SIDE == QUERIES:
        seen_from = _first_seen(first_key, head, chunk, padded, 1, CHUNK)
    for level in range(levels - 1):
        above, carried = next_level(chunk, level + 1, chunks, levels, SIDE)
        if first_key is not None and SIDE == QUERIES:
            carried &= seen_from < _midpoint(chunk, above)
        elif first_key is not None:
            carried &= _first_seen(first_key, head, _midpoint(chunk, above), padded, shared, CHUNK) <= chunk
        if carried & ((chunk >> level) % 2 == SIDE):
            sibling = product_at(products, key_head, (chunk >> level) ^ 1, level, chunks, K)
            tile = times(tile, sibling, None, SIDE == QUERIES, PRECISION).to(tile.dtype)
            store_rows(vectors, level_row(head, chunk, above, padded, levels, CHUNK), 1, needed, K, tile)


@kernel
def path_fwd_carry(
    tree: tl.tuple,
    first_key: Pointer,
    padded: Scalar,
    levels: Scalar,
    shared: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Take one chunk's queries or keys to every level that needs them. ``shared`` is the group's size."""
    piece, head = program(padded // CHUNK * (shared + 1))
    member, chunk, sizes = piece // (padded // CHUNK), piece % (padded // CHUNK), (padded, levels, shared)
    if member < shared:
        query_head = head * shared + member
        _carry(
            tree.queries, tree.products, first_key, query_head, chunk, *sizes, QUERIES, K, CHUNK, PRECISION
        )
    else:
        _carry(tree.keys, tree.products, first_key, head, chunk, *sizes, KEYS, K, CHUNK, PRECISION)


def build_tree(tree: Tree, first_key: Tensor | None, plan: Plan) -> None:
    """Fill every level from the leaves."""
    sizes, config = plan.sizes, plan.configs.fwd_join
    # Nothing is carried past the top level's halves, so they need no product.
    for level in range(sizes.levels - 2):
        programs = plan.key_heads * (plan.chunks >> (level + 1)) * (plan.formats.key_size // config.tile)
        plan.launch(path_fwd_join, programs, config, tree.products, level, sizes.padded, TILE=config.tile)
    programs = (plan.query_heads + plan.key_heads) * plan.chunks
    arguments = tree, first_key, sizes.padded, sizes.levels, sizes.group
    plan.launch(path_fwd_carry, programs, plan.configs.carry, *arguments)


@triton.jit
def _add_outer(
    total: Tile,
    a: Pointer,
    b: Pointer,
    rows: Scalar,
    DTYPE: tl.constexpr,
    LOOP_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> Tile:
    """``total + a' b`` over ``rows`` rows."""
    K: tl.constexpr = total.shape[1]
    for row in range(0, rows, LOOP_TILE):
        left = tl.load(cells(a + row * K, K, LOOP_TILE, total.shape[0])).to(DTYPE)
        total = tl.dot(
            tl.trans(left), tl.load(cells(b + row * K, K, LOOP_TILE, K)).to(DTYPE), total, PRECISION
        )
    return total


@kernel
def path_bwd_join(
    tree: tl.tuple,
    d_above: tl.tuple,
    d_products: Pointer,
    first_key: Pointer,
    query_end: Pointer,
    count: Scalar,
    above_stride: Scalar,
    level: Scalar,
    padded: Scalar,
    levels: Scalar,
    shared: Scalar,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
    TILE: tl.constexpr,
    LOOP_TILE: tl.constexpr,
) -> None:
    """``TILE`` rows of dP_L or dP_R, for one complete half of ``level``.

    ``d_products`` has room for ``count`` halves of each head, and ``d_above.products`` holds the level above.
    """
    DTYPE: tl.constexpr = d_products.dtype.element_ty
    chunks = padded // CHUNK
    halves = chunks >> level
    piece, head = program(halves * (K // TILE))
    half, corner = piece // (K // TILE), piece % (K // TILE) * TILE
    # The other half of the node holds the vectors that this product carried.
    other = (half ^ 1) << level
    rows = tl.minimum(1 << level, chunks - other) * CHUNK
    sibling = product_at(tree.products, head, half ^ 1, level, chunks, K)
    d_up = d_above.products + head * above_stride + (half // 2).to(tl.int64) * (K * K)
    has_above = level < levels - 2  # The top level's halves have no product.

    total = tl.zeros([TILE, K], tl.float32)
    if half % 2 == 0:
        above, carried = next_level(other, level + 1, chunks, levels, QUERIES)
        for member in range(tl.where(carried, shared, 0)):
            query_head, seeing = head * shared + member, rows
            if query_end is not None:
                stop = tl.load(query_end + query_head * padded + _midpoint(other, above) * CHUNK - 1)
                seeing = tl.minimum(rows, (tl.cdiv(stop, CHUNK) - other) * CHUNK)
            d_carried = d_above.queries + level_row(query_head, other, above, padded, levels, CHUNK) * K
            vectors = tree.queries + level_row(query_head, other, level, padded, levels, CHUNK) * K
            total = _add_outer(total, d_carried + corner, vectors, seeing, DTYPE, LOOP_TILE, PRECISION)
        if (half + 1 < halves) & has_above:
            total = times(tl.load(cells(d_up + corner * K, K, TILE, K)), sibling, total, True, PRECISION)
    else:
        above, carried = next_level(other, level + 1, chunks, levels, KEYS)
        if first_key is not None:
            first = _first_seen(first_key, head, _midpoint(other, above), padded, shared, CHUNK)
            hidden = tl.maximum(first - other, 0)
            other, rows = other + hidden, rows - hidden * CHUNK
        d_carried = d_above.keys + level_row(head, other, above, padded, levels, CHUNK) * K
        vectors = tree.keys + level_row(head, other, level, padded, levels, CHUNK) * K
        total = _add_outer(
            total, vectors + corner, d_carried, tl.where(carried, rows, 0), DTYPE, LOOP_TILE, PRECISION
        )
        total = _add_outer(
            total, sibling + corner, d_up, tl.where(has_above, K, 0), DTYPE, LOOP_TILE, PRECISION
        )
    tl.store(cells(d_products + ((head * count + half) * K + corner) * K, K, TILE, K), total)


def leaf_gradients(
    tree: Tree, d_tree: Tree, first_key: Tensor | None, query_end: Tensor | None, plan: Plan, *, is_kept: bool
) -> Tree:
    """``d_tree`` with ``[B * H, chunks, K, K]`` for its products: the gradients of those of the leaves.

    Unless the tree ``is_kept``, every other level overwrites the products above it, which saves memory.
    """
    assert tree.products is not None
    sizes, size, config = plan.sizes, plan.formats.key_size, plan.configs.bwd_join
    if sizes.levels == 1:  # Nothing is carried.
        return d_tree._replace(products=d_tree.keys.new_zeros(plan.key_heads, 2, size, size))
    above = d_tree.keys  # a stand-in, which the first launch does not read
    for level in reversed(range(sizes.levels - 1)):
        halves, dtype = plan.chunks >> level, d_tree.keys.dtype
        if level % 2 == 0 and not is_kept and tree.products.itemsize == dtype.itemsize:
            d_products = tree.products.view(dtype)[:, -halves:]
        else:
            d_products = d_tree.keys.new_empty(plan.key_heads, halves, size, size)
        plan.launch(
            path_bwd_join,
            plan.key_heads * halves * (size // config.tile),
            config,
            *(tree, d_tree._replace(products=above), d_products, first_key, query_end),
            *(d_products.stride(0) // size**2, above.stride(0)),
            *(level, sizes.padded, sizes.levels, sizes.group),
            TILE=config.tile,
            LOOP_TILE=config.loop_tile,
        )
        above = d_products
    return d_tree._replace(products=above)
