"""The folder that a command writes to: which it is, its lock, and what may be replaced there."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from seqmix.distributed.ranks import Ranks
from seqmix.integrations.tokenizer import Tokenizer, holds_tokenizer, tokenizer_files
from seqmix.models import remote_code, storage
from seqmix.training import saved
from seqmix.training.checkpoints import FOLDER, Checkpoint, file_digest, write_checkpoint
from seqmix.training.vocabulary import Vocabulary

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter

DEFAULT_OUT = Path("runs/model")

_LOCK, _METRICS = ".lock", "tensorboard"
_WAY_OUT = "choose another folder, or add --overwrite to replace it"


@dataclass
class RunFolder:
    """A locked folder that a run may write to. Every rank must call each method.

    Attributes:
        start: The verified checkpoint that the run goes on from.
        latest: That one's path, or that of the last that the run has written.
        replaces: The digest of the model that is there, which the run may replace.
    """

    path: Path
    ranks: Ranks
    start: Checkpoint | None
    latest: Path | None
    replaces: str | None

    def save_checkpoint(
        self,
        step: int,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        config: saved.Config,
        settings: Mapping[str, Any],
        results: Mapping[str, float] | None = None,
    ) -> None:
        record: dict[str, Any] = {"settings": settings, "results": results or {}, "config": config.to_dict()}
        record |= {"replaces": self.replaces} if self.replaces and step < settings["steps"] else {}
        write_checkpoint(self.path, step, model, optimizer, record=record, ranks=self.ranks)
        self.latest = self.path / FOLDER / f"step-{step}"

    def save_vocabulary(self, vocabulary: Vocabulary) -> None:
        """Call this before the first step, so that an exported checkpoint has it too."""

        def save() -> None:
            is_there = holds_tokenizer(self.path)
            if isinstance(vocabulary, Tokenizer) and self.replaces and not (is_there or self.start):
                # Until the run ended, that model would be read through this tokenizer.
                raise FileExistsError(f"{self.path} holds a model with no tokenizer; choose another folder")
            if not (self.start and is_there):
                vocabulary.save(self.path)

        self.ranks.on_leader(save)

    def save_model(self, config: saved.Config, weights: Mapping[str, Tensor]) -> None:
        """Only the leader's `weights` are read."""

        def save() -> None:
            if _model_digest(self.path) not in (None, self.replaces):  # `HybridLM.save` takes no lock
                raise FileExistsError(
                    f"a model was saved in {self.path} during this run, and is kept; "
                    f"get this run's with: seqmix export {self.path} --out DIR"
                )
            saved.write(self.path, config, weights)

        self.ranks.on_leader(save)

    def metrics(self) -> "SummaryWriter":
        """For the leader alone. It hides the steps that an earlier run wrote past this one's start."""
        from torch.utils.tensorboard import SummaryWriter

        return SummaryWriter(self.path / _METRICS, purge_step=self.start.step + 1 if self.start else 1)

    @contextmanager
    def naming_what_is_kept(self, rate: str) -> Iterator[None]:
        """Add to the error of a run that diverges."""
        try:
            yield
        except FloatingPointError as error:
            outcome = f"{self.latest} is kept" if self.latest else "Nothing was saved"
            raise FloatingPointError(f"{error}; try a lower {rate}. {outcome}.") from error


@contextmanager
def claim(
    out: Path | None, ranks: Ranks, *, command: str, resume: bool, overwrite: bool
) -> Iterator[RunFolder]:
    """Lock `out`, or for None the next free default folder. Raise if the run would replace other work."""
    with ExitStack() as stack:
        path = ranks.on_leader(lambda: stack.enter_context(locked(out)) if out else _lock_next_free(stack))
        start = None if overwrite and not resume else Checkpoint.latest(path)
        if not ranks.agree(start and start.step):
            raise ValueError(f"the ranks find different checkpoints in {path}; they must share the folder")
        if start and not resume:
            state = "a finished" if start.is_final else "an unfinished"
            hint = "add --resume to go on with it, " if start.command == command else ""
            raise FileExistsError(f"{path} holds {state} run, at step {start.step:,}; {hint}{_WAY_OUT}")
        if start and start.command != command:
            raise FileExistsError(f"{path} holds a run of `seqmix {start.command}`; choose another folder")
        if start:
            start.verify(ranks)
        digest = ranks.on_leader(lambda: _model_digest(path))
        if not (overwrite or (start and digest and start.replaces == digest)):
            check_no_other_model(path, start)
        yield RunFolder(path, ranks, start, start.path if start else None, digest)


def check_no_other_model(folder: Path, checkpoint: Checkpoint | None) -> None:
    """Raise if `folder` holds a model, unless it is `checkpoint`'s to the last bit."""
    if not storage.holds_any_model(folder):
        return
    if checkpoint is None:
        raise FileExistsError(f"{folder} holds a model already, which is kept; {_WAY_OUT}")
    with suppress(OSError, ValueError):
        untyped = {"dtype": None, "torch_dtype": None}  # a save sets these keys from the weights
        if saved.read_config(folder).to_dict() | untyped == checkpoint.config.to_dict() | untyped:
            found, own = saved.load(folder).state_dict(), checkpoint.to_model().state_dict()
            if all(x.dtype == own[name].dtype and torch.equal(x, own[name]) for name, x in found.items()):
                return
    raise FileExistsError(
        f"{folder} holds a model that is not the one in {checkpoint.path}, and it is kept; "
        "move it elsewhere, or add --overwrite to replace it"
    )


@contextmanager
def locked(folder: Path) -> Iterator[Path]:
    """Keep other commands out of `folder`. If nothing is written there, no trace is left."""
    for path in (folder, folder / FOLDER):
        storage.check_destination(path)
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = filelock.FileLock(folder / _LOCK).acquire(timeout=0)
    except filelock.Timeout:
        raise BlockingIOError(f"another run is writing to {folder}; wait, or choose another folder") from None
    except OSError as error:
        raise PermissionError(f"cannot save in {folder}: it is not writable ({error.strerror})") from error
    try:
        yield folder
    finally:
        with held, suppress(OSError):  # on Windows, filelock removes it
            (folder / _LOCK).unlink()
        with suppress(OSError):
            for path in created:
                path.rmdir()


def _lock_next_free(stack: ExitStack) -> Path:
    for number in itertools.count(1):
        path = Path(f"{DEFAULT_OUT}-{number}") if number > 1 else DEFAULT_OUT
        if not os.path.lexists(path) or (path.is_dir() and set(os.listdir(path)) <= {_LOCK}):
            with suppress(BlockingIOError):
                stack.enter_context(locked(path))
                break
    return path


def default_folders() -> list[Path]:
    paths = DEFAULT_OUT.parent.glob(f"{DEFAULT_OUT.name}*")
    return [path for path in paths if re.fullmatch(rf"{DEFAULT_OUT.name}(-\d+)?", path.name)]


def run_to_resume(settings: Mapping[str, Any]) -> Path | None:
    """Of the default folders, the latest whose run has these `settings`.

    Failing that, the latest of all if it is unfinished: a flag was probably forgotten, and will be named.
    """
    found = [run for run in map(Checkpoint.latest, default_folders()) if run and run.command == "train"]
    found.sort(key=lambda run: run.path.stat().st_mtime_ns, reverse=True)
    same = [run for run in found if not run.differences(settings)]
    chosen = same or [run for run in found[:1] if not run.is_final]
    return chosen[0].path.parents[1] if chosen else None


def written_in(out: Path) -> list[Path]:
    """What `seqmix train` writes into its folder."""
    names = (storage.CONFIG, storage.WEIGHTS, remote_code.MODULE, FOLDER, _METRICS)
    return [out / name for name in names] + tokenizer_files(out)


def _model_digest(folder: Path) -> str | None:
    files = sorted([*folder.glob(storage.CONFIG), *folder.glob("model*.safetensors")])
    return " ".join(map(file_digest, files)) or None
