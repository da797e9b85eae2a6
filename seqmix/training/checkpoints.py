"""The checkpoints of a run, in `checkpoints/step-N` under its folder.

The ranks write into `.saving`. Once all of that is on the disk, one rename makes it `step-N`, and only then
is the earlier checkpoint removed. So whenever the run is killed, the highest `step-N` is whole.
"""

import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from seqmix.distributed.ranks import Ranks
from seqmix.layers.options import positive_int
from seqmix.models import HybridConfig, HybridLM, storage

FORMAT_VERSION = 1

FOLDER, _RECORD = "checkpoints", "run.json"
_STAGED, _DISCARDED = ".saving", ".discarded"
_DIGESTS = {"text": "other --text", "teacher": "another MODEL", "tokens": "another tokenizer"}


@dataclass(frozen=True)
class Checkpoint:
    """A stored step. `settings` are the flags that decide the losses, with digests for text and weights.

    `results` are the figures that the run had measured by then.
    """

    path: Path
    step: int
    config: HybridConfig
    settings: Mapping[str, Any]
    results: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def latest(cls, out: Path) -> Self | None:
        steps = _stored_steps(out / FOLDER)
        return cls._read(steps[-1]) if steps else None

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            record = storage.read_json(path / _RECORD)
            version = positive_int("format_version", record["format_version"])
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"format_version is {version}, but this seqmix reads up to {FORMAT_VERSION}: "
                    "upgrade seqmix"
                )
            config = HybridConfig.from_dict(record["config"])
            step = positive_int("step", record["step"])
            return cls(path, step, config, dict(record["settings"]), dict(record.get("results", {})))
        except KeyError as error:
            raise ValueError(f"cannot load {path / _RECORD}: it lacks {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {path / _RECORD}: {error}") from error

    @property
    def is_final(self) -> bool:
        return self.step == self.settings.get("steps")

    def restore(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        from seqmix.distributed import state

        if optimizer is None:
            state.read_weights(self.path, model)
        else:
            state.read(self.path, model, optimizer)

    def to_model(self) -> HybridLM:
        model = HybridLM(self.config)
        self.restore(model)
        return model


@dataclass(frozen=True)
class Checkpoints:
    """Where a run keeps its checkpoints. Every rank must call each method."""

    out: Path
    config: HybridConfig
    settings: Mapping[str, Any]
    ranks: Ranks

    def starting_point(self, resume: bool) -> Checkpoint | None:
        """Return the checkpoint to go on from, or None to start afresh. Another run's work is never lost."""
        if (self.out / FOLDER).exists():
            storage.check_destination(self.out / FOLDER)
        found = Checkpoint.latest(self.out)
        if not self.ranks.agree(found and found.step):
            raise ValueError(
                f"the ranks find different checkpoints in {self.out}; they must share the folder"
            )
        if found is None:
            return None
        if resume:
            self._check_same_run(found)
            return found
        if not found.is_final:
            raise FileExistsError(
                f"{self.out} holds an unfinished run, at step {found.step:,}; add --resume to go on with it, "
                f"or delete {found.path.parent} to start again"
            )
        return None

    def clear(self) -> None:
        """Remove a finished run's checkpoint, which would hide those of a new run."""
        if self.ranks.is_leader:
            self._discard(_stored_steps(self.out / FOLDER))

    def save(
        self, step: int, model: nn.Module, optimizer: Optimizer, results: Mapping[str, float] | None = None
    ) -> None:
        from seqmix.distributed import state

        folder = self.out / FOLDER
        staged = folder / _STAGED
        if self.ranks.is_leader:
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir(parents=True)
        self.ranks.wait()
        state.write(staged, model, optimizer)
        if self.ranks.is_leader:
            state.check_complete(staged)
            record = {
                "format_version": FORMAT_VERSION,
                "step": step,
                "settings": self.settings,
                "results": results or {},
                "config": self.config.to_dict(),
            }
            (staged / _RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
            for path in (staged / _RECORD, staged):
                storage.flush(path)
            earlier = _stored_steps(folder)
            os.replace(staged, folder / f"step-{step}")
            for path in (folder, self.out):
                storage.flush(path)
            self._discard(earlier)
        self.ranks.wait()

    def _check_same_run(self, found: Checkpoint) -> None:
        if "teacher" in found.settings and "teacher" not in self.settings:
            raise FileExistsError(f"{self.out} holds a run of `seqmix convert`; choose another folder")
        changes = [
            _DIGESTS.get(name) or f"--{name.replace('_', '-')} {found.settings.get(name)}"
            for name, value in self.settings.items()
            if found.settings.get(name) != value
        ]
        if _DIGESTS["text"] in changes and _DIGESTS["tokens"] in changes:
            changes.remove(_DIGESTS["tokens"])  # other text has other tokens
        if changes:
            raise ValueError(
                f"{found.path} was trained with {', '.join(changes)}; resume with the same, "
                "or choose another folder"
            )

    def _discard(self, paths: list[Path]) -> None:
        """Rename first, so that a half-deleted checkpoint never has a checkpoint's name."""
        discarded = self.out / FOLDER / _DISCARDED
        for path in paths:
            shutil.rmtree(discarded, ignore_errors=True)
            os.replace(path, discarded)
            shutil.rmtree(discarded)


def written_in(out: Path) -> list[Path]:
    """What a run writes into its folder."""
    return [out / name for name in (storage.CONFIG, storage.WEIGHTS, FOLDER)]


def _stored_steps(folder: Path) -> list[Path]:
    """The checkpoints in `folder`, oldest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name.removeprefix("step-")))
