"""Result files: the raw figures of one run, with the card and versions that produced them."""

import json
import platform
import re
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).parents[1] / "results"
PACKAGES = ("seqmix", "triton", "fla-core", "tilelang", "flash-qla", "nvidia-cudnn-frontend")

Record = dict[str, Any]


def environment(device: torch.device) -> Record:
    """The date, the card and the versions of what is installed."""
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    card = "CPU"
    if device.type == "cuda":
        card = torch.cuda.get_device_name(device)
        versions |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    for package in PACKAGES:
        for installed in metadata.distributions(name=package):
            versions.setdefault(package, installed.version)
    return {"date": datetime.now(UTC).isoformat(timespec="seconds"), "card": card, "versions": versions}


def default_path(benchmark: str, run: Record) -> Path:
    """A new file for each run, so that a few chosen rows never replace a whole grid."""
    card = re.sub(r"\W+", "-", run["card"].lower().removeprefix("nvidia "))
    return FOLDER / f"{benchmark}-{datetime.fromisoformat(run['date']):%Y%m%d-%H%M%S}-{card}.json"


def newest(benchmark: str) -> Path | None:
    return max(FOLDER.glob(f"{benchmark}-*.json"), default=None)


def save(run: Record, path: Path) -> None:
    """Replace `path` in one step, so that a run stopped at any moment leaves a whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(json.dumps(run, indent=1, allow_nan=False) + "\n")
    draft.replace(path)


def load(path: Path) -> Record:
    return json.loads(path.read_text())
