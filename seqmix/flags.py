"""The kinds of value that a flag takes, as types for argparse."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path


def integer(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) < 2**63):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to 2^63 - 1, got {text!r}")
        return int(text)

    return parse


def rate(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive number, got {text!r}")
    return value


def indices(text: str) -> list[int]:
    spans = [re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part) for part in text.split(",")]
    ranges = [range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0) for span in spans]
    if not all(ranges):
        raise argparse.ArgumentTypeError(f'must be indices and rising ranges, such as "0,4-7", got {text!r}')
    return [index for span in ranges for index in span]


def path(text: str) -> Path:
    return Path(name_or_path(text))


def name_or_path(text: str) -> str:
    if not text:  # an unset shell variable, which Path would read as the current folder
        raise argparse.ArgumentTypeError("must be a path, got an empty string")
    return os.path.expanduser(text)
