"""Where a command runs, whether it fits, and which backends it gets there."""

import psutil
import torch
from torch import nn

from seqmix.layers import SequenceMixer
from seqmix.models import HybridConfig
from seqmix.models.loss import MAX_LOGITS
from seqmix.training import loop


def pick_device(name: str | None) -> torch.device:
    """Return the device called `name` if this machine has it. By default, a CUDA GPU or else the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    present = ["cpu"]
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        present += [
            accelerator.type,
            *(f"{accelerator.type}:{i}" for i in range(torch.accelerator.device_count())),
        ]
    if name not in present:
        raise ValueError(f"there is no device {name!r} here; choose from {', '.join(present)}")
    return torch.device(name)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"cpu (threads: {torch.get_num_threads()})" if device.type == "cpu" else str(device)


def check_memory(device: torch.device, least_bytes: int, *, flags: str) -> None:
    """Refuse sizes that cannot fit. On a CPU they would end with the process killed, not with an error."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    else:
        total = psutil.virtual_memory().total + psutil.swap_memory().total
    if least_bytes > total:
        raise ValueError(
            f"this run needs at least {least_bytes / 2**30:,.1f} GiB of memory, and {device} has "
            f"{total / 2**30:,.1f}; lower {flags}"
        )


def check_training_fits(config: HybridConfig, device: torch.device, *, tokens: int, shards: int) -> None:
    """Lower bounds that need no model: they leave out the mixers. `tokens` are one rank's in a step."""
    hidden, inner = config.hidden_size, config.intermediate_size or 0
    parameters, model_flags = 3 * hidden * inner * config.num_layers, "--hidden-size or --num-layers"
    check_memory(torch.device("cpu"), 4 * parameters, flags=model_flags)  # where it is built
    check_memory(device, 16 * parameters // shards, flags=model_flags)  # with gradients and AdamW's moments
    saved = loop.compute_dtype(device).itemsize * (4 * hidden + 3 * inner) * config.num_layers
    logits = min(tokens * config.vocab_size, MAX_LOGITS)
    check_memory(device, tokens * saved + 4 * logits, flags="--batch-size or --seq-len")


def describe_backends(model: nn.Module, device: torch.device, dtype: torch.dtype | None = None) -> str:
    """Name the backend of each op, or raise `ValueError` if a layer insists on one that cannot run."""
    dtype = dtype or loop.compute_dtype(device)
    by_op = {
        op: backend
        for layer in model.modules()
        if isinstance(layer, SequenceMixer)
        for op, backend in layer.backends(device, dtype).items()
    }
    if len(set(by_op.values())) == 1:
        return next(iter(by_op.values()))
    return ", ".join(f"{backend} for {op}" for op, backend in by_op.items())
