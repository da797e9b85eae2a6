import random

import pytest

from tests.distributed.groups import Group


@pytest.fixture(scope="package")
def groups():
    """By number of ranks, with None for a process that runs alone. Each starts at its first use."""
    by_size = {size: Group(size) for size in (None, 2, 4)}
    yield by_size
    for group in by_size.values():
        group.close()


@pytest.fixture(scope="package")
def text(tmp_path_factory):
    """Long enough that a batch of 4 leaves held-out windows over, and some ranks without one."""
    path = tmp_path_factory.mktemp("text") / "words.txt"
    path.write_text(" ".join(random.Random(0).choices(["one", "two", "six", "ten"], k=430)) + "\n")
    return path
