"""`seqmix export`: turn a run's latest checkpoint into an ordinary model folder."""

from pathlib import Path

from seqmix.models import storage
from seqmix.training.checkpoints import Checkpoint
from seqmix.training.failures import blaming
from seqmix.training.vocabulary import saved_vocabulary


def run(*, folder: Path, out: Path) -> None:
    with blaming("--out"):
        storage.check_destination(out)
    with blaming("DIR"):
        checkpoint = Checkpoint.latest(folder)
        if checkpoint is None and storage.holds_model(folder):
            raise FileNotFoundError(
                f"{folder} holds no checkpoint, but it is a model folder already and needs no export"
            )
        if checkpoint is None:
            raise FileNotFoundError(
                f"{folder} holds no checkpoint; give the --out of `seqmix train` or `convert`"
            )
        model = checkpoint.to_model()
        vocabulary = saved_vocabulary(folder, model.config.vocab_size)
    with blaming("--out"):
        if out.resolve() != folder.resolve():
            _check_replaceable(out, checkpoint)
            vocabulary.save(out)
        model.save(out)
    print(f"saved step {checkpoint.step:,} in {out}")


def _check_replaceable(out: Path, checkpoint: Checkpoint) -> None:
    """Only what could be an earlier export of this run is replaced."""
    if Checkpoint.latest(out):
        raise FileExistsError(f"{out} holds another run; choose another folder")
    if storage.holds_model(out) and storage.read_config(out) != checkpoint.config:
        raise FileExistsError(f"{out} holds a different model; choose another folder")
