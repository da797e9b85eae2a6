"""A run's metrics, for TensorBoard."""

from collections.abc import Callable, Mapping
from typing import Any

from seqmix.training.folder import METRICS, RunFolder


def summary_writer() -> Callable[..., Any]:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError('it needs an extra: pip install "seqmix[tensorboard]"') from error
    return SummaryWriter


class Metrics:
    """Only the leader writes, and only with a `writer`. Earlier runs' steps past its start are hidden."""

    def __init__(self, folder: RunFolder, writer: Callable[..., Any] | None) -> None:
        first, writes = folder.start.step + 1 if folder.start else 1, folder.ranks.is_leader
        self._writer = writer(folder.path / METRICS, purge_step=first) if writer and writes else None

    def write(self, step: int, values: Mapping[str, float]) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(name, value, step)

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
