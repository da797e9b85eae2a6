"""The output layer and the cross-entropy in one step, which never holds the logits of a large batch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqmix.layers.precision import autocast, no_autocast, upcast

#: The target of a token that has no loss.
IGNORED = -100
#: The most logits that exist at once: 512 MiB in float32, or 894 tokens of a vocabulary of 150,000.
MAX_LOGITS = 2**27


def token_losses(hidden: Tensor, head: nn.Module, targets: Tensor, vocab_size: int) -> Tensor:
    """The cross-entropy of `head(hidden)` for each of the `targets`, in float32 or wider."""
    rows, flat = hidden.flatten(0, -2), targets.flatten().long()
    chunk = max(1, MAX_LOGITS // vocab_size)
    if len(rows) <= chunk:
        losses = _from_logits(rows, head, flat)
    elif hasattr(F, "linear_cross_entropy") and _is_plain_linear(head):  # torch 2.13
        losses = _fused(rows, head.weight, flat, chunk)  # type: ignore[arg-type]
    else:
        pieces = zip(rows.split(chunk), flat.split(chunk), strict=True)
        losses = torch.cat([checkpoint(_from_logits, x, head, y, use_reentrant=False) for x, y in pieces])
    return losses.view(targets.shape)


def _from_logits(rows: Tensor, head: nn.Module, targets: Tensor) -> Tensor:
    logits = upcast(head(rows))
    return F.cross_entropy(logits, targets.to(logits.device), reduction="none")


def _fused(rows: Tensor, weight: Tensor, targets: Tensor, chunk: int) -> Tensor:
    """Token by token, because torch would round a sum or a mean to the dtype of the inputs."""
    rows, weight = autocast(rows), autocast(weight)  # the op has no rule of its own
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=chunk)
    with no_autocast(rows.device):
        return upcast(F.linear_cross_entropy(rows, weight, targets, reduction="none", options=options))


def _is_plain_linear(head: nn.Module) -> bool:
    """Adapters, sharding and offloading all act when the module is called, which the fused op never does."""
    is_hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
    return type(head) is nn.Linear and head.bias is None and not is_hooked
