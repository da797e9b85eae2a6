"""The training loop and the held-out loss."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.distributed.ranks import Ranks
from seqmix.models import param_groups
from seqmix.models.loss import IGNORED
from seqmix.training.corpus import Corpus

DEFAULT_CHECKPOINT_EVERY = 1000

_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0
_SECONDS_BETWEEN_READS = 1.0
_STEPS_BETWEEN_READS = 20  # for several ranks, which must all read at the same steps

Objective = Callable[[Tensor], Tensor]  # from windows of tokens, `[rows, seq_len + 1]`, to a loss


@dataclass(frozen=True)
class Plan:
    """What to train. `batch_size` counts the sequences of all the ranks together.

    A run in stages has a plan for each, and the `earlier_steps` of those before it, whose batches it does
    not repeat. `dtype` overrides `compute_dtype`.
    """

    steps: int
    batch_size: int
    lr: float
    seed: int
    checkpoint_every: int
    name: str = "training"
    earlier_steps: int = 0
    dtype: torch.dtype | None = None


def compute_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 on a GPU that has it, else float32. Parameters stay in float32 either way."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, weights: torch.dtype = torch.float32) -> torch.autocast:
    """Compute in `compute_dtype`, unless the weights have been given a dtype of their own."""
    narrowed = weights == torch.float32 and compute_dtype(device) == torch.bfloat16
    return torch.autocast("cuda", torch.bfloat16, enabled=narrowed)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    corpus: Corpus,
    plan: Plan,
    ranks: Ranks,
    *,
    done: int,
    checkpoint: Callable[[int, float], None],
    progress: Callable[[float], None],
    objective: Objective | None = None,
) -> float:
    """Take the steps after the first `done`, and return tokens a second.

    A step's batch and rate follow from its number, so the model and the optimiser are all the state there
    is. `checkpoint` gets the step and its loss, at each multiple of `plan.checkpoint_every` before the last.
    `progress` gets the last loss that was read, after every step.
    The speed leaves out the first step, which compiles kernels, unless there is no other.
    The default `objective` is the next token's loss. A group of the optimiser may have an `lr_scale`.
    """
    rows, first = ranks.own_rows(plan.batch_size), done + 1
    model.train()
    started = last_read = time.perf_counter()
    for step in range(first, plan.steps + 1):
        windows = corpus.sample(plan.batch_size, plan.seed, plan.earlier_steps + step, rows)
        ids = _to_device(windows, ranks.device)
        with _computing_in(plan.dtype, ranks.device):
            loss = objective(ids) if objective else _next_token_loss(model, ids, ranks, "mean")
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
        for group in optimizer.param_groups:
            group["lr"] = plan.lr * group.get("lr_scale", 1) * lr_factor(step - 1, plan.steps)
        optimizer.step()
        optimizer.zero_grad()
        # Reading the loss waits for the device, so it happens seldom, and wherever the clock needs it.
        saves = step % plan.checkpoint_every == 0 and step < plan.steps
        if saves or step in (first, plan.steps) or _is_time_to_read(step, last_read, ranks):
            value = _finite(ranks.total(loss) / ranks.size, "loss", f"at step {step}")
            if saves:
                _finite(norm, "gradient", f"at step {step}")  # or this step has ruined the weights
                checkpoint(step, value)
            last_read = time.perf_counter()
        if step == first and step < plan.steps:
            started = last_read
        progress(value)
    return max(plan.steps - first, 1) * plan.batch_size * corpus.seq_len / (last_read - started)


@torch.no_grad()
def held_out_loss(
    model: nn.Module, corpus: Corpus, batch_size: int, ranks: Ranks, dtype: torch.dtype | None = None
) -> float:
    """Return the mean loss over the held-out windows, in nats a token."""
    model.eval()
    sums = []
    for batch in _to_device(corpus.held_out, ranks.device).split(batch_size):
        filled = F.pad(batch, (0, 0, 0, -len(batch) % ranks.data_size), value=IGNORED)  # a row for each rank
        with _computing_in(dtype, ranks.device):
            sums.append(_next_token_loss(model, filled[ranks.own_rows(len(filled))], ranks, "sum"))
    mean = ranks.total(torch.stack(sums).sum()) / (len(corpus.held_out) * corpus.seq_len)
    return _finite(mean, "loss", "on the held-out text")


def make_optimizer(model: nn.Module, lr: float, fused: bool) -> torch.optim.AdamW:
    return adamw(param_groups(model, _WEIGHT_DECAY), lr, fused)


def adamw(groups: list[dict[str, Any]], lr: float, fused: bool) -> torch.optim.AdamW:
    """A group has no weight decay unless it asks for some."""
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), weight_decay=0.0, fused=fused)


def lr_factor(step: int, steps: int) -> float:
    """Rise over the first 5% of the steps, hold, and fall to 0 over the second half."""
    return min((step + 1) / (0.05 * steps), 1.0, (steps - step) / (0.5 * steps))


def _computing_in(dtype: torch.dtype | None, device: torch.device) -> AbstractContextManager[object]:
    dtype = dtype or compute_dtype(device)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


def _next_token_loss(model: nn.Module, windows: Tensor, ranks: Ranks, reduction: str) -> Tensor:
    """The loss over this rank's slice of the tokens."""
    ids, targets = windows[:, :-1].clamp(min=0), windows[:, 1:]
    tokens = ranks.own_tokens(ids.shape[1])
    losses = model(ids[:, tokens], targets=targets[:, tokens])
    return losses.mean() if reduction == "mean" else losses.sum()


def _to_device(windows: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    if device.type == "cuda":
        return windows.pin_memory().to(device, non_blocking=True).long()
    return windows.to(device).long()


def _is_time_to_read(step: int, last_read: float, ranks: Ranks) -> bool:
    if ranks.is_grouped:
        return step % _STEPS_BETWEEN_READS == 0
    return time.perf_counter() - last_read > _SECONDS_BETWEEN_READS


def _finite(x: Tensor, name: str, where: str) -> float:
    value = x.item()
    if not math.isfinite(value):
        raise FloatingPointError(f"the {name} is {value} {where}")
    return value
