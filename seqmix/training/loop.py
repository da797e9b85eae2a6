"""The training loop and the held-out loss."""

import math
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from seqmix.training.corpus import Corpus

_WEIGHT_DECAY = 0.1
_MAX_GRADIENT_NORM = 1.0
_SECONDS_BETWEEN_READS = 1.0


def compute_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 on a GPU that has it, else float32. Parameters stay in float32 either way."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0):
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, weights: torch.dtype = torch.float32) -> torch.autocast:
    """Compute in `compute_dtype`, unless the weights have been given a dtype of their own."""
    narrowed = weights == torch.float32 and compute_dtype(device) == torch.bfloat16
    return torch.autocast("cuda", torch.bfloat16, enabled=narrowed)


def train(model: nn.Module, corpus: Corpus, *, steps: int, batch_size: int, lr: float, seed: int) -> float:
    """Train `model` on the corpus's device, and return tokens a second.

    The rate leaves out the first step, which compiles kernels, unless there is no other.
    """
    device = corpus.train.device
    optimizer = make_optimizer(model, lr, fused=device.type in ("cpu", "cuda"))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: lr_factor(step, steps))
    generator = torch.Generator(device).manual_seed(seed)
    model.train()
    started = last_read = time.perf_counter()
    with tqdm(range(steps), desc="training", unit="step", mininterval=0.5, dynamic_ncols=True) as bar:
        for step in bar:
            loss = next_byte_loss(model, corpus.sample(batch_size, generator))
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), _MAX_GRADIENT_NORM)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            # Reading the loss waits for the device, so it happens seldom, and wherever the clock needs it.
            if step in (0, steps - 1) or time.perf_counter() - last_read > _SECONDS_BETWEEN_READS:
                bar.set_postfix_str(f"loss {_finite(loss, f'at step {step + 1}'):.3f}", refresh=False)
                last_read = time.perf_counter()
            if step == 0 and steps > 1:
                started = last_read
    return max(steps - 1, 1) * batch_size * (corpus.held_out.shape[1] - 1) / (last_read - started)


@torch.no_grad()
def held_out_loss(model: nn.Module, corpus: Corpus, batch_size: int) -> float:
    """Return the mean loss over the held-out windows, in nats a byte."""
    model.eval()
    sums = [len(batch) * next_byte_loss(model, batch) for batch in corpus.held_out.split(batch_size)]
    return _finite(torch.stack(sums).sum() / len(corpus.held_out), "on the held-out text")


def next_byte_loss(model: nn.Module, windows: Tensor) -> Tensor:
    ids = windows.long()
    with autocast(ids.device):
        logits = model(ids[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten())


def make_optimizer(model: nn.Module, lr: float, fused: bool) -> torch.optim.AdamW:
    """AdamW that decays matrices and filters, but no vector and nothing marked as exempt."""
    decayed: list[Tensor] = []
    exempt: list[Tensor] = []
    for parameter in model.parameters():
        is_exempt = parameter.ndim < 2 or getattr(parameter, "_no_weight_decay", False)
        (exempt if is_exempt else decayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": _WEIGHT_DECAY}, {"params": exempt, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), fused=fused)


def lr_factor(step: int, steps: int) -> float:
    """Rise over the first 5% of the steps, hold, and fall to 0 over the second half."""
    return min((step + 1) / (0.05 * steps), 1.0, (steps - step) / (0.5 * steps))


def _finite(loss: Tensor, where: str) -> float:
    value = loss.item()
    if not math.isfinite(value):
        raise FloatingPointError(f"the loss is {value} {where}; try a lower --lr")
    return value
