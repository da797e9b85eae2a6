"""`seqmix convert`: `convert`, with its failures as messages."""

from pathlib import Path
from typing import Any

import torch

from seqmix.training.conversion.run import convert
from seqmix.training.failures import CommandError, not_finite


def run(*, out: Path, **arguments: Any) -> None:
    try:
        convert(out=out, **arguments)
    except BrokenPipeError:
        raise
    except (ValueError, OSError, ImportError) as error:
        raise CommandError(str(error)) from error
    except FloatingPointError as error:
        raise not_finite(error, out, "rate for that stage") from error
    except torch.OutOfMemoryError as error:
        raise CommandError("the device ran out of memory; lower --batch-size or --seq-len") from error
