"""The forward and backward passes of PaTH attention, as sequences of launches.

The backward builds the tree again rather than keep it: it is several times the size of the inputs.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from seqmix.ops.bounds import first_visible
from seqmix.ops.kernels import settings
from seqmix.ops.kernels.launch import launch, trim, widen
from seqmix.ops.kernels.path import ranges
from seqmix.ops.kernels.path.attention import Context, attend
from seqmix.ops.kernels.path.attention_backward import Rows, attend_dkv, attend_dq
from seqmix.ops.kernels.path.chunks import chunk_forward
from seqmix.ops.kernels.path.chunks_backward import chunk_backward
from seqmix.ops.kernels.path.gates import first_unpruned, gate_gradient, split_gates
from seqmix.ops.kernels.path.layout import KEYS, QUERIES, Inputs, Tree, padded_length, sizes_of, tree_rows
from seqmix.ops.kernels.path.tree import carry, join, join_backward
from seqmix.ops.kernels.settings import Setting


def new_saved(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Room for what the forward leaves to the backward: log totals, the chunks' solves, and vector lengths."""
    formats = settings.formats_for(q.dtype, k.shape[-1], v.shape[-1])
    batch, length, heads, _ = k.shape
    padded = padded_length(length)
    return (
        q.new_empty(batch * q.shape[2], padded, dtype=torch.float32),
        q.new_empty(batch * heads, padded, formats.chunk, dtype=formats.bounded),
        q.new_zeros(batch * heads, 4, dtype=torch.float32),
    )


class PathCall:
    """One call's inputs as the kernels want them, and the steps that its two passes share."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        w: Tensor,
        beta: Tensor,
        g: Tensor | None,
        scale: float,
        window: int | None,
        cu_seqlens: Tensor | None,
        prune: bool,
    ) -> None:
        self.given = q, k, v, w, beta, g
        self.scale, self.prune, self.cu_seqlens = scale, prune, cu_seqlens
        self.formats = formats = settings.formats_for(q.dtype, k.shape[-1], v.shape[-1])
        self.settings = settings.path_settings(settings.card_of(q.device), formats)
        self.sizes = sizes_of(q, k, formats)
        self.key_heads, self.query_heads = len(k) * k.shape[2], len(q) * q.shape[2]
        self.chunks = self.sizes.padded // formats.chunk
        self.constants = {"K": formats.key_size, "CHUNK": formats.chunk, "PRECISION": formats.precision}

        self.first = first_visible(self.sizes.padded, window, cu_seqlens, q.device)
        self.q, self.k, self.w = (widen(x, formats.key_size) for x in (q, k, w))
        self.v = self._as_values(v)
        self.beta = widen(beta.float())
        self.g = None if g is None else widen(g.float())

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The output, followed by ``new_saved``."""
        log_totals, inverses, longest = new_saved(*self.given[:3])
        ranges.measure(self.q, ranges.Q, longest, self.first, self.sizes)
        ranges.measure(self.k, ranges.K, longest, self.first, self.sizes)
        tree, context = self._grow(inverses, longest, solve=True)
        out = self.v.new_empty(*self.q.shape[:3], self.formats.value_size)
        setting = self.settings.attend
        streams = _streams(tree.keys, self.v, setting)
        self._attend(attend, self.query_heads, setting, tree, context, *streams, out, log_totals)
        return out[..., : self.given[2].shape[-1]].contiguous(), log_totals, inverses, longest

    def backward(
        self, d_out: Tensor, out: Tensor, log_totals: Tensor, inverses: Tensor, longest: Tensor
    ) -> list[Tensor]:
        """The gradients of q, k, v, w, beta and, if there is one, g."""
        sizes, longest, d_out = self.sizes, longest.clone(), self._as_values(d_out)
        flow = None if self.g is None else self.g.new_zeros(self.query_heads, sizes.levels + 2, sizes.padded)
        rows = Rows(log_totals, torch.empty_like(log_totals), flow)
        ranges.measure(self.v, ranges.V, longest, self.first, sizes)
        ranges.measure(
            d_out, ranges.D_OUT, longest, self.first, sizes, widen(out, d_out.shape[-1]), rows.means
        )
        d_tree, dv = self._tree_gradients(d_out, rows, inverses, longest)

        dq, dk, dw, dbeta = (torch.empty_like(x) for x in (self.q, self.k, self.w, self.beta))
        launch(
            chunk_backward,
            self.key_heads * self.chunks,
            self.settings.chunks_backward,
            *(self._inputs(longest), inverses, d_tree, dq, dk, dw, dbeta, self.scale, *sizes),
            **self.constants,
        )
        gradients = [dq, dk, dv, dw, dbeta]
        if self.g is not None and flow is not None:
            gradients.append(gate_gradient(flow, self.first, self.g, sizes))
        return [trim(dx, x) for dx, x in zip(gradients, self.given, strict=False) if x is not None]

    def _inputs(self, longest: Tensor) -> Inputs:
        return Inputs(self.q, self.k, self.w, self.beta, self.first, longest)

    def _as_values(self, x: Tensor) -> Tensor:
        """Values or their gradient with the padding cleared, since descriptors load them without a mask."""
        if self.cu_seqlens is not None:
            real = torch.arange(x.shape[1], device=x.device) < self.cu_seqlens[-1]
            x = torch.where(real[:, None, None], x, 0)
        return widen(x, self.formats.value_size)

    def _grow(self, inverses: Tensor, longest: Tensor, solve: bool) -> tuple[Tree, Context]:
        """Build the whole tree."""
        sizes, size, chunk = self.sizes, self.formats.key_size, self.formats.chunk
        totals = gates = None
        first = self.first
        if self.g is not None:
            totals, gates = split_gates(self.g, first, sizes, chunk)
            if self.prune:
                first = first_unpruned(totals, first, longest, self.scale, sizes)
        tree = Tree(
            inverses.new_empty(self.query_heads, tree_rows(sizes, chunk), size),
            inverses.new_empty(self.key_heads, tree_rows(sizes, chunk), size),
            inverses.new_empty(self.key_heads, 2 * self.chunks, size, size),
            longest.new_empty(self.query_heads, sizes.padded, chunk),
        )
        launch(
            chunk_forward,
            self.key_heads * self.chunks,
            self.settings.chunks,
            *(self._inputs(longest), totals, inverses, tree, self.scale, *sizes),
            SOLVE=solve,
            **self.constants,
        )
        # Nothing is carried past the top level's halves, so they need no product.
        setting = self.settings.join
        for level in range(sizes.levels - 2):
            programs = self.key_heads * (self.chunks >> (level + 1)) * (size // setting.tile)
            launch(
                join,
                programs,
                setting,
                tree.products,
                level,
                sizes.padded,
                TILE=setting.tile,
                **self.constants,
            )
        self._carry(tree.queries, tree.products, QUERIES)
        self._carry(tree.keys, tree.products, KEYS)
        return tree, Context(first.view(-1, sizes.padded), gates, longest)

    def _carry(self, vectors: Tensor, products: Tensor, side: tl.constexpr) -> None:
        launch(
            carry,
            len(vectors) * self.chunks,
            self.settings.carry,
            *(vectors, products, self.sizes.padded, self.sizes.levels, len(vectors) // len(products)),
            SIDE=side.value,
            **self.constants,
        )

    def _attend(
        self, function: object, heads: int, setting: Setting, tree: Tree, context: Context, *tensors: object
    ) -> None:
        launch(
            function,
            heads * self.sizes.padded // setting.tile,
            setting,
            *(tree, context, *tensors, self.scale, int(len(context.bounds) == 1), *self.sizes),
            V=self.formats.value_size,
            TILE=setting.tile,
            STEP=setting.step,
            **self.constants,
        )

    def _tree_gradients(
        self, d_out: Tensor, rows: Rows, inverses: Tensor, longest: Tensor
    ) -> tuple[Tree, Tensor]:
        """The gradients of the tree's leaves, and of v."""
        sizes, size, dtype = self.sizes, self.formats.key_size, self.formats.unbounded
        tree, context = self._grow(inverses, longest, solve=False)
        d_queries, d_keys = (
            torch.empty_like(tree.queries, dtype=dtype),
            torch.empty_like(tree.keys, dtype=dtype),
        )
        dv = torch.empty_like(self.v)

        setting = self.settings.attend_dkv
        key = torch.arange(sizes.padded, dtype=torch.int32, device=dv.device).expand_as(context.bounds)
        stops = torch.searchsorted(context.bounds, key.contiguous(), right=True, out_int32=True)
        streams = _streams(tree.queries, d_out, setting)
        by_key = context._replace(bounds=stops)
        self._attend(attend_dkv, self.key_heads, setting, tree, by_key, rows, *streams, self.v, d_keys, dv)

        setting = self.settings.attend_dq
        streams = _streams(tree.keys, self.v, setting)
        self._attend(attend_dq, self.query_heads, setting, tree, context, rows, *streams, d_out, d_queries)

        setting = self.settings.join_backward
        d_tree = Tree(d_queries, d_keys, d_keys.new_zeros(self.key_heads, 2, size, size), tree.logits)
        for level in reversed(range(sizes.levels - 1)):
            d_products = d_keys.new_empty(self.key_heads, self.chunks >> level, size, size)
            launch(
                join_backward,
                self.key_heads * (self.chunks >> level) * (size // setting.tile),
                setting,
                *(tree, d_tree, d_products, level, sizes.padded, sizes.levels, sizes.group),
                TILE=setting.tile,
                STEP=setting.step,
                **self.constants,
            )
            d_tree = d_tree._replace(products=d_products)
        return d_tree, dv


def _streams(vectors: Tensor, values: Tensor, setting: Setting) -> tuple[TensorDescriptor, TensorDescriptor]:
    """Descriptors that load one step of the tree's ``vectors``, and of one head of ``values``."""
    return (
        TensorDescriptor.from_tensor(vectors.flatten(0, 1), [setting.step, vectors.shape[-1]]),
        TensorDescriptor.from_tensor(values.flatten(2), [1, setting.step, values.shape[-1]]),
    )
