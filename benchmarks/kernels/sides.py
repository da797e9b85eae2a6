"""The implementations being compared, each called as its own layer calls it."""

import functools
import os
from abc import ABC, abstractmethod
from pkgutil import resolve_name

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from benchmarks.kernels.rows import Row
from seqmix import ops
from seqmix.testing.accuracy import LINEAR_OPS, Tensors

# The function for each op, and the options that its layer passes.
_FLA_CHUNKED = {
    "kda": ("chunk_kda", {"state_v_first": True}),
    "gated_deltanet2": ("gdn2.chunk_gdn2", {}),
    "gla": ("chunk_gla", {"state_v_first": True}),
    "mamba2": ("chunk_simple_gla", {"state_v_first": True}),
}
_CUDNN = {"delta_rule": "gated_delta_net", "kda": "kimi_delta_attention"}


class Side(ABC):
    """One implementation. Only `forward` and its backward are timed."""

    ours = False
    uses_triton = False
    uses_tilelang = False
    plain_attention = False
    """Whether it leaves out the reflections, and so is judged against PaTH with beta = 0."""

    def unsupported(self, row: Row) -> str | None:
        """Why this side cannot run `row`, if it cannot."""
        return None

    def convert(self, row: Row, inputs: Tensors) -> Tensors:
        """The inputs that this side takes, in its own form. Gradients flow back through this step."""
        return inputs

    @abstractmethod
    def forward(self, row: Row, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
        """The output, as `[batch, time, heads, dim]`."""


class Seqmix(Side):
    ours = True

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.uses_triton = backend == "triton"

    def forward(self, row: Row, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
        if row.op == "gated_deltanet2":
            q, k, v, g, b, w = (inputs[name] for name in "qkvgbw")
            inputs = {"q": q, "k": k, "v": w * v, "g": g, "erase": b * k}
        if row.op in LINEAR_OPS:
            return getattr(ops, LINEAR_OPS[row.op])(**inputs, cu_seqlens=cu_seqlens, backend=self.backend)[0]
        return ops.path_attention(
            **inputs, window=row.window, prune=row.prune, cu_seqlens=cu_seqlens, backend=self.backend
        )


class Fla(Side):
    """flash-linear-attention. It has no pruning, so it runs a pruned row in full."""

    uses_triton = True

    def unsupported(self, row: Row) -> str | None:
        return "no window" if row.window else None

    def convert(self, row: Row, inputs: Tensors) -> Tensors:
        if row.op == "path_attention" and row.gate:
            # Its PaTH kernels multiply the gate by the logits' scale.
            return inputs | {"g": inputs["g"] * row.head_dim**0.5}
        if row.op == "delta_rule" and not row.gate:
            return inputs | {"beta": inputs["beta"].to(inputs["v"].dtype)}
        return inputs

    def forward(self, row: Row, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
        from fla.ops import chunk_delta_rule, chunk_gated_delta_rule, parallel_path_attn

        if row.op == "path_attention":
            return parallel_path_attn(**inputs, cu_seqlens=cu_seqlens)[0]
        if row.op in _FLA_CHUNKED:
            name, options = _FLA_CHUNKED[row.op]
            return resolve_name(f"fla.ops.{name}")(**inputs, cu_seqlens=cu_seqlens, **options)[0]
        if not row.gate:
            return chunk_delta_rule(**inputs, cu_seqlens=cu_seqlens)[0]
        # Otherwise it hands the call to FlashQLA, which is a side of its own.
        os.environ["FLA_FLASH_QLA"] = "0"
        return chunk_gated_delta_rule(**inputs, cu_seqlens=cu_seqlens, state_v_first=True)[0]


class FlashQla(Side):
    uses_tilelang = True

    def unsupported(self, row: Row) -> str | None:
        if row.op != "delta_rule" or not row.gate or row.head_dim != 128:
            return "only the gated delta rule at head size 128"
        return None

    def forward(self, row: Row, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
        from flash_qla import chunk_gated_delta_rule

        return chunk_gated_delta_rule(**inputs, cu_seqlens=cu_seqlens)[0]


class Cudnn(Side):
    """cuDNN's gated delta rule and KDA, which take every batch packed."""

    def unsupported(self, row: Row) -> str | None:
        if row.op not in _CUDNN or not row.gate or row.head_dim != 128 or row.heads != row.key_heads:
            return "only the gated delta rule and KDA, at head size 128 and without grouped heads"
        return None

    def forward(self, row: Row, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
        if cu_seqlens is None:
            cu_seqlens = _whole_rows(row, inputs["v"].device)
        packed = {name: x.flatten(0, 1) for name, x in inputs.items()}
        out, _ = resolve_name(f"cudnn.linear_attention:{_CUDNN[row.op]}")(**packed, cu_seqlens=cu_seqlens)
        return out.unflatten(0, (row.batch, row.length))


@functools.cache
def _whole_rows(row: Row, device: torch.device) -> Tensor:
    return torch.arange(row.batch + 1, dtype=torch.int32, device=device) * row.length


class Sdpa(Side):
    """Plain causal attention: PaTH without its position encoding, and so the floor on its time."""

    plain_attention = True

    def __init__(self, backend: SDPBackend) -> None:
        self.backend = backend

    def unsupported(self, row: Row) -> str | None:
        if row.op != "path_attention" or row.gate or row.window or row.documents:
            return "only dense attention without a gate"
        return None

    def convert(self, row: Row, inputs: Tensors) -> Tensors:
        return {name: inputs[name].transpose(1, 2) for name in "qkv"}

    def forward(self, row: Row, inputs: Tensors, cu_seqlens: Tensor | None) -> Tensor:
        with sdpa_kernel(self.backend):
            out = scaled_dot_product_attention(
                inputs["q"], inputs["k"], inputs["v"], is_causal=True, enable_gqa=row.heads != row.key_heads
            )
        return out.transpose(1, 2)


SIDES: dict[str, Side] = {
    "seqmix": Seqmix("triton"),
    "seqmix-torch": Seqmix("torch"),
    "fla": Fla(),
    "flashqla": FlashQla(),
    "cudnn": Cudnn(),
    "sdpa": Sdpa(SDPBackend.CUDNN_ATTENTION),
    "sdpa-flash": Sdpa(SDPBackend.FLASH_ATTENTION),
}
DEFAULT_SIDES = ("seqmix", "fla", "sdpa")
