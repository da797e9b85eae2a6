"""Launch a kernel with arguments that Triton tells apart, on a driver that only records what it is given.

It needs TRITON_INTERPRET unset, and so a process of its own.
"""

import itertools
import json
from typing import NamedTuple
from unittest import mock

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from seqmix.ops.kernels.configs import LaunchConfig
from seqmix.ops.kernels.launch import kernel, launch, tma_rows


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor | None


@kernel
def idle(pair, rows, number, length, FLAG: tl.constexpr):
    pass


def main():
    started, driver = [], mock.Mock()
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    driver.get_current_stream.side_effect = lambda device: 100 + device
    triton.runtime.driver.set_active(driver)

    def compile_nothing(function, key, signature, device, *rest):
        binary = mock.Mock(spec=["run", "function", "packed_metadata", "launch_metadata"])
        binary.run = lambda *given: started.append((binary, *given[:6], *given[9:]))
        function.device_caches[device][0][key] = binary
        return binary

    x = torch.zeros(16, 16)
    cases = itertools.product(
        (0, 1),
        (LaunchConfig(4), LaunchConfig(8)),
        (Pair(x, x), Pair(x, None), Pair(x.half(), x), Pair(x, x[0, 1:])),
        (tma_rows(x, 8), tma_rows(x, 16)),
        (1, 3, 16, 2**31, 3.0),
        (False, True),
    )
    counts = {"cases": 0, "same": 0, "direct": 0, "hooked": 0}
    with (
        mock.patch.object(triton.JITFunction, "_do_compile", compile_nothing),
        mock.patch.object(idle, "run", wraps=idle.run) as run,
    ):
        for device, config, *arguments, flag in cases:
            driver.get_current_device.return_value = device
            launch(idle, 5, config, *arguments, 16, FLAG=flag)
            run.reset_mock()
            launch(idle, 7, config, *arguments, 1, FLAG=flag)
            counts["direct"] += not run.called
            with mock.patch.object(triton.knobs.runtime.launch_enter_hook, "calls", [print]):
                launch(idle, 7, config, *arguments, 1, FLAG=flag)
            counts["hooked"] += run.called
            counts["same"] += started[-2] == started[-1]
            counts["cases"] += 1
    print(json.dumps(counts | {"binaries": len({call[0] for call in started})}))


if __name__ == "__main__":
    main()
