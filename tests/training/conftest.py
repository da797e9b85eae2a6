import random
from unittest import mock

import pytest

import seqmix.cli.train


@pytest.fixture(autouse=True, scope="package")
def short_sample():
    """The sample that ends a run takes longer than a tiny run does."""
    with mock.patch.object(seqmix.cli.train, "_SAMPLE_TOKENS", 1):
        yield


@pytest.fixture
def text(tmp_path):
    """Sixteen words at random: 4 bits for each 8 bytes, once a model can spell them."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=7)) for _ in range(16)]
    path = tmp_path / "words.txt"
    path.write_text(" ".join(rng.choices(words, k=2000)) + "\n")
    return path
