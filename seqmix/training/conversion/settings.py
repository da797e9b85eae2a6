"""The settings that decide a conversion's result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from seqmix.layers.options import check_option_names, positive_float, positive_int, whole_number
from seqmix.layers.registry import canonical_name
from seqmix.training import loop
from seqmix.training.corpus import MAX_HELD_OUT

STAGES = ("match", "distil", "train")
TARGETS = ("path", "path_fox")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The flags of `seqmix convert`, by the same names. The defaults here are those for a GPU."""

    to: str = "path"
    layers: Sequence[int] | None = None
    seq_len: int = 1024
    batch_size: int = 8
    held_out: int = MAX_HELD_OUT
    match_steps: int = 1000
    distil_steps: int = 2000
    train_steps: int = 0
    match_lr: float = 1e-3
    distil_lr: float = 1e-4
    train_lr: float = 1e-4
    dtype: str = "bfloat16"
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "to", target_type(self.to))
        checks: dict[Callable[[str, object], float], list[str]] = {
            positive_int: ["seq_len", "batch_size", "held_out"],
            whole_number: ["seed", *(f"{stage}_steps" for stage in STAGES)],
            positive_float: [f"{stage}_lr" for stage in STAGES],
        }
        for check, names in checks.items():
            for name in names:
                object.__setattr__(self, name, check(name, getattr(self, name)))
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be {' or '.join(DTYPES)}, got {self.dtype!r}")

    def steps(self, stage: str) -> int:
        return getattr(self, f"{stage}_steps")

    def plans(self, checkpoint_every: int) -> list[loop.Plan]:
        """One for each of `STAGES`, including those of no steps."""
        return [
            loop.Plan(
                self.steps(stage),
                self.batch_size,
                getattr(self, f"{stage}_lr"),
                self.seed,
                checkpoint_every,
                name=stage,
                earlier_steps=sum(map(self.steps, STAGES[:index])),
                dtype=DTYPES[self.dtype],
            )
            for index, stage in enumerate(STAGES)
        ]


def target_type(name: str) -> str:
    try:
        if (canonical := canonical_name(name)) in TARGETS:
            return canonical
    except ValueError:
        pass
    raise ValueError(f"layers can be converted to {' or '.join(TARGETS)}, got {name!r}")


def default_settings(device_type: str) -> Settings:
    if device_type == "cuda":
        return Settings()
    return Settings(seq_len=256, batch_size=1, held_out=16384, distil_steps=500, dtype="float32")


def choose_settings(device: torch.device, given: Mapping[str, Any], processes: int = 1) -> Settings:
    """Fill in the device's defaults for what is absent or None. The default batch grows to fit the ranks."""
    check_option_names("convert", given, [field.name for field in fields(Settings)])
    chosen = {name: value for name, value in given.items() if value is not None}
    chosen["dtype"] = str(chosen.get("dtype", loop.compute_dtype(device))).removeprefix("torch.")
    usual = default_settings(device.type)
    chosen.setdefault("batch_size", usual.batch_size + -usual.batch_size % processes)
    settings = replace(usual, **chosen)
    if (rows := settings.batch_size) % processes:
        raise ValueError(
            f"--batch-size must be a multiple of the number of processes, {processes}, got {rows}"
        )
    return settings
