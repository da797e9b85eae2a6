"""Causal attention with a learned bias, or of a row's last tokens alone, on torch's FlexAttention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# On shorter rows plain PyTorch takes little memory, and saves a compilation.
MIN_TOKENS = 1025

_MASK_BLOCK = 128

# A bias's look-ups take shared memory and registers that the default tiles do not leave.
_TILES = {
    **dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_N1", "BLOCK_M2"), 64),
    **dict.fromkeys(("BLOCK_M1", "BLOCK_N2"), 32),
    "num_stages": 1,
    "num_warps": 4,
}


def applies(q: Tensor, v: Tensor, backend: str) -> bool:
    """Its backward adds up the bias's gradient in no fixed order, so deterministic mode leaves it out."""
    return (
        q.is_cuda
        and backend in ("auto", "triton")
        and q.dtype != torch.float64
        and len(q) > 0
        and q.shape[1] >= MIN_TOKENS
        and all(16 <= x.shape[3] <= 256 for x in (q, v))
        and not torch.are_deterministic_algorithms_enabled()
    )


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    first: Tensor,
    bias: Callable[..., Tensor] | None,
    scale: float,
    sinks: Tensor | None,
    softcap: float | None,
) -> Tensor:
    """The queries are the last tokens'. Query `t` sees from `first[t]`, which never falls, to itself."""
    from torch.nn.attention import flex_attention as flex  # It is slow to import.

    start = first.new_full((), k.shape[1] - q.shape[1], dtype=torch.int32)  # An int would be compiled in.

    def score_mod(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        capped = score if softcap is None else softcap * torch.tanh(score / softcap)
        token = start + query
        return capped if bias is None else capped + bias(row, token, head, (token - key).clamp(min=0))

    def mask_mod(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= start + query) & (key >= first[query])

    lengths = q.shape[1], k.shape[1]
    mask = flex.BlockMask.from_kv_blocks(
        *_key_blocks(first, k.shape[1]), BLOCK_SIZE=_MASK_BLOCK, mask_mod=mask_mod, seq_lengths=lengths
    )
    attend: Any = flex.flex_attention if torch.compiler.is_compiling() else _compiled
    out, extra = attend(
        *(x.transpose(1, 2) for x in (q, k, v)),
        score_mod=score_mod,
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        kernel_options=None if bias is None else dict(_TILES),
        return_aux=flex.AuxRequest(lse=True),
    )
    if sinks is not None:
        out = (out * (extra.lse - sinks[:, None]).sigmoid()[..., None]).to(v.dtype)
    return out.transpose(1, 2)


def _key_blocks(first: Tensor, keys: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each block of queries, the count and the list of key blocks that it sees in part, and in full."""
    query, key = (torch.arange(0, count, _MASK_BLOCK, device=first.device) for count in (len(first), keys))
    last, start = (query + _MASK_BLOCK).clamp(max=len(first)) - 1, keys - len(first)
    touched = (key <= start + last[:, None]) & (key + _MASK_BLOCK > first[query, None])
    full = (key + _MASK_BLOCK <= start + query[:, None]) & (key >= first[last, None])
    blocks = [x[None, None].int() for x in (touched & ~full, full)]
    counts = [x.sum(3, dtype=torch.int32) for x in blocks]
    lists = [x.argsort(dim=3, descending=True, stable=True).int() for x in blocks]
    return counts[0], lists[0], counts[1], lists[1]


def _compiled(*args: Any, **keywords: Any) -> Any:
    """Uncompiled, it would hold every logit. Each bias, dtype and mode counts toward the limit."""
    function = _compile()
    with torch._dynamo.config.patch(recompile_limit=256):
        return function(*args, **keywords)


@functools.cache
def _compile() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True)
