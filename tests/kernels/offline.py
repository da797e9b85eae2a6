"""Compile the kernels for a card that is not here, and print what each needs of it as JSON lines.

    python -m tests.kernels.offline 90 path_attention bfloat16 128 128

The real host code runs on CPU tensors with every launch turned into a compile, so this sees exactly the
shipped settings and specialisations. It needs TRITON_INTERPRET unset, and so a process of its own.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from seqmix.ops import backends
from seqmix.ops.kernels import configs
from seqmix.testing import accuracy

# KiB of shared memory for one program, by compute capability.
ROOM = {80: 163, 89: 99, 90: 227}


@contextlib.contextmanager
def compiling_for(capability):
    """Yield the compiled kernels, by hash, of every launch made inside."""
    compiled = {}
    run = triton.JITFunction.run

    def compile_only(self, *arguments, warmup, **options):
        binary = run(self, *arguments, warmup=True, **options)
        compiled[binary.hash] = binary

    driver = mock.Mock()
    driver.get_current_device.return_value = capability
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(configs, "gpu_of", lambda device: configs.Gpu(capability, 132)),
        mock.patch.object(backends, "_kernel_obstacle", return_value=None),
    ):
        yield compiled


def exercise(op, dtype, key_size, value_size, full=True):
    """One forward and backward: with ``full``, through every optional path, which need the most memory."""
    sizes = {"key_size": key_size, "value_size": value_size, "groups": 2 if full else 1}
    x = accuracy.make_inputs(op, length=1024 if full else 512, gated=full, dtype=dtype, **sizes)
    options = {"normalize_qk" if op == "delta_rule" else "prune": full}
    leaves = {name: tensor.requires_grad_() for name, tensor in x.items()}
    accuracy.call(op, leaves, backend="triton", **options)["out"].sum().backward()


def resources(binary):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "kernel": binary.name,
        "shared": binary.metadata.shared,
        "registers": int(registers),
        "spilled": int(spilled),
    }


def compile_in_a_process(module, *arguments):
    """What each kernel needs, from running ``module`` as a script."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *map(str, arguments)]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)
    return [json.loads(line) for line in output.splitlines()]


def main(capability, op, dtype, key_size, value_size):
    with compiling_for(int(capability)) as compiled:
        # Most types that use plain attention have no gate.
        for full in (False, True) if op == "attention" else (True,):
            exercise(op, getattr(torch, dtype), int(key_size), int(value_size), full)
    for binary in compiled.values():
        print(json.dumps(resources(binary)))


if __name__ == "__main__":
    main(*sys.argv[1:])
