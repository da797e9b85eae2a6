"""The peak memory of `seqmix train` on a gigabyte of text. Run with `--hypothesis-profile=long -s`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
WORDS = "the quick brown fox jumps over the lazy dog\n" * 100


def peak_memory(text, size, out):
    """Write `size` bytes of text, train on it, and return the process's peak resident memory in MB."""
    with text.open("w") as file:
        for index in range(size // len(WORDS) + 1):
            document = f"{index}\n{WORDS}"
            file.write(json.dumps({"text": document}) + "\n" if text.suffix == ".jsonl" else document)
    flags = ["--device", "cpu", "--steps", "20", "--text", text, "--out", out]
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "seqmix", "train", *flags],
        cwd=ROOT,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as process:
        _, status, usage = os.wait4(process.pid, 0)
    text.unlink()
    assert status == 0
    peak = usage.ru_maxrss * 1024 / 1e6
    print(
        f"\n{size / 1e6:,.0f} MB as {text.suffix}: peak {peak:.0f} MB, {time.perf_counter() - started:.0f} s"
    )
    return peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of memory")
@pytest.mark.parametrize("name", ["corpus.txt", "corpus.jsonl"])
def test_a_gigabyte_needs_no_more_memory_than_ten_megabytes(name, tmp_path, request):
    if request.config.getoption("hypothesis_profile") != "long":
        pytest.skip("needs --hypothesis-profile=long")
    small, large = (peak_memory(tmp_path / name, size, tmp_path / str(size)) for size in (10**7, 10**9))
    assert large < small + 50
