"""`seqmix export`."""

from dataclasses import dataclass
from pathlib import Path

import torch
from tyro.conf import Positional

from seqmix.cli.flags import Folder, Imports, blaming
from seqmix.distributed.ranks import Ranks
from seqmix.models import storage
from seqmix.training.checkpoints import Checkpoint
from seqmix.training.folder import check_no_other_model, locked
from seqmix.training.vocabulary import saved_vocabulary


@dataclass(frozen=True, kw_only=True)
class Export:
    """Turn a run's latest checkpoint into a model folder."""

    folder: Positional[Folder]
    """The --out of `seqmix train` or `convert`."""
    out: Folder
    """Where to save the model."""
    overwrite: bool = False
    """Replace a model that --out holds."""
    imports: Imports = ()

    def run(self) -> None:
        folder, out = self.folder, self.out
        is_in_place = out.resolve() == folder.resolve()
        with blaming("DIR"):
            checkpoint = _verified_checkpoint(folder)
            model = checkpoint.to_model()
            vocabulary = saved_vocabulary(folder, model.config.vocab_size)
        with blaming("--out"), locked(out):
            if not self.overwrite:
                if not is_in_place and Checkpoint.latest(out):
                    raise FileExistsError(
                        f"{out} holds another run; choose another folder, or add --overwrite"
                    )
                check_no_other_model(out, checkpoint)
            if not is_in_place:
                vocabulary.save(out)
            model.save(out)
        print(f"saved step {checkpoint.step:,} in {out}")


def _verified_checkpoint(folder: Path) -> Checkpoint:
    checkpoint = Checkpoint.latest(folder)
    if checkpoint is None and storage.holds_model(folder):
        raise FileNotFoundError(
            f"{folder} holds no checkpoint, but it is a model folder already and needs no export"
        )
    if checkpoint is None:
        raise FileNotFoundError(
            f"{folder} holds no checkpoint; give the --out of `seqmix train` or `convert`"
        )
    checkpoint.verify(Ranks(torch.device("cpu")))
    return checkpoint
