"""The checkpoints of a run, in `checkpoints/step-N` under its folder.

The ranks write into `.saving`. Once all of that is on the disk, one rename makes it `step-N`, and only then
is the earlier checkpoint removed. So whenever the run is killed, the highest `step-N` is whole.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from torch import nn
from torch.optim import Optimizer

from seqmix.distributed.ranks import Ranks
from seqmix.layers.options import positive_int
from seqmix.models import storage
from seqmix.training import saved

FORMAT_VERSION = 1

FOLDER, _RECORD = "checkpoints", "run.json"
_STAGED, _DISCARDED = ".saving", ".discarded"
_DIGESTS = {
    "text": "other --text",
    "teacher": "another MODEL",
    "tokens": "another tokenizer",
    "config": "another --config",
}
# The settings that change whenever another does.
_FOLLOWERS = {"text": ("tokens",), "pack": ("text", "tokens")}


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A stored step.

    Attributes:
        stored_config: The model's config as it was written.
        settings: The flags that decide the losses, with digests for text and weights.
        results: The figures that the run had measured by then.
        checksums: The SHA-256 of each file. seqmix 0.1.0 wrote none.
        replaces: The digest of the model that the run found in its folder, and may replace.
    """

    path: Path
    step: int
    stored_config: Mapping[str, Any]
    settings: Mapping[str, Any]
    results: Mapping[str, float]
    checksums: Mapping[str, str]
    replaces: str | None

    @classmethod
    def latest(cls, out: Path) -> Self | None:
        steps = _stored_steps(out / FOLDER)
        return cls._read(steps[max(steps)]) if steps else None

    @classmethod
    def _read(cls, path: Path) -> Self:
        try:
            record = storage.read_json(path / _RECORD)
        except (FileNotFoundError, ValueError) as error:
            raise ValueError(f"{path} is damaged: cannot read its {_RECORD}: {error}") from error
        with storage.reading(path / _RECORD):
            if missing := {"format_version", "step", "config", "settings"} - record.keys():
                raise ValueError(f"it lacks {', '.join(sorted(missing))}")
            version = positive_int("format_version", record["format_version"])
            if version > FORMAT_VERSION:
                raise ValueError(
                    f"format_version is {version}, but this seqmix reads up to {FORMAT_VERSION}: "
                    "upgrade seqmix"
                )
            return cls(
                path=path,
                step=positive_int("step", record["step"]),
                stored_config=dict(record["config"]),
                settings=dict(record["settings"]),
                results=dict(record.get("results", {})),
                checksums=dict(record.get("checksums", {})),
                replaces=record.get("replaces"),
            )

    @cached_property
    def config(self) -> saved.Config:
        """Read only when it is needed, as another run's may name types that are not registered."""
        with storage.reading(self.path / _RECORD):
            return saved.config_from(self.stored_config)

    @property
    def command(self) -> str:
        return "convert" if "teacher" in self.settings else "train"

    @property
    def is_final(self) -> bool:
        return self.step == self.settings.get("steps")

    def differences(self, settings: Mapping[str, Any]) -> list[str]:
        """What the run had in place of each of `settings` that differs."""
        names = [name for name, value in settings.items() if self.settings.get(name) != value]
        followers = {follower for name in names for follower in _FOLLOWERS.get(name, ())}
        return [_as_flag(name, self.settings.get(name)) for name in names if name not in followers]

    def check_same_run(self, settings: Mapping[str, Any]) -> None:
        if changes := self.differences(settings):
            raise ValueError(
                f"{self.path} was trained with {', '.join(changes)}; resume with the same, "
                "or choose another folder"
            )

    def verify(self, ranks: Ranks) -> None:
        """Raise unless every file is as it was written. Every rank must call this, before `restore`."""
        if not self.checksums:
            from seqmix.distributed import state

            return ranks.on_leader(lambda: state.check_archives(self.path))
        found = _checksums(self.path, ranks)
        for name, checksum in self.checksums.items():
            if found.get(name) != checksum:
                fault = "does not match its checksum" if name in found else "is missing"
                raise ValueError(f"{self.path} is damaged: {name} {fault}")

    def restore(self, model: nn.Module, optimizer: Optimizer | None = None) -> None:
        from seqmix.distributed import state

        if optimizer is None:
            state.read_weights(self.path, model)
        else:
            state.read(self.path, model, optimizer)

    def to_model(self) -> saved.Model:
        model = saved.build(self.config)
        self.restore(model)
        return model


def write_checkpoint(
    out: Path, step: int, model: nn.Module, optimizer: Optimizer, *, record: Mapping[str, Any], ranks: Ranks
) -> None:
    """Replace the checkpoints in `out` with this one. Every rank must call this."""
    from seqmix.distributed import state

    folder = out / FOLDER
    staged = folder / _STAGED

    def begin() -> None:
        shutil.rmtree(staged, ignore_errors=True)
        staged.mkdir(parents=True)

    def commit() -> None:
        state.check_complete(staged)
        whole = {"format_version": FORMAT_VERSION, "step": step, **record, "checksums": checksums}
        (staged / _RECORD).write_text(json.dumps(whole, indent=2) + "\n", encoding="utf-8")
        for path in (staged / _RECORD, staged):
            storage.flush(path)
        stored = _stored_steps(folder)
        # A later step belongs to a run that this one overwrites, and would hide this one.
        _discard([path for number, path in stored.items() if number >= step])
        os.replace(staged, folder / f"step-{step}")
        for path in (folder, out):
            storage.flush(path)
        _discard([path for number, path in stored.items() if number < step])

    ranks.on_leader(begin)
    try:
        state.write(staged, model, optimizer)
        checksums = _checksums(staged, ranks)
        ranks.on_leader(commit)
    except OSError:
        if ranks.is_leader:
            shutil.rmtree(staged, ignore_errors=True)  # or a full disk would stay full
        raise


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _as_flag(name: str, value: object) -> str:
    flag = "--tokenizer" if name == "tokens" else f"--{name.replace('_', '-')}"
    if value is None:
        return f"no {flag}"
    return _DIGESTS.get(name) or (flag if value is True else f"{flag} {value}")


def _checksums(folder: Path, ranks: Ranks) -> dict[str, str]:
    """The ranks share the reading."""
    names = ranks.on_leader(lambda: sorted({p.name for p in folder.iterdir() if p.is_file()} - {_RECORD}))
    own = names[ranks.rank :: ranks.size]
    parts = ranks.on_each(lambda: {name: file_digest(folder / name) for name in own})
    return {name: checksum for part in parts for name, checksum in part.items()}


def _discard(paths: list[Path]) -> None:
    """Rename first, so that a half-deleted checkpoint never has a checkpoint's name."""
    for path in paths:
        discarded = path.with_name(_DISCARDED)
        shutil.rmtree(discarded, ignore_errors=True)
        os.replace(path, discarded)
        shutil.rmtree(discarded)


def _stored_steps(folder: Path) -> dict[int, Path]:
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return {int(path.name.removeprefix("step-")): path for path in paths}
