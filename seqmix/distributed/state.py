"""A model's and an optimiser's tensors through `torch.distributed.checkpoint`, however they are sharded.

That package is slow to import, so this module is imported only where it is needed.
"""

import io
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict
from torch.optim import Optimizer


def write(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    """Write each rank's part. Every rank must call this."""
    weights, moments = state_dict.get_state_dict(model, optimizer)
    with _reporting(f"cannot write {folder}"):
        dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder)


def check_complete(folder: Path) -> None:
    """Raise unless this process sees the files of all the ranks."""
    index = dcp.FileSystemReader(folder).read_metadata()
    for name in {part.relative_path for part in index.storage_data.values()}:
        if not (folder / name).exists():
            raise FileNotFoundError(f"{folder} lacks {name}; every machine must see the same folder there")


def check_archives(folder: Path) -> None:
    """Raise if a tensor is damaged: torch stores each as a zip archive, which has CRCs."""
    try:
        for part in dcp.FileSystemReader(folder).read_metadata().storage_data.values():
            with (folder / part.relative_path).open("rb") as file:
                file.seek(part.offset)
                if zipfile.ZipFile(io.BytesIO(file.read(part.length))).testzip():
                    raise ValueError(f"{part.relative_path} does not match its checksum")
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{folder} is damaged: {error}") from error


def read(folder: Path, model: nn.Module, optimizer: Optimizer) -> None:
    """Load what `write` wrote, on any number of ranks. Every rank must call this."""
    weights, moments = state_dict.get_state_dict(model, optimizer)
    stored: dict[str, Any] = {"model": weights, "optimizer": moments}
    _read_into(folder, stored)
    state_dict.set_state_dict(
        model, optimizer, model_state_dict=stored["model"], optim_state_dict=stored["optimizer"]
    )


def read_weights(folder: Path, model: nn.Module) -> None:
    """Load the weights alone, into a model that is not sharded."""
    _read_into(folder, {"model": model.state_dict()})


def gather_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the whole `state_dict` on rank 0's CPU. Every rank must call this."""
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights: dict[str, Any] = state_dict.get_model_state_dict(model, options=options)
    return weights


def _read_into(folder: Path, stored: dict[str, Any]) -> None:
    with _reporting(f"cannot load {folder}, which may be damaged"):
        dcp.load(stored, checkpoint_id=folder)


@contextmanager
def _reporting(failure: str) -> Iterator[None]:
    """Turn the ranks' bundled tracebacks into one message, and keep quiet about running alone."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except dcp.CheckpointException as bundle:
        cause, _ = next(iter(bundle.failures.values()))
        if isinstance(cause, KeyboardInterrupt):
            raise cause from None
        raise OSError(f"{failure}: {cause}") from bundle
    except (pickle.UnpicklingError, EOFError) as error:
        raise OSError(f"{failure}: {error}") from error
