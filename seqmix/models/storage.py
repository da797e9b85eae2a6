"""A saved model's folder: config.json and model.safetensors, with the module of `remote_code` beside them.

A save writes both files into `.saved/`, deletes the old config.json, and moves them out. That deletion is the
one step that changes the model: until then the old files count, and from then on the new ones, wherever
they are. So no reader ever finds a config beside another model's weights.

transformers may split the weights into shards that an index lists. Those are read, but never written.
"""

import contextlib
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError
from torch import Tensor

from seqmix.models import remote_code
from seqmix.models.config import MODEL_TYPE, SWAPPED_TYPE, HybridConfig
from seqmix.models.rebuild import MISMATCH

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_INDEX, _STAGED = f"{WEIGHTS}.index.json", ".saved"
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_LAYER = re.compile(r"\blayers\.(\d+)\.")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def write_model(folder: Path, config: HybridConfig, tensors: Mapping[str, Tensor]) -> None:
    """Replace the seqmix model in `folder`, if there is one, and keep the folder's other files."""
    if config.tie_word_embeddings:
        tensors = complete_tie(MISMATCH, tensors)
        del tensors[_HEAD]
    stored = config.to_dict() | remote_code.CLASS_KEYS
    for key in stored.keys() & {"dtype", "torch_dtype"}:  # transformers casts the weights to it
        stored[key] = str(tensors[_EMBEDDING].dtype).removeprefix("torch.")
    write_files(folder, stored, tensors)


def write_files(folder: Path, stored: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """`write_model`, from the contents of the two files."""
    # The lock lies elsewhere, because its file stays behind.
    lock = f"seqmix-{hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()}.lock"
    with FileLock(Path(tempfile.gettempdir(), lock)):
        check_destination(folder)
        _move_out(folder)  # what a killed save has left
        _stage(folder / _STAGED, stored, tensors)
        remote_code.write_module(folder)
        (folder / CONFIG).unlink(missing_ok=True)
        _move_out(folder)
        # Shards belong to the model that has been replaced. Files that a damaged index names are kept.
        with contextlib.suppress(FileNotFoundError, ValueError):
            for path in (*set(_shards(folder)) - {folder / WEIGHTS}, folder / _INDEX):
                path.unlink(missing_ok=True)


def _stage(staged: Path, stored: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    # Copies, because safetensors refuses tensors that share memory.
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    try:
        staged.mkdir(parents=True)
        safetensors.torch.save_file(copies, staged / WEIGHTS, metadata={"format": "pt"})
        flush(staged / WEIGHTS)
        (staged / CONFIG).write_text(json.dumps(stored, indent=2) + "\n", encoding="utf-8")
        shutil.copymode(staged / CONFIG, staged / WEIGHTS)  # safetensors ignores the umask
        for path in (staged / CONFIG, staged, staged.parent):
            flush(path)
    except BaseException as error:
        shutil.rmtree(staged, ignore_errors=True)
        if isinstance(error, OSError | SafetensorError):
            raise OSError(f"cannot save in {staged.parent}: {error}") from error
        raise


def _move_out(folder: Path) -> None:
    for name in (WEIGHTS, CONFIG):
        if _current(folder, name) != folder / name:
            flush(folder)
            os.replace(folder / _STAGED / name, folder / name)
            flush(folder)
    shutil.rmtree(folder / _STAGED, ignore_errors=True)


def _current(folder: Path, name: str) -> Path:
    staged = folder / _STAGED
    is_committed = (staged / CONFIG).exists() and not (folder / CONFIG).exists()
    return staged / name if is_committed and (staged / name).exists() else folder / name


def flush(path: Path) -> None:
    """Wait until `path` is on the disk, so that a power cut cannot reorder the steps."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def check_destination(folder: Path) -> None:
    """Raise unless a model can be saved in `folder` without overwriting anything but an earlier one."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise NotADirectoryError(f"cannot save in {folder}: {existing} is not a folder")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise PermissionError(f"cannot save in {folder}: {existing} is not writable")
    clashes = [name for name in (CONFIG, WEIGHTS, _INDEX) if (folder / name).exists()]
    if clashes and not holds_model(folder):
        raise FileExistsError(
            f"cannot save in {folder}: it holds a {clashes[0]} but no seqmix model; choose another folder"
        )


def holds_any_model(folder: Path) -> bool:
    """Whether `folder` has a config or weights, of seqmix or of transformers, whole or damaged."""
    weights = (*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))
    return bool(weights) or _current(folder, CONFIG).exists()


def holds_weights(folder: Path) -> bool:
    """Whether `folder` has weights in a form that `read_weights` takes."""
    return _current(folder, WEIGHTS).is_file() or (folder / _INDEX).is_file()


def holds_model(folder: Path) -> bool:
    """Whether `folder` has the config of a seqmix model, or of a transformers model with seqmix layers."""
    try:
        return read_stored(folder).get("model_type") in (MODEL_TYPE, SWAPPED_TYPE)
    except (OSError, ValueError):
        return False


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame the file for the errors that its contents cause."""
    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is damaged or not a safetensors file ({error})") from error
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"cannot load {path}: {error}") from error


def read_stored(folder: Path) -> dict[str, Any]:
    return read_json(_current(folder, CONFIG))


def read_config(folder: Path) -> HybridConfig:
    path = _existing(folder, CONFIG)
    with reading(path):
        stored = read_json(path)
        return HybridConfig.from_dict(
            {key: stored[key] for key in stored if key not in remote_code.CLASS_KEYS}
        )


def read_weights(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(folder):
        with reading(path):
            tensors |= safetensors.torch.load_file(path)
    return tensors


def check_depth(folder: Path, num_layers: int, may_lack: int = 0) -> None:
    """Raise if the weights end over `may_lack` layers short. Only headers are read, and nothing is built."""
    names: list[str] = []
    for path in _weight_files(folder):
        with reading(path), safetensors.safe_open(path, "pt") as file:
            names += file.keys()
    held = max((int(found[1]) + 1 for found in map(_LAYER.search, names) if found), default=0)
    if held + may_lack < num_layers:
        raise ValueError(f"{mismatch_in(folder)}: it holds fewer layers than num_layers, {num_layers:,}")


def mismatch_in(folder: Path) -> str:
    return f"{WEIGHTS} does not match {CONFIG} in {folder}"


def _weight_files(folder: Path) -> Iterator[Path]:
    """A single file wins over shards, as it does in transformers."""
    is_sharded = (folder / _INDEX).is_file() and not _current(folder, WEIGHTS).is_file()
    for path in _shards(folder) if is_sharded else [_existing(folder, WEIGHTS)]:
        if not path.is_file():
            raise FileNotFoundError(f"{folder} has no {path.name}, which {_INDEX} lists")
        yield path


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


def _existing(folder: Path, name: str) -> Path:
    if (path := _current(folder, name)).is_file():
        return path
    found = (
        f"has no {name}" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
    )
    raise FileNotFoundError(f"{folder} {found}; a saved model is a folder with {CONFIG} and {WEIGHTS}")


def _shards(folder: Path) -> list[Path]:
    with reading(folder / _INDEX):
        files = read_json(folder / _INDEX).get("weight_map")
        if not isinstance(files, dict) or any(
            name != Path(name).name or not name.endswith(".safetensors") for name in files.values()
        ):
            raise ValueError("its weight_map must name a .safetensors file in the folder for each tensor")
    return [folder / name for name in sorted(set(files.values()))]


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
    """Raise `problem` unless the `saved` tensors have the names, shapes and kinds of dtype of `expected`."""
    faults = [f"{name} is missing" for name in expected if name not in saved]
    for name, tensor in saved.items():
        if name not in expected:
            faults.append(f"{name} is not part of the model")
        elif tensor.shape != expected[name].shape:
            faults.append(f"{name} has shape {list(tensor.shape)} instead of {list(expected[name].shape)}")
        elif expected[name].dtype in _FLOATS and tensor.dtype not in _FLOATS:
            faults.append(f"{name} is {tensor.dtype} instead of a float of 16 bits or more")
    if faults:
        rest = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise ValueError(f"{problem}: {'; '.join(faults[:3])}{rest}")
