"""Triton's compiler for a GPU that is not here. Using it needs TRITON_INTERPRET unset.

The real host code runs on CPU tensors with every launch recorded, so this sees exactly the shipped configs
and specialisations.
"""

import hashlib
import json
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptx_version_from_options
from triton.compiler import ASTSource, make_backend
from triton.runtime.cache import get_cache_manager

from seqmix.ops import backends
from seqmix.ops.kernels import configs
from seqmix.ops.kernels.configs import Gpu

# By compute capability. The RTX 3090's 8.6 has the memory of 8.9, and so its configs.
GPUS = {
    80: Gpu(80, 108, 166_912),  # A100
    89: Gpu(89, 128, 101_376),  # RTX 4090
    90: Gpu(90, 132, 232_448),  # H100
    100: Gpu(100, 148, 232_448),  # B200
    120: Gpu(120, 170, 101_376),  # RTX 5090
}


class Variant(NamedTuple):
    """A kernel with its argument types, constants and config: what Triton compiles once."""

    source: ASTSource
    options: Any
    target: GPUTarget

    @property
    def config(self):
        return self.options.num_warps, self.options.num_stages, self.options.maxnreg

    @property
    def constants(self):
        names = self.source.fn.arg_names
        return {names[path[0]]: value for path, value in self.source.constants.items() if len(path) == 1}


def record(gpu, call):
    """The variants that ``call()`` launches on ``gpu``, in order."""
    variants, target = {}, GPUTarget("cuda", gpu.capability, 32)

    def instead_of_compiling(function, key, signature, device, constants, options, attributes, warmup):
        source = ASTSource(function, signature, constants, attributes)
        variants[function, key] = Variant(source, options, target)

    driver = mock.Mock()
    driver.get_current_device.return_value = gpu.capability
    driver.get_current_target.return_value = target
    triton.runtime.driver.set_active(driver)
    with (
        mock.patch.object(triton.JITFunction, "_do_compile", instead_of_compiling),
        mock.patch.object(configs, "gpu_of", lambda device: gpu),
        mock.patch.object(backends, "_kernel_obstacle", return_value=None),
    ):
        call()
    return list(variants.values())


def allocate(variant):
    """Its bytes of shared memory and columns of tensor memory, at a tenth of the cost of ``assemble``.

    The answer is kept in Triton's cache, so a later run compiles only the kernels that changed.
    """
    key = " ".join((triton.__version__, variant.source.hash(), variant.options.hash()))
    cache = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    path = cache.get_file("memory.json") or cache.put(json.dumps(_allocate(variant)), "memory.json")
    return json.loads(Path(path).read_text())


def _allocate(variant):
    """Triton's pipeline as far as the first passes of ``make_llir``, which settle the memory."""
    source, options, target = variant
    backend, context = make_backend(target), ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, codegen, backend.get_module_map(), context)
    for stage in backend.make_ttir, backend.make_ttgir:
        module = stage(module, {}, options, target.arch)
    manager, ptx_version = ir.pass_manager(context), get_ptx_version_from_options(options, target.arch)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.convert.add_scf_to_cf(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx_version)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")
    return {
        "shared": module.get_int_attr("ttg.shared"),
        "tensor_memory": module.get_int_attr("ttg.tensor_memory_size"),
    }


def assemble(variant):
    """What ``allocate`` gives, and each thread's registers and spilled bytes, from the finished binary."""
    binary = triton.compile(variant.source, variant.target, variant.options.__dict__)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {
        "shared": binary.metadata.shared,
        "tensor_memory": binary.metadata.tmem_size,
        "registers": int(registers),
        "spilled": int(spilled),
    }
