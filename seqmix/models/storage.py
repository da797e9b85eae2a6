"""A saved model's folder: config.json and model.safetensors, replaced as one.

No rename swaps two files at once, and the folder may hold other things. So a save writes both files
into `.saving/`, commits by renaming that to `.saved/`, and then moves them out. A save killed before
the commit leaves the earlier model; after it, readers prefer what is still in `.saved/` and the next
save finishes the move.

transformers may split the weights into shards that an index lists. Those are read, but never written.
"""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from seqmix.models.config import MODEL_TYPE, HybridConfig

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_INDEX = f"{WEIGHTS}.index.json"
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_STAGED, _COMMITTED = ".saving", ".saved"


def write_model(folder: Path, config: HybridConfig, tensors: Mapping[str, Tensor]) -> None:
    if config.tie_word_embeddings:
        tensors = complete_tie("the model differs from its config, so it could not be loaded", tensors)
        del tensors[_HEAD]
    check_destination(folder)
    folder.mkdir(parents=True, exist_ok=True)
    _move_committed(folder)
    staged = folder / _STAGED
    shutil.rmtree(staged, ignore_errors=True)
    try:
        staged.mkdir()
        (staged / CONFIG).write_text(json.dumps(config.to_dict(), indent=2) + "\n", encoding="utf-8")
        _write_weights(staged / WEIGHTS, tensors)
        shutil.copymode(staged / CONFIG, staged / WEIGHTS)  # safetensors ignores the umask
        for path in (staged / CONFIG, staged / WEIGHTS, staged):
            flush(path)
        os.replace(staged, folder / _COMMITTED)
    finally:
        shutil.rmtree(staged, ignore_errors=True)
        _move_committed(folder)
    _remove_shards(folder)


def check_destination(folder: Path) -> None:
    """Raise unless a model can be saved in `folder` without overwriting anything but an earlier one."""
    existing = next(
        path for path in (folder, *folder.absolute().parents) if path.exists() or path.is_symlink()
    )
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot save in {folder}: {existing} is not a folder")
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        raise PermissionError(f"cannot save in {folder}: {existing} is not writable") from error
    clashes = [name for name in (CONFIG, WEIGHTS, _INDEX) if (folder / name).exists()]
    if clashes and not holds_model(folder):
        raise FileExistsError(
            f"cannot save in {folder}: it holds a {clashes[0]} but no seqmix model; choose another folder"
        )


def holds_any_model(folder: Path) -> bool:
    """Whether `folder` has a config or weights, of seqmix or of transformers, whole or damaged."""
    patterns = (CONFIG, f"{_COMMITTED}/{CONFIG}", "*.safetensors", "pytorch_model*.bin")
    return any(any(folder.glob(pattern)) for pattern in patterns)


def holds_model(folder: Path) -> bool:
    """Whether `folder` has the config of a seqmix model."""
    try:
        return read_json(_locate(folder, CONFIG)).get("model_type") == MODEL_TYPE
    except (OSError, ValueError):
        return False


def read_config(folder: Path) -> HybridConfig:
    path = _locate(folder, CONFIG)
    with reading(path):
        return HybridConfig.from_dict(read_json(path))


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for the errors that its values cause."""
    try:
        yield
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def read_weights(folder: Path) -> dict[str, Tensor]:
    """A single file wins over shards, as it does in transformers."""
    try:
        paths = [_locate(folder, WEIGHTS)]
    except FileNotFoundError:
        if not (folder / _INDEX).is_file():
            raise
        paths = _shards(folder)
    return {name: x for path in paths for name, x in _read_file(path).items()}


def _shards(folder: Path) -> list[Path]:
    try:
        files = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(files, dict) or not all(map(_is_shard_name, files.values())):
            raise ValueError("its weight_map must name a .safetensors file in the folder for each tensor")
    except ValueError as error:
        raise ValueError(f"cannot load {folder / _INDEX}: {error}") from error
    return [folder / name for name in sorted(set(files.values()))]


def _is_shard_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name and name.endswith(".safetensors")


def _remove_shards(folder: Path) -> None:
    """They belong to the model that has just been replaced. Files that a damaged index names are kept."""
    with contextlib.suppress(FileNotFoundError, ValueError):
        for path in (*_shards(folder), folder / _INDEX):
            if path.name != WEIGHTS:
                path.unlink(missing_ok=True)


def _read_file(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"{path.parent} has no {path.name}, which {_INDEX} lists")
    try:
        return safetensors.torch.load_file(path)
    except SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is damaged or not a safetensors file ({error})") from error


def complete_tie(problem: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a tied model's `tensors` with the shared weight under both names. Files hold it once."""
    shared = [tensors[name] for name in (_EMBEDDING, _HEAD) if name in tensors]
    if not shared:
        return dict(tensors)
    # Not `torch.equal`, to which NaN differs from itself.
    first, last = shared[0].cpu(), shared[-1].cpu()
    if first.shape != last.shape or not ((first == last) | (first.isnan() & last.isnan())).all():
        raise ValueError(f"{problem}: tie_word_embeddings is set, but {_HEAD} differs from {_EMBEDDING}")
    return {**tensors, _EMBEDDING: shared[0], _HEAD: shared[0]}


def check_weights(problem: str, saved: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Raise `problem` unless the `saved` tensors have the names and shapes that the config leads to."""
    faults = [f"{name} is missing" for name in expected if name not in saved]
    faults += [f"{name} is not part of the model" for name in saved if name not in expected]
    faults += [
        f"{name} has shape {list(saved[name].shape)} instead of {list(tensor.shape)}"
        for name, tensor in expected.items()
        if name in saved and saved[name].shape != tensor.shape
    ]
    if faults:
        rest = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ValueError(f"{problem}: {'; '.join(faults[:5])}{rest}")


def _locate(folder: Path, name: str) -> Path:
    for path in (folder / _COMMITTED / name, folder / name):
        if path.is_file():
            return path
    found = (
        f"has no {name}" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
    )
    raise FileNotFoundError(f"{folder} {found}; a saved model is a folder with {CONFIG} and {WEIGHTS}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from error
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(stored, dict):
        raise ValueError(f"it must hold a JSON object, got a {type(stored).__name__}")
    return stored


def _write_weights(path: Path, tensors: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses tensors that share memory.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    try:
        safetensors.torch.save_file(copies, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error


def _move_committed(folder: Path) -> None:
    committed = folder / _COMMITTED
    if not committed.is_dir():
        return
    flush(folder)
    # The config leaves first and arrives last, so that other readers never see it beside the wrong weights.
    if (committed / CONFIG).exists():
        (folder / CONFIG).unlink(missing_ok=True)
    for name in (WEIGHTS, CONFIG):
        if (committed / name).exists():
            os.replace(committed / name, folder / name)
    committed.rmdir()
    flush(folder)


def flush(path: Path) -> None:
    """Wait until `path` is on the disk, so that a power cut cannot reorder the steps."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
