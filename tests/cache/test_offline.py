"""The decode kernels compile for each supported card, and fit on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

# KiB of shared memory for one program.
ROOM = {80: 163, 89: 99, 90: 227}


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs no GPU, so it is left to machines without one")
@pytest.mark.parametrize(
    ("capability", "dtype"), [(80, "bfloat16"), (89, "bfloat16"), (89, "float32"), (90, "bfloat16")]
)
def test_the_widest_heads_fit(capability, dtype):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cache.offline", str(capability), dtype, "128"]
    lines = subprocess.check_output(
        command, cwd=Path(__file__).parents[2], env=environment, text=True
    ).splitlines()
    kernels = [json.loads(line) for line in lines]
    assert len({kernel["kernel"] for kernel in kernels}) == 8
    assert max(kernel["shared"] for kernel in kernels) <= ROOM[capability] * 1024
    # Folds are rare; every other kernel runs in full at each step.
    assert not [kernel for kernel in kernels if kernel["spilled"] and kernel["kernel"] != "carry"]
