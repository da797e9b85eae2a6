"""Where a command runs, and which backends it gets there."""

import torch

from seqmix.layers import SequenceMixer
from seqmix.models import HybridLM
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


def describe_backends(model: HybridLM, device: torch.device, dtype: torch.dtype | None = None) -> str:
    """Name the backend of each op, or raise `ValueError` if a layer insists on one that cannot run."""
    dtype = dtype or loop.compute_dtype(device)
    by_op = {
        op: backend
        for layer in model.modules()
        if isinstance(layer, SequenceMixer)
        for op, backend in layer._backends(device, dtype).items()
    }
    if len(set(by_op.values())) == 1:
        return next(iter(by_op.values()))
    return ", ".join(f"{backend} for {op}" for op, backend in by_op.items())
