"""How a command fails: with one line that names the flag at fault."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seqmix.training.checkpoints import Checkpoint


class CommandError(Exception):
    """A failure that the user can put right; its message is all they need."""


@contextmanager
def blaming(flag: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, ImportError) as error:
        raise CommandError(f"{flag}: {error}") from error


def not_finite(error: FloatingPointError, out: Path, rate_flag: str) -> CommandError:
    kept = Checkpoint.latest(out)
    outcome = f"{kept.path} is kept" if kept else "Nothing was saved"
    return CommandError(f"{error}; try a lower {rate_flag}. {outcome}.")
