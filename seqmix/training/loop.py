"""The training loop and the held-out loss."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqmix.distributed.ranks import Ranks
from seqmix.models import HybridLM, param_groups
from seqmix.models.loss import IGNORED
from seqmix.training.corpus import Corpus

DEFAULT_CHECKPOINT_EVERY = 1000

_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0
_SECONDS_BETWEEN_READS = 1.0
_STEPS_BETWEEN_READS = 20  # for several ranks, which must all read at the same steps

Objective = Callable[[Tensor], Tensor]  # from windows of tokens, `[rows, seq_len + 1]`, to a loss
Recorder = Callable[[int, Mapping[str, float]], None]  # takes a step and some of its metrics


@dataclass(frozen=True)
class Plan:
    """What to train. `batch_size` counts the sequences of all the ranks together.

    A run in stages has a plan for each, and the `earlier_steps` of those before it, whose batches it does
    not repeat. `dtype` overrides `compute_dtype`. Each rank takes its rows in `micro_batches` passes.
    """

    steps: int
    batch_size: int
    lr: float
    seed: int
    checkpoint_every: int
    name: str = "training"
    earlier_steps: int = 0
    dtype: torch.dtype | None = None
    micro_batches: int = 1
    eval_every: int | None = None


def compute_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 on a GPU that has it, else float32. Parameters stay in float32 either way."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, dtype: torch.dtype | None = None) -> AbstractContextManager[object]:
    """Compute in `dtype`, by default `compute_dtype`."""
    dtype = dtype or compute_dtype(device)
    return nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)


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
    record: Recorder = lambda step, metrics: None,
) -> float:
    """Take the steps after the first `done`, and return tokens a second.

    A step's batch, rate and random numbers follow from its number, so the model and the optimiser are all
    the state there is. `checkpoint` gets the step and its loss, at each multiple of `plan.checkpoint_every`
    before the last. `progress` gets the last loss that was read, after every step. `record` gets each step's
    metrics by the next checkpoint, and likewise the held-out loss at each multiple of `plan.eval_every`.
    The speed leaves out evaluation, and the first step, which compiles kernels, unless there is no other.
    The default `objective` is the next token's loss. A group of the optimiser may have an `lr_scale`.
    """
    first, losses, norms = done + 1, [], []
    model.train()
    started = last_read = time.perf_counter()
    for step in range(first, plan.steps + 1):
        losses.append(_backward(model, corpus, plan, ranks, step, objective))
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM))
        for group in optimizer.param_groups:
            group["lr"] = plan.lr * group.get("lr_scale", 1) * lr_factor(step - 1, plan.steps)
        optimizer.step()
        optimizer.zero_grad()
        # Reading the loss waits for the device, so it happens seldom, and wherever the clock needs it.
        saves, evaluates = (
            every and step % every == 0 and step < plan.steps
            for every in (plan.checkpoint_every, plan.eval_every)
        )
        if saves or evaluates or step in (first, plan.steps) or _is_time_to_read(step, last_read, ranks):
            for at, (loss, norm) in enumerate(_read(losses, norms, ranks), start=step + 1 - len(losses)):
                record(at, {"loss": loss, "grad_norm": norm, "lr": plan.lr * lr_factor(at - 1, plan.steps)})
            losses, norms = [], []
            _finite(loss, "loss", f"at step {step}")
            if evaluates:
                paused = time.perf_counter()
                held_out = held_out_loss(
                    model, corpus, plan.batch_size // plan.micro_batches, ranks, plan.dtype
                )
                record(step, {"held_out_loss": held_out})
                model.train()
                started += time.perf_counter() - paused
            if saves:
                _finite(norm, "gradient", f"at step {step}")  # or this step has ruined the weights
                checkpoint(step, loss)
            last_read = time.perf_counter()
        if step == first and step < plan.steps:
            started = last_read
        progress(loss)
    return max(plan.steps - first, 1) * plan.batch_size * corpus.seq_len / (last_read - started)


@torch.no_grad()
def held_out_loss(
    model: nn.Module, corpus: Corpus, batch_size: int, ranks: Ranks, dtype: torch.dtype | None = None
) -> float:
    """Return the mean loss over the held-out windows, in nats a token."""
    model.eval()
    sums = []
    for batch in corpus.held_out.split(batch_size):
        filled = F.pad(batch.long(), (0, 0, 0, -len(batch) % ranks.data_size), value=IGNORED)  # for each rank
        # A compiled model would compile again for this mode, and for the last batch.
        with autocast(ranks.device, dtype), torch.compiler.set_stance("force_eager"):
            sums.append(_token_losses(model, corpus, filled[ranks.own_rows(len(filled))], ranks).sum())
    mean = ranks.total(torch.stack(sums).sum()).item() / (len(corpus.held_out) * corpus.seq_len)
    return _finite(mean, "loss", "on the held-out text")


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


@contextmanager
def compiled(model: HybridLM) -> Iterator[None]:
    """Compile each block in place, so that equal blocks share a graph and the weights keep their names.

    Shapes are static, or a step's graph would depend on earlier steps, and so on where the run resumed.
    """
    for block in model.layers:
        block.compile(dynamic=False)
    graphs = 16 * len(model.layers)  # All blocks count as one function, which `--pack` gives several shapes.
    with torch._dynamo.config.patch(recompile_limit=graphs, accumulated_recompile_limit=max(graphs, 256)):
        yield


def make_optimizer(model: nn.Module, lr: float, fused: bool) -> torch.optim.AdamW:
    return adamw(param_groups(model, _WEIGHT_DECAY), lr, fused)


def adamw(groups: list[dict[str, Any]], lr: float, fused: bool) -> torch.optim.AdamW:
    """A group has no weight decay unless it asks for some."""
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), weight_decay=0.0, fused=fused)


def lr_factor(step: int, steps: int) -> float:
    """Rise over the first 5% of the steps, hold, and fall to 0 over the second half."""
    return min((step + 1) / (0.05 * steps), 1.0, (steps - step) / (0.5 * steps))


def _backward(
    model: nn.Module, corpus: Corpus, plan: Plan, ranks: Ranks, step: int, objective: Objective | None
) -> Tensor:
    """Add up the gradient of this rank's rows of a step, and return their loss."""
    step, device, losses = plan.earlier_steps + step, ranks.device, []
    parts = corpus.sample(plan.batch_size, plan.seed, step, ranks.own_rows(plan.batch_size))
    with _seeded(device, [plan.seed, step, ranks.rank]):
        for number, windows in enumerate(parts.chunk(plan.micro_batches), start=1):
            # DDP averages the gradients once. FSDP2 does so in each pass, or it would hold them whole.
            with getattr(model, "no_sync", nullcontext)() if number < plan.micro_batches else nullcontext():
                with autocast(device, plan.dtype):
                    if objective:
                        loss = objective(_to_device(windows, device))
                    else:
                        loss = _token_losses(model, corpus, windows, ranks).mean()
                (loss / plan.micro_batches).backward()
            losses.append(loss.detach())
    return torch.stack(losses).mean()


@contextmanager
def _seeded(device: torch.device, key: list[int]) -> Iterator[None]:
    """For a type that draws random numbers, as dropout does."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(np.random.SeedSequence(key).generate_state(1).item())
        yield


def _token_losses(model: nn.Module, corpus: Corpus, windows: Tensor, ranks: Ranks) -> Tensor:
    """The losses of this rank's slice of the tokens."""
    *whole, boundaries = corpus.batch(windows.long())
    ids, targets = (_to_device(x[:, ranks.own_tokens(x.shape[1])], ranks.device) for x in whole)
    cu_seqlens = None if boundaries is None else _to_device(boundaries, ranks.device)
    return model(ids.clamp(min=0), targets=targets, cu_seqlens=cu_seqlens)


def _read(losses: list[Tensor], norms: list[Tensor], ranks: Ranks) -> Iterator[tuple[float, float]]:
    """Some steps' mean losses and gradient norms. Under FSDP2 a norm is a DTensor."""
    whole: Any = torch.stack(norms)
    whole = whole.full_tensor() if hasattr(whole, "full_tensor") else whole
    return zip((ranks.total(torch.stack(losses)) / ranks.size).tolist(), whole.tolist(), strict=True)


def _to_device(windows: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU does not wait for the work that is queued there."""
    if device.type == "cuda":
        return windows.contiguous().pin_memory().to(device, non_blocking=True).long()
    return windows.to(device).long()


def _is_time_to_read(step: int, last_read: float, ranks: Ranks) -> bool:
    if ranks.is_grouped:
        return step % _STEPS_BETWEEN_READS == 0
    return time.perf_counter() - last_read > _SECONDS_BETWEEN_READS


def _finite(value: float, name: str, where: str) -> float:
    if not math.isfinite(value):
        raise FloatingPointError(f"the {name} is {value} {where}")
    return value
