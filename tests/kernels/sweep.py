"""Compile many calls' kernels on all cores, and print what each needs as JSON lines.

    python -m tests.kernels.sweep memory-89-float32-full binaries-90-bfloat16-full

Each argument is a ``Sweep``. Only what differs is compiled: ``_widest`` and ``_identity`` say what does.
"""

import json
import multiprocessing
import re
import sys
from typing import NamedTuple

import triton

from tests.kernels.calls import Call, every_call
from tests.kernels.compiler import GPUS, allocate, assemble, record

# The constants that grow with the head sizes.
_SIZES = ("K", "V", "WIDTH")

# Triton's objects cannot be pickled, so the pool's workers inherit them.
_jobs = {}


class Sweep(NamedTuple):
    """Some kernels of one GPU.

    ``memory`` takes every config at its widest heads as far as the allocation of memory. ``binaries`` takes
    every training kernel through the assembler once, and ``decode`` every decode kernel.
    """

    kind: str
    capability: str
    precision: str
    options: str  # "full" or "bare"

    def launches(self):
        """Pairs of a call and a variant that it launches."""
        gpu, full = GPUS[int(self.capability)], self.options == "full"
        calls = every_call(self.precision, full)
        if self.kind == "decode":
            calls = [Call("decode", self.precision, 128, 128, full)]
        launches = [(call, variant) for call in calls for variant in record(gpu, call)]
        if self.kind != "binaries":
            return _widest(launches)
        # The first calls have the narrowest heads, whose configs have the lowest register caps.
        training = [(call, variant) for call, variant in reversed(launches) if call.op != "decode"]
        return list({variant.source.name: (call, variant) for call, variant in training}.values())


def _widest(launches):
    """Of variants that differ only in head sizes, those that no other exceeds."""
    groups = {}
    for call, variant in launches:
        constants = variant.constants
        sizes = tuple(constants.pop(name, None) or 0 for name in _SIZES)
        types = re.sub(r"\[[\d, ]+\]", "", str(variant.source.signature))  # less descriptors' tile shapes
        key = variant.source.name, variant.config, types, *constants.items()
        groups.setdefault(key, {}).setdefault(sizes, (call, variant))
    return [
        launch
        for group in groups.values()
        for sizes, launch in group.items()
        if not any(other != sizes and all(map(int.__ge__, other, sizes)) for other in group)
    ]


def _identity(stage, variant):
    """Triton lays a kernel out alike for all GPUs of one major version.

    The layers' kernels, and others with no product or pipeline, take the same memory on every GPU.
    """
    of_layers = variant.source.name.startswith(("conv_", "gates_", "rms_norm_", "rope_"))
    is_simple = of_layers or (variant.options.num_stages == 1 and "PRECISION" not in variant.constants)
    family = None if is_simple and stage is allocate else variant.target.arch // 10
    return stage, family, variant.source.hash(), variant.config


def _run(identity):
    stage = identity[0]
    return stage(_jobs[identity])


def main(*names):
    triton.knobs.compilation.disable_line_info = True  # a fifth of the time of a binary
    rows = []
    for name in names:
        sweep = Sweep(*name.split("-"))
        stage = allocate if sweep.kind == "memory" else assemble
        for call, variant in sweep.launches():
            identity = _identity(stage, variant)
            _jobs.setdefault(identity, variant)
            rows.append(({"sweep": name, "call": call, "kernel": variant.source.name}, identity))
    with multiprocessing.get_context("fork").Pool() as pool:
        needs = dict(zip(_jobs, pool.map(_run, _jobs, chunksize=1), strict=True))
    for row, identity in rows:
        print(json.dumps(row | needs[identity]))


if __name__ == "__main__":
    main(*sys.argv[1:])
