import random

import pytest

import seqmix.cli.train


@pytest.fixture(autouse=True)
def short_sample(monkeypatch):
    """The sample that ends a run takes longer than a tiny run does. Fixtures of wider scope get it whole."""
    monkeypatch.setattr(seqmix.cli.train, "_SAMPLE_BYTES", 1)


@pytest.fixture
def text(tmp_path):
    """Sixteen words at random: 4 bits for each 8 bytes, once a model can spell them."""
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=7)) for _ in range(16)]
    path = tmp_path / "words.txt"
    path.write_text(" ".join(rng.choices(words, k=2000)) + "\n")
    return path
